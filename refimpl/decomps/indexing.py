"""Reads by index. `index`, `index_select`, `gather` and `embedding` stay in the graph."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.broadcasting import broadcast_shapes
from refimpl.decomps.checks import check
from refimpl.decomps.operands import (
    Size,
    check_same_shape,
    check_values,
    extend,
    merge,
    positions,
    size_at,
    with_size,
    wrap_dim,
)
from refimpl.decomps.registry import replaces, shape_rule, transcribes

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def check_index_dtype(name: str, index: Tensor) -> None:
    check(index.dtype in (torch.int64, torch.int32), f"{name}: the index is {index.dtype}")


def check_something_to_index(name: str, size: Size, index: Tensor) -> None:
    check((size >= 1) | (index.numel() == 0), f"{name}: the indexed dimension is empty")


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def indexed_shape(x: Tensor, indices: Indices) -> list[Size] | None:
    """Checks the indices. Gives the shape of `x[indices]`, unless a mask's count is part of it."""
    spans = [index.ndim if index is not None and is_mask(index) else 1 for index in indices]
    if sum(spans) > x.ndim:
        raise IndexError(f"too many indices for a tensor of {x.ndim} dimensions")
    starts = itertools.accumulate(spans, initial=0)
    given = {d: index for d, index in zip(starts, indices, strict=False) if index is not None}
    for dim, mask in given.items():
        if is_mask(mask):
            covered = x.shape[dim : dim + mask.ndim]
            check_same_shape(mask.shape, covered, "the mask's shape doesn't match the tensor's")
    if not given or any(map(is_mask, indices)):
        return None
    common = broadcast_shapes(*(index.shape for index in given.values()))
    for dim in given:
        check((x.shape[dim] >= 1) | (math.prod(common) == 0), "the indexed dimension is empty")
    others = [size for dim, size in enumerate(x.shape) if dim not in given]
    place = min(given) if max(given) - min(given) < len(given) else 0
    return [*others[:place], *common, *others[place:]]


@shape_rule(aten.index.Tensor)
def index_shape(x: Tensor, indices: Indices) -> Tensor:
    """Once the sizes are checked to agree, torch's rule has nothing left to ask."""
    indexed_shape(x, indices)
    if any(index is not None and index.dtype == torch.uint8 for index in indices):
        # Torch's rule rejects these masks, though eager takes them.
        return aten.index(x, [i.bool() if i is not None and is_mask(i) else i for i in indices])
    return NotImplemented


@shape_rule(aten.index_select.default)
def index_select_shape(x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    check_index_dtype("index_select", index)
    check(index.ndim <= 1, "index_select: the index must be a vector")
    check_something_to_index("index_select", size_at(x, dim), index)
    if x.ndim == 0:
        check(index.numel() == 1, "index_select: a scalar takes exactly one index")
        return x.new_empty(())
    return x.new_empty(with_size(x.shape, dim, index.numel()))


def check_index_fits(name: str, index: Tensor, x: Tensor, skipped: int | None = None) -> None:
    """Eager lets an empty index have any shape."""
    empty = index.numel() == 0
    check(
        empty | (index.dtype in (torch.int64, torch.int32)), f"{name}: the index is {index.dtype}"
    )
    check(empty | (max(index.ndim, 1) == max(x.ndim, 1)), f"{name}: the index has the wrong rank")
    for dim in range(min(index.ndim, max(x.ndim, 1))):
        if dim == skipped:
            check_something_to_index(name, size_at(x, dim), index)
        else:
            fits = index.shape[dim] <= size_at(x, dim)
            check(empty | fits, f"{name}: the index is larger than the tensor")


@shape_rule(aten.gather.default)
def gather_shape(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    check_index_fits("gather", index, x, wrap_dim(dim, x.ndim))
    return x.new_empty(index.shape)


@transcribes(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    check(mask.dtype == torch.bool, f"masked_select: the mask is {mask.dtype}")
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return aten.index(x, [mask])


@transcribes(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    check_something_to_index("take", x.numel(), index)
    return aten.index(merge(x), [merge(index)]).reshape(index.shape)


@transcribes(aten.take_along_dim)
def take_along_dim(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    """Broadcasts the other dimensions by `expand`, which compares no sizes."""
    if dim is None:
        return merge(x).gather(0, merge(index))
    check(x.ndim == index.ndim, "take_along_dim: the input and the indices differ in rank")
    if x.ndim == 0:
        return x.gather(dim, index)
    templates = (each.new_zeros(with_size(each.shape, dim, 1)) for each in (x, index))
    common = torch.broadcast_tensors(*templates)[0].shape
    x, index = (each.expand(with_size(common, dim, each.shape[dim])) for each in (x, index))
    return x.gather(dim, index % torch.sym_max(x.shape[dim], 1))


@transcribes(aten._unsafe_masked_index)
def masked_index(x: Tensor, mask: Tensor, indices: Indices, fill: float) -> Tensor:
    """One more element in each indexed dimension gives a masked index somewhere to point."""
    safe: list[Tensor | None] = []
    for dim, index in enumerate(indices):
        safe.append(None if index is None else clamp_index(index, x.shape[dim]))
        x = x if index is None else extend(x, dim, fill, after=1)
    return torch.where(mask, aten.index(x, safe), fill)


def clamp_index(index: Tensor, size: Size) -> Tensor:
    return torch.where(index < 0, index + size, index).clamp(max=size - 1).clamp(min=0)


@transcribes(aten.one_hot)
def one_hot(labels: Tensor, num_classes: Size = -1) -> Tensor:
    """Takes the number of classes as a run-time size where it comes from the labels."""
    check(labels.dtype == torch.int64, f"one_hot: the labels are {labels.dtype}")
    if isinstance(num_classes, int) and num_classes == -1:
        check(labels.numel() >= 1, "one_hot: with no labels, the number of classes must be given")
        num_classes = labels.max().item() + 1  # type: ignore[assignment]
    check(num_classes >= 1, "one_hot: there must be a class")
    check_values((labels >= 0) & (labels < num_classes), "one_hot: a label is not a class")
    return (labels.unsqueeze(-1) == positions(num_classes, labels)).long()


@transcribes(aten.repeat_interleave.self_int)
def repeat_each(
    x: Tensor, repeats: Size, dim: int | None = None, *, output_size: Size | None = None
) -> Tensor:
    x, dim = (merge(x), 0) if dim is None else (x, wrap_dim(dim, x.ndim))
    check(repeats >= 0, "repeat_interleave: repeats can't be negative")
    length = x.shape[dim] * repeats
    if output_size is not None:
        check(output_size == length, "repeat_interleave: output_size is wrong")
    return x.index_select(dim, positions(length, x) // torch.sym_max(repeats, 1))


@transcribes(aten.repeat_interleave.self_Tensor)
def repeat_by_counts(
    x: Tensor, repeats: Tensor, dim: int | None = None, *, output_size: Size | None = None
) -> Tensor:
    x, dim = (merge(x), 0) if dim is None else (x, dim)
    check(repeats.ndim <= 1, "repeat_interleave: repeats must be a number or a vector")
    repeats = repeats.expand(x.shape[dim])
    return x.index_select(dim, aten.repeat_interleave.Tensor(repeats, output_size=output_size))


@transcribes(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    """Scatters each hit to its rank, so no size depends on the data."""
    hits = merge(x) != 0
    slot = torch.where(hits, hits.cumsum(0) - 1, size).clamp(max=size)
    flat = (
        slot.new_full([size + 1], -1).scatter(0, slot, positions(x.numel(), x)).narrow(0, 0, size)
    )
    rest, columns = flat.unsqueeze(1), [flat.new_zeros([size, 0])]
    for length in reversed(x.shape):
        columns.insert(0, rest % torch.sym_max(length, 1))
        rest = rest // torch.sym_max(length, 1)
    return torch.where(flat.unsqueeze(1) < 0, fill_value, torch.cat(columns, 1))


@replaces(torch.unravel_index)
def unravel_index(indices: Tensor, shape: object) -> tuple[Tensor, ...]:
    """Divides by one size at a time, where eager makes a tensor of their values."""
    if not isinstance(shape, Sequence) or all(isinstance(size, int) for size in shape):
        return NotImplemented
    return tuple(indices // math.prod(shape[d + 1 :]) % size for d, size in enumerate(shape))


@transcribes(aten.roll)
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Tensor:
    """Gathers by a wrapped index, so it never asks whether a dimension is empty."""
    if not dims:
        return roll(merge(x), shifts, [0]).reshape(x.shape)
    check(len(shifts) == len(dims), "roll: expected one shift for each dimension")
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        x = x.index_select(dim, (positions(size, x) - shift) % torch.sym_max(size, 1))
    return x


def _register_half_swap(op: Op, sign: int) -> None:
    @transcribes(op)
    def swap_halves(x: Tensor, dim: Sequence[int] | None = None) -> Tensor:
        dims = list(range(x.ndim) if dim is None else dim)
        return roll(x, [sign * (x.shape[d] // 2) for d in dims], dims) if dims else x.clone()


_register_half_swap(aten.fft_fftshift, 1)
_register_half_swap(aten.fft_ifftshift, -1)
