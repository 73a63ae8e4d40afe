"""Lets a model return plain Python objects, such as a key-value cache, as if they were pytrees.

Only our own wrapper is registered with torch. Putting it together again gives the model's class.
"""

import enum
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from refimpl._torch_compat import pytree
from refimpl.errors import TraceError
from refimpl.tracing.arguments import Arguments
from refimpl.tracing.effects import holder_of
from refimpl.tracing.fakes import SYMBOLIC
from refimpl.tracing.inputs import CONSTANTS

_VALUES = (
    torch.dtype,
    torch.device,
    torch.layout,
    type,
    enum.Enum,
    numbers.Number,
    bytes,
    nn.Module,
)


@dataclass
class _Parts:
    values: list[Any]
    build: Any


@dataclass(frozen=True)
class _Instance:
    kind: type
    attributes: tuple[str, ...]

    def __call__(self, values: Any) -> Any:
        instance: Any = (
            SimpleNamespace() if self.kind is SimpleNamespace else object.__new__(self.kind)
        )
        vars(instance).update(zip(self.attributes, values, strict=True))
        return instance


@dataclass(frozen=True)
class _Itself:
    value: Any

    def __call__(self, values: Any) -> Any:
        return self.value


pytree.register_pytree_node(
    _Parts, lambda parts: (parts.values, parts.build), lambda values, build: build(values)
)


def flatten(
    outputs: Any, existed: Callable[[Any], bool], arguments: Arguments
) -> tuple[list[Any], Any]:
    """Tensors, numbers and a spec. An object that `existed` before the call comes back itself."""

    def wrap(leaf: Any, inside: tuple[int, ...] = ()) -> Any:
        if isinstance(leaf, (Tensor, *SYMBOLIC, *CONSTANTS)):
            return leaf
        if isinstance(leaf, torch.Size):
            return _Parts(list(leaf), torch.Size)
        if place := arguments.place_of(leaf):
            return _Parts([], place)
        if isinstance(leaf, _VALUES) or existed(leaf):
            return _Parts([], _Itself(leaf))
        if id(leaf) in inside or not _is_plain(leaf):
            raise TraceError(
                f"the model returns a value of type {type(leaf).__name__}, which can't be taken "
                "apart into tensors. Return its tensors, or register its class with "
                "torch.utils._pytree.register_pytree_node."
            )
        values = pytree.tree_map(lambda x: wrap(x, (*inside, id(leaf))), [*vars(leaf).values()])
        return _Parts(values, _Instance(type(leaf), tuple(vars(leaf))))

    if stored := arguments.take_back():
        stores, values = stored
        return pytree.tree_flatten(_Parts(pytree.tree_map(wrap, [outputs, *values]), stores))
    leaves, spec = pytree.tree_flatten(outputs)
    wrapped = [wrap(leaf) for leaf in leaves]
    if all(a is b for a, b in zip(leaves, wrapped, strict=True)):
        return leaves, spec
    return pytree.tree_flatten(pytree.tree_unflatten(wrapped, spec))


def _is_plain(value: Any) -> bool:
    """Whether all that `value` holds is in its `__dict__`."""
    classes = type(value).__mro__[:-1]
    hidden = any(vars(each).get("__slots__") or each.__module__ == "builtins" for each in classes)
    return not hidden and holder_of(value) is getattr(value, "__dict__", None)
