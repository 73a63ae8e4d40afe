"""Pooling. The 2-D and 3-D ops of core ATen stay in the graph, and the others become them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import (
    Size,
    along,
    check_nonempty,
    check_same_shape,
    check_values,
    empty_image,
    is_channels_last,
    merge,
    per_dimension,
    positions,
)
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten
Ints = Sequence[int]


def _check_poolable(x: Tensor, rank: int, name: str) -> None:
    check(x.ndim in (rank + 1, rank + 2), f"{name}: expected {rank + 1} or {rank + 2} dimensions")
    check_nonempty(x.shape[-rank - 1 :], f"{name}: only the batch dimension may be empty")


def _pooled(
    x: Tensor, rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Tensor:
    _check_poolable(x, rank, "pooling")
    shape = list(x.shape[:-rank])
    settings = [per_dimension(each, rank) for each in (kernel, stride or kernel, padding, dilation)]
    for size, width, step, pad, gap in zip(x.shape[-rank:], *settings, strict=True):
        check(min(width, step, gap) > 0, "pooling: kernel, stride and dilation must be positive")
        check(0 <= pad <= width // 2, "pooling: the padding must be at most half of the kernel")
        span = gap * (width - 1) + 1
        # In ceil mode a last window counts unless it would start in the padding. Eager asks that
        # of the output's size, but the most that a window may overhang depends on no size.
        overhang = min(step - 1, max(span - pad - 1, -1)) if ceil_mode else 0
        slack = size + 2 * pad + overhang - span
        check(slack >= 0, "pooling: the window is larger than the padded input")
        shape.append(slack // step + 1)
    return empty_image(x, shape, x.ndim == rank + 2 and is_channels_last(x))


def _register_windowed(rank: int, max_pool: Op, with_indices: Op, avg_pool: Op) -> None:
    @shape_rule(with_indices)
    def max_pool_shape(
        x: Tensor,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        values = _pooled(x, rank, kernel, stride, padding, dilation, ceil_mode)
        return values, empty_image(x, values.shape, is_channels_last(values), torch.int64)

    @transcribes(max_pool)
    def max_pool_values(*arguments: object) -> Tensor:
        return with_indices(*arguments)[0]

    @shape_rule(avg_pool)
    def avg_pool_shape(
        x: Tensor,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        check(divisor_override != 0, "avg_pool: the divisor can't be zero")
        if rank == 3:
            for size, width in zip(x.shape[-3:], per_dimension(kernel, 3), strict=True):
                check(size >= width, "avg_pool3d: the window is larger than the input")
        return _pooled(x, rank, kernel, stride, padding, [1], ceil_mode)


_register_windowed(2, aten.max_pool2d, aten.max_pool2d_with_indices, aten.avg_pool2d)
_register_windowed(3, aten.max_pool3d, aten.max_pool3d_with_indices, aten.avg_pool3d)


def _as_one_row(pool2d: Callable[..., Any], neutral: Ints) -> Callable[..., object]:
    """A 1-D pool as `pool2d` on one row, whose settings across rows are `neutral`."""

    def pool1d(x: Tensor, *arguments: Any) -> Tensor | tuple[Tensor, ...]:
        check(x.ndim in (2, 3), "1-D pooling: expected 2 or 3 dimensions")
        lists = [[n, *given] if given else [] for n, given in zip(neutral, arguments, strict=False)]
        result = pool2d(x.unsqueeze(-2), *lists, *arguments[len(neutral) :])
        if isinstance(result, Tensor):
            return result.squeeze(-2)
        return tuple(each.squeeze(-2) for each in result)

    return pool1d


for _pool1d, _pool2d, _neutral in [
    (aten.max_pool1d, aten.max_pool2d, [1, 1, 0, 1]),
    (aten.max_pool1d_with_indices, aten.max_pool2d_with_indices, [1, 1, 0, 1]),
    (aten.avg_pool1d, aten.avg_pool2d, [1, 1, 0]),
    (aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, [1]),
    (aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, [1]),
]:
    transcribes(_pool1d)(_as_one_row(_pool2d, _neutral))


@transcribes(aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
def adaptive_avg_pool(x: Tensor, output_size: Sequence[Size]) -> Tensor:
    """Takes eager's shortcut to `mean` only where the output is known to be one element."""
    rank = len(output_size)
    if all(known(size == 1) for size in output_size):
        return x.mean(list(range(-rank, 0)), keepdim=True)
    pool = aten._adaptive_avg_pool2d if rank == 2 else aten._adaptive_avg_pool3d
    return pool(x, output_size)


@shape_rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool_shape(x: Tensor, output_size: Sequence[Size]) -> Tensor:
    rank = len(output_size)
    check(x.ndim in (rank + 1, rank + 2), "adaptive_avg_pool: the input has the wrong rank")
    pooled = x.shape[-2:] if rank == 2 else x.shape[1:]
    check_nonempty(pooled, "adaptive_avg_pool: a pooled dimension is empty")
    shape = [*x.shape[:-rank], *output_size]
    return empty_image(x, shape, x.ndim == rank + 2 and is_channels_last(x))


def _max_of_windows(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Maxima and their flat indices, one dimension at a time.

    Each of the last dimensions has a table of positions, (outputs, width), which may also have the
    leading dimensions of `x`. Going from the last to the first gives ties to the earliest element.
    """
    first = x.ndim - len(windows)
    image = x.shape[first:]
    where = positions(math.prod(image), x).reshape(image).expand(x.shape)
    for dim, table in reversed(list(enumerate(windows, first))):
        *leading, outputs, width = table.shape
        index = table.reshape([*leading, *[1] * (x.ndim - 1 - len(leading)), outputs * width])
        x, where = x.movedim(dim, -1), where.movedim(dim, -1)
        others = x.shape[:-1]
        index = index.expand(*others, outputs * width)
        x, winner = x.gather(-1, index).reshape(*others, outputs, width).max(-1)
        where = where.gather(-1, index).reshape(*others, outputs, width)
        where = where.gather(-1, winner.unsqueeze(-1)).squeeze(-1)
        x, where = x.movedim(-1, dim), where.movedim(-1, dim)
    return x.contiguous(), where.contiguous()


@transcribes(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Tensor, output_size: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """Makes all windows as wide as the widest, so it never asks whether the sizes divide."""
    rank = len(output_size)
    check(x.ndim in (rank + 1, rank + 2), "adaptive_max_pool: the input has the wrong rank")
    check_nonempty(x.shape[1:], "adaptive_max_pool: only the first dimension may be empty")
    windows = []
    for size, outputs in zip(x.shape[-rank:], output_size, strict=True):
        count = torch.sym_max(outputs, 1)
        cell = positions(outputs, x).unsqueeze(1)
        start, last = cell * size // count, ((cell + 1) * size - 1) // count
        width = size // count + (0 if known(size % count == 0) else 2)
        windows.append(torch.minimum(start + positions(width, x), last))
    return _max_of_windows(x, windows)


@transcribes(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max_pool(
    x: Tensor, kernel: Ints, output_size: Ints, random_samples: Tensor
) -> tuple[Tensor, Tensor]:
    rank = len(output_size)
    _check_poolable(x, rank, "fractional_max_pool")
    batch = x.shape[0] if x.ndim == rank + 2 else 1
    check(random_samples.shape[0] >= batch, "fractional_max_pool: too few random samples")
    check(random_samples.shape[1] == x.shape[-rank - 1], "fractional_max_pool: wrong channels")
    samples = random_samples.narrow(0, 0, batch).reshape(*x.shape[:-rank], rank, 1)
    # Eager's 2-D kernel reads the width's sample first, and its 3-D kernel the depth's.
    order = [1, 0] if rank == 2 else [0, 1, 2]
    windows = []
    for size, width, outputs, which in zip(
        x.shape[-rank:], kernel, output_size, order, strict=True
    ):
        spare = size - (outputs + width - 1)
        check(spare >= rank - 2, "fractional_max_pool: the windows don't fit in the input")
        sample = samples.select(-2, which)
        step = torch.full_like(sample, size - width) / max(outputs - 1, 1)
        cell = positions(outputs, x)
        start = ((cell + sample) * step).long() - (sample * step).long()
        start = torch.where(cell == outputs - 1, size - width, start)
        windows.append(start.unsqueeze(-1) + along(positions(width, x), -1, start.ndim + 1))
    return _max_of_windows(x, windows)


@transcribes(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Tensor, indices: Tensor, output_size: Sequence[Size], *window: Ints) -> Tensor:
    """One scatter over flattened images, with no shortcut for an empty output."""
    first = x.ndim - len(output_size)
    check_same_shape(x.shape, indices.shape, "max_unpool: the indices must have the input's shape")
    check_nonempty(x.shape[1:], "max_unpool: only the first dimension may be empty")
    count = math.prod(output_size)
    check_values((indices >= 0) & (indices < count), "max_unpool: an index is outside the output")
    flat = x.new_zeros([*x.shape[:first], count]).scatter(
        -1, merge(indices, first), merge(x, first)
    )
    return flat.reshape([*x.shape[:first], *output_size])
