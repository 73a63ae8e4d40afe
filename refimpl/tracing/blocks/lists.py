"""A list that blocks appended tensors to, so that only the data knows which of them it holds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymInt, Tensor

from refimpl._torch_compat import check_that
from refimpl.decomps.checks import known
from refimpl.tracing.blocks.maybe_aliases import layout_of
from refimpl.tracing.blocks.snapshot import Snapshot
from refimpl.tracing.code.frames import Line


@dataclass(frozen=True, eq=False)
class _Item:
    tensor: Tensor

    @classmethod
    def __torch_function__(cls, *args: object) -> object:
        """Gets a list of these past torch's argument parser, to the mode that expects it."""
        return NotImplemented


@dataclass(frozen=True, eq=False)
class _Maybe(_Item):
    """If the block didn't run, `tensor` is zeros, with 0 for each of its run-time sizes."""

    present: SymBool


@dataclass(frozen=True, eq=False)
class _Stacked(_Item):
    """An entry for each row of `tensor`, as the steps of a loop appended them."""

    on_split: Callable[[], object] | None


class Appended(NamedTuple):
    earlier: list[Any]
    tensors: list[Tensor]


class SomeOf(list[Any]):
    """`append`, `len`, `cat`, `stack` and `sum` need not know what it holds. All else asks."""

    def __init__(self, entries: list[Any], line: Line) -> None:
        super().__init__(entries)
        self.line = line

    def append_if(self, present: SymBool, tensor: Tensor) -> None:
        self.append(_Maybe(tensor, present))

    def append_rows(self, tensor: Tensor, on_split: Callable[[], object] | None) -> None:
        self.append(_Stacked(tensor, on_split))

    def entries(self) -> list[Any]:
        return list.copy(self)

    def settled(self) -> "SomeOf":
        """Asks of each entry whether it is there, which takes a path for each answer."""
        kept = [x for x in self.entries() if not isinstance(x, _Maybe) or x.present]
        list.__init__(self, [each for x in kept for each in _tensors(x)])
        return self

    def length(self) -> int | SymInt:
        return sum(map(_count, self.entries()))

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __radd__(self, other: list[object]) -> object:
        """Leaves `+` and `+=` to the other list, which reads this one without its methods."""
        self.settled()
        return NotImplemented

    def joined(self, join: Callable[..., Tensor], dim: int = 0) -> Tensor:
        """`torch.cat` or `torch.stack` of the entries that are there."""
        entries = self.entries()
        if _Stacked in map(type, entries):
            return self._joined_rows(join, dim)
        tensors = [x.tensor if isinstance(x, _Maybe) else x for x in entries]
        along = dim % tensors[0].ndim if join is torch.cat and tensors[0].ndim else None
        others = [n for x in tensors for d, n in enumerate(x.shape) if d != along]
        layouts = {_kind(x, along) for x in tensors}
        if len(layouts) > 1 or not all(isinstance(size, int) for size in others):
            return join(self.settled().entries(), dim)
        check_that(self.length() > 0, lambda: f"{join.__name__} expects a non-empty list")
        if along is None:
            there = torch.stack(
                [torch.scalar_tensor(_count(x), dtype=torch.int64) for x in entries]
            )
            return torch.stack(tensors, dim).index_select(dim, there.nonzero()[:, 0])
        parts = [
            x.narrow(dim, 0, x.shape[dim] * _count(entry)) if isinstance(x.shape[dim], int) else x
            for entry, x in zip(entries, tensors, strict=True)
        ]
        return torch.cat(parts, dim)

    def _joined_rows(self, join: Callable[..., Tensor], dim: int) -> Tensor:
        rows = self._as_rows()
        rank = rows.ndim - (join is torch.cat) if rows is not None else 0
        if rows is None or not -rank <= dim < rank:
            return join(self.settled().entries(), dim)
        check_that(self.length() > 0, lambda: f"{join.__name__} expects a non-empty list")
        stacked = rows.movedim(0, dim % rank).clone(memory_format=torch.contiguous_format)
        return stacked.flatten(dim % rank, dim % rank + 1) if join is torch.cat else stacked

    def _as_rows(self) -> Tensor | None:
        """A row for each entry, if they are all there and alike."""
        entries = self.entries()
        if not all(isinstance(x, _Stacked | Tensor) for x in entries):
            return None
        parts = [x.tensor if isinstance(x, _Stacked) else x[None] for x in entries]
        if len({_kind(x, 0) for x in parts}) > 1:
            return None
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def total(self) -> Any:
        """`sum` of the entries that are there. That of none is the int 0."""
        if _Stacked in map(type, self.entries()):
            rows = self._as_rows()
            if rows is None or rows.dtype not in (torch.float32, torch.float64):
                return sum(self.settled().entries())
            return rows.sum(0) if self else 0
        tensors = [x.tensor if isinstance(x, _Maybe) else x for x in self.entries()]
        layouts = set(map(layout_of, tensors))
        if len(layouts) > 1 or None in layouts:
            return sum(self.settled().entries())
        return sum(tensors) if self else 0


def settle(values: Iterable[object]) -> None:
    for value in values:
        if type(value) is SomeOf:
            value.settled()


def _kind(x: Tensor, along: int | None) -> tuple[object, ...]:
    """An entry that isn't there must not change the result's type, shape or memory format."""
    is_channels_last = x.ndim > 3 and known(x.stride(1) == 1)
    sizes = (str(size) for dim, size in enumerate(x.shape) if dim != along)
    return x.dtype, x.device, x.ndim, is_channels_last, *sizes


def _tensors(entry: object) -> Iterable[object]:
    if isinstance(entry, _Stacked):
        if entry.on_split:
            entry.on_split()
        return entry.tensor.unbind()
    return [entry.tensor if isinstance(entry, _Maybe) else entry]


def _count(entry: object) -> Any:
    if isinstance(entry, _Stacked):
        return entry.tensor.shape[0]
    return torch.sym_ite(entry.present, 1, 0) if isinstance(entry, _Maybe) else 1


def _settling(name: str) -> Callable[..., object]:
    def method(self: SomeOf, *args: object, **kwargs: object) -> object:
        settle([self, *args])
        return getattr(list, name)(self, *args, **kwargs)

    return method


for _name in (
    *("copy", "count", "index", "insert", "pop", "remove", "reverse", "sort"),
    *("__add__", "__contains__", "__delitem__", "__eq__", "__getitem__", "__imul__", "__iter__"),
    *("__len__", "__mul__", "__ne__", "__reversed__", "__rmul__", "__setitem__"),
    *("__ge__", "__gt__", "__le__", "__lt__", "__repr__"),
):
    setattr(SomeOf, _name, _settling(_name))


def appended_to(changed: Any, heap: Snapshot) -> Appended | None:
    """What a block did to `changed`, if it only appended tensors to a list."""
    if type(changed) not in (list, SomeOf):
        return None
    before, now = heap.before(changed), list.copy(changed)
    added = now[len(before) :]
    kept = len(now) > len(before) and all(a is b for a, b in zip(before, now, strict=False))
    return Appended(before, added) if kept and _all_tensors(added) else None


def _all_tensors(items: Iterable[object]) -> bool:
    return all(isinstance(item, Tensor) for item in items)
