"""What a JAX call returns beside its arrays. Loading an exported program needs this, not torch."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import jax
import numpy as np
from jax import export

from refimpl import errors
from refimpl.padded import Padded

__all__ = ["Padded"]

# A status is the number of the first failed check, or 0, and then two integers that it observed.
STATUS_LENGTH = 3


@dataclass(frozen=True)
class Failure:
    """The error to raise if a check fails. `template` takes the observed integers."""

    error: str
    template: str

    def exception(self, observed: Sequence[int]) -> errors.RefimplError:
        return getattr(errors, self.error)(self.template.format(*observed))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Effects:
    """The state after a call, and whether its checks passed. After a failure, the old state."""

    buffers: dict[str, jax.Array]
    inputs: dict[str, jax.Array | Padded]
    params: dict[str, jax.Array]
    _status: jax.Array
    _failures: tuple[Failure, ...] = field(metadata={"static": True}, repr=False)

    @property
    def ok(self) -> jax.Array:
        """Whether every check passed, as a value that works under `jit`."""
        return (self._status.reshape(-1, STATUS_LENGTH)[:, 0] == 0).all()

    def check(self) -> None:
        """Raises the first failure, of any example under `vmap` or any step under `scan`."""
        if isinstance(self._status, jax.core.Tracer):
            raise errors.RefimplError(
                "effects.check() reads the status on the host: return the effects from the "
                "transformed function and check them outside it, or use effects.ok inside"
            )
        # Other processes' shards can't be read, and needn't be: all shards agree on the status.
        local = [shard.data for shard in jax.numpy.asarray(self._status).addressable_shards]
        for number, *observed in np.concatenate(local, None).reshape(-1, STATUS_LENGTH).tolist():
            if number:
                raise self._failures[number - 1].exception(observed)


@jax.tree_util.register_pytree_node_class
class NamedOutputs(tuple[Any, ...]):
    """Stands in for a torch output class that JAX doesn't know. Read it by name or by position."""

    _names: tuple[str, ...]

    def __getattr__(self, name: str) -> Any:
        if name != "_names" and name in self._names:
            return self[name]
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        return dict(self.items())[key] if isinstance(key, str) else super().__getitem__(key)

    def keys(self) -> tuple[str, ...]:
        return self._names

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self._names, self, strict=True)

    def tree_flatten(self) -> tuple[tuple[object, ...], tuple[str, ...]]:
        return tuple(self), self._names

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], values: Sequence[object]) -> "NamedOutputs":
        outputs = cls(values)
        outputs._names = tuple(names)
        return outputs


export.register_pytree_node_serialization(
    Effects,
    serialized_name="refimpl.Effects.v1",
    serialize_auxdata=lambda static: json.dumps([astuple(each) for each in static[0]]).encode(),
    deserialize_auxdata=lambda stored: (tuple(Failure(*each) for each in json.loads(stored)),),
)
export.register_pytree_node_serialization(
    NamedOutputs,
    serialized_name="refimpl.NamedOutputs.v1",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
)
