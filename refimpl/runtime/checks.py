"""Run-time checks. They become a status value, since callbacks would break `jax.export`."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from torch.fx import Node

from refimpl.effects import STATUS_LENGTH, Failure
from refimpl.errors import CheckError, RefimplError
from refimpl.padded import Extent
from refimpl.tracing.origin import origin_of


def located(node: Node, what: str, way_out: str = "") -> str:
    """An error message: the cause, the user's line, and the way out."""
    return f"{what}\n  {origin_of(node).source}\n{way_out}".rstrip()


def literal(text: str) -> str:
    """Makes users' text safe to put into a format string."""
    return text.replace("{", "{{").replace("}", "}}")


@dataclass(frozen=True)
class Check:
    """`what` and `way_out` are format strings. `site` names a size that outgrew its capacity."""

    node: Node
    what: str
    way_out: str = (
        "Eager PyTorch gives these inputs no defined result: correct them, or guard this line."
    )
    error: type[RefimplError] = CheckError
    site: str | None = None

    @property
    def failure(self) -> Failure:
        origin = origin_of(self.node)
        lines = f"{literal(origin.place)}: {self.what}", f"  {literal(origin.source)}", self.way_out
        return Failure(self.error.__name__, "\n".join(lines))


def passed() -> jax.Array:
    return jnp.zeros(STATUS_LENGTH, int)


def first_failure(statuses: Sequence[jax.Array] | jax.Array) -> jax.Array:
    if len(statuses) == 0:
        return passed()
    if len(statuses) == 1:
        return statuses[0]
    stacked = jnp.asarray(statuses)
    return stacked[jnp.argmax(stacked[:, 0] != 0)]


class CheckList:
    """The checks of one graph, in order. Inner graphs share `checks`, and so its numbering."""

    def __init__(self, checks: list[Check]) -> None:
        self._numbered = checks
        self._statuses: list[Sequence[Extent]] = []
        self._backstops: list[Sequence[Extent]] = []

    def add(
        self, ok: jax.Array | bool, check: Check, *observed: Extent, backstop: bool = False
    ) -> None:
        """A backstop reports last: it repeats what a better worded check should have caught."""
        if ok is True:
            return
        self._numbered.append(check)
        fields = (jnp.where(ok, 0, len(self._numbered)), *observed, 0, 0)[:STATUS_LENGTH]
        status = [jnp.asarray(field).astype(int) for field in fields]
        (self._backstops if backstop else self._statuses).append(status)

    @property
    def is_empty(self) -> bool:
        return not (self._statuses or self._backstops)

    def include(self, status: jax.Array) -> None:
        """Adds the outcome of an inner graph."""
        self._statuses.append(list(status))

    def status(self) -> jax.Array:
        """Field by field, so that an observed int64 leaves the other fields in 32 bits."""
        fields = list(map(jnp.stack, zip(*self._statuses, *self._backstops, strict=True)))
        if not fields:
            return passed()
        first = jnp.argmax(fields[0] != 0)
        chosen = (lax.dynamic_index_in_dim(x, first, allow_negative_indices=False) for x in fields)
        return jnp.concatenate(list(chosen))
