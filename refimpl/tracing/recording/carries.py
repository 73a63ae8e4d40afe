"""Finds which sizes of a loop's carry change from step to step, and which change together."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
from torch import SymInt, Tensor

from refimpl.decomps.checks import check, known
from refimpl.tracing.recording.sizes import Sizes

# A position in the carry, and a dimension there.
Place = tuple[int, int]


def check_kind(before: Any, after: Any) -> None:
    if isinstance(before, Tensor):
        message = f"a loop's carry must keep its dtype {before.dtype} and its rank {before.ndim}"
        is_alike = isinstance(after, Tensor) and before.dtype == after.dtype
        check(is_alike and before.ndim == after.ndim, message)


class CarriedSizes:
    """Takes each size to be fixed, until a trace of the body shows that it isn't.

    Sizes that start a constant apart and take equal steps, as those of the tokens and of each
    layer's cache do, share a symbol, and so a capacity. Groups only ever split, so this settles.
    """

    def __init__(self, initial: Sequence[Any]) -> None:
        self._initial = initial
        self._starts = {
            place: _expr(size).as_coeff_Add() for place, size in _sizes(initial).items()
        }
        self._groups: list[list[Place]] = []
        self.is_settled = False

    def shapes(self, sizes: Sizes) -> list[list[Any] | None]:
        """Those of the carry at any step, in new symbols."""
        changing: dict[Place, object] = {}
        for group in self._groups:
            symbol, least = sizes.any_size(), min(self._starts[place][0] for place in group)
            changing |= {place: symbol + int(self._starts[place][0] - least) for place in group}
        return [
            [changing.get((position, dim), size) for dim, size in enumerate(x.shape)]
            if isinstance(x, Tensor)
            else None
            for position, x in enumerate(self._initial)
        ]

    def note_step(self, before: Sequence[object], after: Sequence[Any]) -> None:
        """Call it inside the body, where what that has checked still holds."""
        check(len(after) == len(before), "the body of while_loop must return what it carries")
        for pair in zip(before, after, strict=True):
            check_kind(*pair)
        numbers = {place: number for number, group in enumerate(self._groups) for place in group}
        groups: dict[Hashable, list[Place]] = defaultdict(list)
        for place, old in _sizes(before).items():
            new = after[place[0]].shape[place[1]]
            if place in numbers or not known(old == new):
                step = sympy.expand(_expr(new) - _expr(old))
                groups[numbers.get(place), self._starts[place][1], step].append(place)
        self.is_settled = list(groups.values()) == self._groups
        self._groups = list(groups.values())


def _sizes(carry: Sequence[object]) -> dict[Place, Any]:
    tensors = ((position, x) for position, x in enumerate(carry) if isinstance(x, Tensor))
    return {(position, dim): size for position, x in tensors for dim, size in enumerate(x.shape)}


def _expr(size: int | SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, SymInt) else sympy.Integer(size)
