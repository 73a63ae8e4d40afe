"""What an op tells the planner: the dimensions that it keeps apart, its work, and how it combines.

`dims` reads like an einsum: `"...k, nk, n -> ...n"`. A letter names a dimension that the op keeps
apart, `...` stands for several that broadcast, `_` for one that it mixes, and `*` for several.
"""

import string
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, get_args

import torch

# An op as a fact sees it: its arguments by name, its tensor `operands`, and its `result`.
OpView = SimpleNamespace

# How the results for parts of a dimension give the result for all of it, where `dims` drops it.
# "max" and "min" differ from "amax" and "amin" as torch's ops do, in the gradient at a NaN.
# "add" and "write" scatter into the first operand.
Combine = Literal[
    "sum", "mean", "amax", "amin", "max", "min", "prod", "logsumexp", "norm", "variance",
    "add", "write",
]  # fmt: skip

# Multiply-adds that take as long as one element does: of a pointwise op, and moved by an index.
PASS, MOVE = 16, 64

ELEMENTWISE = "... -> ..."
BATCHED = "n*, * -> n*"
_LETTERS = string.ascii_letters


@dataclass(frozen=True)
class Facts:
    """Each is a value, or a function of `op`, which has the arguments by name and the `result`.

    A number for `work` counts for each element of the op's largest tensor of run-time size.
    """

    dims: str | Callable[[OpView], str | None] | None = None
    work: float | Callable[[OpView], float] = PASS
    combine: Combine | Callable[[OpView], Combine | None] | None = None

    def __post_init__(self) -> None:
        if not (self.dims is None or callable(self.dims)):
            terms(self.dims)
        if not (callable(self.work) or (isinstance(self.work, int | float) and self.work >= 0)):
            raise ValueError(f"work is a number of multiply-adds or a function, not {self.work!r}")
        if not (self.combine in (None, *get_args(Combine)) or callable(self.combine)):
            names = ", ".join(get_args(Combine))
            raise ValueError(f"combine is one of {names} or a function, not {self.combine!r}")


@dataclass(frozen=True)
class OnKernel:
    """The `work` of an op whose TPU kernel skips dead rows, for the dtypes that it `takes`."""

    work: Callable[[OpView], float]
    takes: Callable[[torch.dtype], bool]

    def __call__(self, op: OpView) -> float:
        return self.work(op)


def terms(dims: str) -> tuple[list[str], list[str]]:
    """A term for each operand and each result, with `...` as one dot."""
    text = dims.replace(" ", "").replace("...", "\0") if isinstance(dims, str) else ""
    sides = [side.split(",") for side in text.split("->")]
    if len(sides) != 2 or not all(
        set(term) <= {*_LETTERS, *"\0*_"} and term.count("\0") + term.count("*") <= 1
        for side in sides
        for term in side
    ):
        raise ValueError(f'dims reads like "...k, nk -> ...n", not {dims!r}')
    operands, results = ([term.replace("\0", ".") for term in side] for side in sides)
    return operands, results


def labels(term: str, rank: int) -> list[Hashable]:
    """For each dimension a letter, None if it is mixed, or a negative number if it broadcasts."""
    several = rank - len(term) + 1
    found: list[Hashable] = []
    for mark in term:
        if mark == ".":
            found += range(-several, 0)
        else:
            found += [None] * several if mark == "*" else [None if mark == "_" else mark]
    if len(found) != rank:
        raise ValueError(f"{term.replace('.', '...')!r} can't describe {rank} dimensions")
    return found


def letters(rank: int, mixed: Collection[int] = ()) -> str:
    mixed = {dim % max(rank, 1) for dim in mixed}
    return "".join("_" if dim in mixed else _LETTERS[dim] for dim in range(rank))


def reduced_dims(x: Any, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """To ATen, no dimensions means all of them, and a 0-d tensor accepts dimension 0."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(each % x.ndim for each in dims) if x.ndim else ()


def along(op: OpView) -> str:
    """For an op that mixes the dimensions that `dim` names, and may drop them."""
    named = getattr(op, "dim", getattr(op, "dims", None))
    mixed = letters(op.self.ndim, reduced_dims(op.self, named))
    return f"{mixed} -> {mixed if op.result.ndim == len(mixed) else mixed.replace('_', '')}"


def reducing(op: OpView) -> str:
    """As `along`, for an op that has a way to combine."""
    return f"{letters(op.self.ndim)} ->{along(op).partition('->')[2]}"


def mixing_last(count: int) -> str:
    """For an op that mixes the last dimensions of its first operand."""
    return f"...{'_' * count}, * -> ...{'_' * count}"


def rearranged(order: Sequence[int | None], rank: int) -> str:
    """`order` gives, for each dimension of the result, the operand's that it is."""
    result = "".join("_" if dim is None else _LETTERS[dim % rank] for dim in order)
    return f"{letters(rank)} -> {result}"
