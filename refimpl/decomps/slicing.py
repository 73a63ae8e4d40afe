"""Ops that take part of a dimension: slices, single positions, splits and windows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from refimpl._torch_compat import check_index
from refimpl.decomps.checks import assume, check, known
from refimpl.decomps.operands import Size
from refimpl.decomps.registry import shape_rule, transcribes
from refimpl.decomps.views import wrap_dim

aten = torch.ops.aten

_TO_THE_END = 2**62


def _is_static(x: Tensor, *numbers: Size | None) -> bool:
    return not any(isinstance(each, SymInt) for each in (*x.shape, *x.stride(), *numbers))


def _replaced(values: Sequence[Size], dim: int, *new: Size) -> list[Size]:
    return [*values[:dim], *new, *values[dim + 1 :]]


def _least(a: Size, b: Size) -> Size:
    return a if known(a <= b) else b if known(b <= a) else torch.sym_min(a, b)


def _not_negative(a: Size) -> Size:
    return a if known(a >= 0) else torch.sym_max(a, 0)


def _wrapped(index: Size, size: Size) -> Size:
    """`index + size` if it is negative. `min(1, max(0, -index))` stands for that question."""
    if known(index >= 0):
        return index
    return index + size * (1 if known(index < 0) else torch.sym_min(1, torch.sym_max(0, -index)))


@shape_rule(aten.slice.Tensor)
def _slice_shape(
    x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Tensor:
    """Clamps with `min` and `max`, where torch asks whether each end is in range."""
    if _is_static(x, start, end, step):
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    size = x.shape[dim]
    check(step > 0, "slice step must be positive")
    start = 0 if start is None else start
    end = size if end is None or known(end >= _TO_THE_END) else end
    unsigned = [each for each in (start, end) if not (known(each >= 0) or known(each < 0))]
    first: Size
    if unsigned:
        # The closed form is too tangled to reason about, so the length gets its own symbol.
        sizes = unsigned[0].node.shape_env  # type: ignore[attr-defined]
        if not hasattr(sizes, "derived_size"):
            return NotImplemented
        first, length = 0, sizes.derived_size(str((size, start, end, step)), size)
    else:
        first = start if known(start >= 0) else _not_negative(start + size)
        last = _least(end, size) if known(end >= 0) else end + size
        tail = end is size and known(start < 0)
        span = _least(-start, size) if tail else _not_negative(last - first)
        length = (span + step - 1) // step
    shape, strides = (
        _replaced(x.shape, dim, length),
        _replaced(x.stride(), dim, x.stride(dim) * step),
    )
    return x.as_strided(shape, strides, x.storage_offset() + first * x.stride(dim))


@shape_rule(aten.select.int)
def _select_shape(x: Tensor, dim: int, index: Size) -> Tensor:
    """Checks the index at run time, without asking for its sign."""
    if _is_static(x, index) or x.ndim == 0:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    size = x.shape[dim]
    for in_range in (index >= -size, index < size):
        check_index(
            in_range, lambda: f"index {index} is out of bounds for dimension {dim} of size {size}"
        )
    offset = x.storage_offset() + _wrapped(index, size) * x.stride(dim)
    return x.as_strided(_replaced(x.shape, dim), _replaced(x.stride(), dim), offset)


@shape_rule(aten.slice_scatter.default)
def _slice_scatter_shape(x: Tensor, source: Tensor, *where: object, **named: object) -> Tensor:
    return _scattered(x, aten.slice.Tensor(x, *where, **named), source)


@shape_rule(aten.select_scatter.default)
def _select_scatter_shape(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    return _scattered(x, x.select(dim, index), source)


def _scattered(x: Tensor, part: Tensor, source: Tensor) -> Tensor:
    message = f"a source of shape {list(source.shape)} can't fill a part of {list(part.shape)}"
    check(part.ndim == source.ndim, message)
    for ours, theirs in zip(part.shape, source.shape, strict=True):
        check(ours == theirs, message)
    return torch.empty_like(x)


@transcribes(aten.narrow.default, aten.narrow.Tensor)
def narrow(x: Tensor, dim: int, start: Any, length: Size) -> Tensor:
    check(x.ndim > 0, "narrow() cannot be applied to a 0-dim tensor.")
    size = x.shape[wrap_dim(dim, x.ndim)]
    start = start.item() if isinstance(start, Tensor) else start
    message = f"narrow: start {start} and length {length} don't fit a dimension of size {size}"
    check(length >= 0, message)
    check(start >= -size, message)
    start = _wrapped(start, size)
    check(start >= 0, message)
    check(start + length <= size, message)
    return aten.slice.Tensor(x, dim, start, start + length)


@shape_rule(aten.split_with_sizes.default)
def _split_with_sizes_shape(x: Tensor, sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    if _is_static(x, *sizes):
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    for size in sizes:
        check(size >= 0, f"split expects sizes that aren't negative, but got {list(sizes)}")
    check(sum(sizes) == x.shape[dim], f"split sizes {list(sizes)} don't sum to {x.shape[dim]}")
    pieces, offset = [], x.storage_offset()
    for size in sizes:
        pieces.append(x.as_strided(_replaced(x.shape, dim, size), x.stride(), offset))
        offset = offset + size * x.stride(dim)
    return pieces


@transcribes(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, split_size: Size, dim: int = 0) -> list[Tensor]:
    """Asks only for the number of pieces, which Python does need."""
    check(x.ndim > 0, "split expects at least a 1-dimensional tensor")
    size = x.shape[wrap_dim(dim, x.ndim)]
    if known(size == 0):
        return [aten.alias(x)]
    check(split_size > 0, f"split expects a positive split_size, but got {split_size}")
    count = int(torch.sym_max((size + split_size - 1) // split_size, 1))
    return _pieces(x, [split_size] * (count - 1), dim)


@transcribes(aten.chunk.default, aten.unsafe_chunk.default)
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    """Assumes as many pieces as were asked for. Eager gives fewer when the last would be empty."""
    check(x.ndim > 0, "chunk expects at least a 1-dimensional tensor")
    check(chunks > 0, f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    size = x.shape[wrap_dim(dim, x.ndim)]
    each = (size + chunks - 1) // chunks
    message = "chunk returns fewer pieces at some sizes"
    while chunks > 1 and not assume((each * (chunks - 1) < size) | (size == 0), message):
        chunks -= 1
    return _pieces(x, [each] * (chunks - 1), dim)


@transcribes(aten.unsafe_split_with_sizes.default)
def unsafe_split_with_sizes(x: Tensor, sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    return aten.split_with_sizes(x, sizes, dim)


def _pieces(x: Tensor, leading: list[Size], dim: int) -> list[Tensor]:
    return aten.split_with_sizes(x, [*leading, x.shape[dim] - sum(leading)], dim)


@transcribes(aten.tensor_split.sections)
def tensor_split_evenly(x: Tensor, sections: Size, dim: int = 0) -> list[Tensor]:
    """Rounds each piece's size by itself, instead of asking which pieces get the remainder."""
    check(x.ndim > 0, "tensor_split expected at least a 1-dimensional tensor")
    check(sections > 0, f"number of sections must be larger than 0, got {sections}")
    size, count = x.shape[wrap_dim(dim, x.ndim)], int(sections)
    return aten.split_with_sizes(x, [(size + count - 1 - i) // count for i in range(count)], dim)


@transcribes(aten.tensor_split.indices)
def tensor_split_at(x: Tensor, indices: Sequence[Size], dim: int = 0) -> list[Tensor]:
    check(x.ndim > 0, "tensor_split expected at least a 1-dimensional tensor")
    ends = zip([0, *indices], [*indices, None], strict=True)
    return [aten.slice.Tensor(x, dim, start, end) for start, end in ends]


@transcribes(aten.tensor_split.tensor_indices_or_sections)
def tensor_split_by_tensor(x: Tensor, where: Tensor, dim: int = 0) -> list[Tensor]:
    check(where.dtype == torch.int64, f"tensor_split expected long indices, got {where.dtype}")
    check(where.ndim <= 1, "tensor_split expected indices with zero or one dimensions")
    if where.ndim == 0:
        return tensor_split_evenly(x, aten.item(where), dim)
    return tensor_split_at(x, [aten.item(each) for each in where.unbind()], dim)


@transcribes(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    check_index(x.ndim > 0, lambda: f"can't unbind dimension {dim} of a 0-dim tensor")
    return [x.select(dim, index) for index in range(x.shape[wrap_dim(dim, x.ndim)])]


def _window_count(x: Tensor, dim: int, size: int, step: int) -> Any:
    length = x.shape[dim] if x.ndim else 1
    check(step > 0, f"unfold: step is {step} but must be > 0")
    check(size <= length, f"unfold: a window of {size} doesn't fit a dimension of size {length}")
    return (length - size) // step + 1


@transcribes(aten.unfold.default)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """Gathers the windows, so the result doesn't depend on how a backend lays `x` out."""
    dim = wrap_dim(dim, x.ndim)
    count = _window_count(x, dim, size, step)
    if x.ndim == 0:
        return x.unsqueeze(0)[:size]
    starts = torch.arange(count, device=x.device) * step
    positions = starts.unsqueeze(1) + torch.arange(size, device=x.device)
    return aten.index(x, [None] * dim + [positions]).movedim(dim + 1, -1)


@shape_rule(aten.unfold.default)
def _unfold_shape(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if _is_static(x):
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    shape = [*_replaced(x.shape, dim, _window_count(x, dim, size, step)), size]
    return x.as_strided(shape, [*_replaced(x.stride(), dim, x.stride(dim) * step), x.stride(dim)])


@shape_rule(aten.diagonal.default)
def _diagonal_shape(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if _is_static(x):
        return NotImplemented
    dim1, dim2 = wrap_dim(dim1, x.ndim), wrap_dim(dim2, x.ndim)
    check(dim1 != dim2, f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    down, right = max(-offset, 0), max(offset, 0)
    length = _not_negative(_least(x.shape[dim1] - down, x.shape[dim2] - right))
    others = [dim for dim in range(x.ndim) if dim not in (dim1, dim2)]
    return x.as_strided(
        [*(x.shape[dim] for dim in others), length],
        [*(x.stride(dim) for dim in others), x.stride(dim1) + x.stride(dim2)],
        x.storage_offset() + down * x.stride(dim1) + right * x.stride(dim2),
    )
