"""A running total that starts as a Python number, and is a tensor once a block has added to it."""

import operator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import SymInt, Tensor

from refimpl.tracing.blocks.flow import flow_at
from refimpl.tracing.blocks.maybe_aliases import layout_of


@dataclass(frozen=True, eq=False)
class Total:
    """Stands in a local for `start` if `additions` is 0, and otherwise for `tensor`.

    Where nothing was added, `tensor` is all zeros, so adding to it is right in both cases. The
    model never sees one otherwise: any other read of the local settles it first.
    """

    start: int | float
    tensor: Tensor
    additions: SymInt

    def settled(self) -> Any:
        return self.tensor if self.additions > 0 else self.start

    def __add__(self, other: Any) -> object:
        is_alike = layout_of(other) == layout_of(self.tensor)
        return (self.tensor if is_alike else self.settled()) + other

    def __iadd__(self, other: Any) -> object:
        """No other name has `tensor`, so a new one serves as well as a write."""
        is_alike = layout_of(other) == layout_of(self.tensor)
        return self.tensor + other if is_alike else operator.iadd(self.settled(), other)


def can_start_a_total(old: object, new: Any) -> bool:
    is_zero = type(old) in (int, float) and old == 0
    is_static = isinstance(new, Tensor) and all(isinstance(size, int) for size in new.shape)
    return is_zero and is_static and new.is_floating_point()


def settle_totals_read_by(frame: FrameType, variables: dict[str, Any]) -> dict[str, object]:
    """Plain values for the totals that the next instruction reads, other than to add to them."""
    flow, at = flow_at(frame)
    totals = [name for name in flow.reads(at) if type(variables.get(name)) is Total]
    return {name: variables[name].settled() for name in totals if not flow.adds_to(at, name)}
