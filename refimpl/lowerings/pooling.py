"""Pooling, one dimension at a time. A window ends where the live elements do, not the buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from refimpl._torch_compat import Op
from refimpl.decomps.operands import per_dimension
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype, is_inexact, lowest
from refimpl.lowerings.facts import PASS, mixing_last
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, is_static, positions, replaced, resized, taken

aten = torch.ops.aten
Ints = Sequence[int]

# Up to this width, a slice for each place in the window is cheaper than a gather.
_MOST_SLICES = 8


class _Grid(NamedTuple):
    """Evenly spaced windows of one width, which XLA has an op for."""

    stride: int
    padding: int


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["start", "stop"],
    meta_fields=["dim", "width", "dilation", "grid"],
)
@dataclass(frozen=True)
class _Windows:
    """Output `i` pools `range(start[i], stop[i], dilation)` of `dim`: `width` elements at most.

    `start` may be negative, but `stop` is within the live extent. Both are int32, as nothing
    narrows a custom derivative.
    """

    dim: int
    width: int
    start: jax.Array
    stop: jax.Array
    dilation: int
    grid: _Grid | None

    def edges(self, grid: _Grid, capacity: int) -> tuple[int, int]:
        read = (len(self.start) - 1) * grid.stride + (self.width - 1) * self.dilation + 1
        return grid.padding, max(read - capacity - grid.padding, 0)

    def along(self, table: jax.Array, ndim: int) -> jax.Array:
        """Shapes a table with a row for each output, to broadcast over the later dimensions."""
        return table.reshape(*table.shape, *[1] * (ndim - self.dim - 1))

    def elements(self, data: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`data` with `dim` made (output, place in its window), and which of those count."""
        source = self.start[:, None] + jnp.arange(self.width, dtype=jnp.int32) * self.dilation
        counts = self.along((source >= 0) & (source < self.stop[:, None]), data.ndim)
        if self.grid is None or self.width > _MOST_SLICES:
            return taken(data, self.dim, source), counts
        edges = self.edges(self.grid, data.shape[self.dim])
        data = jnp.pad(data, replaced([(0, 0)] * data.ndim, self.dim, edges))
        reach = (len(self.start) - 1) * self.grid.stride + 1
        places = range(0, self.width * self.dilation, self.dilation)
        slices = [lax.slice_in_dim(data, i, i + reach, self.grid.stride, self.dim) for i in places]
        return jnp.stack(slices, self.dim + 1), counts

    def reduce(
        self, data: jax.Array, neutral: Any, combine: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> jax.Array:
        """The buffer's padding must hold `neutral`."""
        neutral = np.asarray(neutral, data.dtype)
        if self.grid is None:
            elements, counts = self.elements(data)
            return lax.reduce(
                jnp.where(counts, elements, neutral), neutral, combine, [self.dim + 1]
            )
        ones, edges = [1] * data.ndim, self.edges(self.grid, data.shape[self.dim])
        pooled = lax.reduce_window(
            data,
            neutral,
            combine,
            replaced(ones, self.dim, self.width),
            replaced(ones, self.dim, self.grid.stride),
            replaced([(0, 0)] * data.ndim, self.dim, edges),
            window_dilation=replaced(ones, self.dim, self.dilation),
        )
        return lax.slice_in_dim(pooled, 0, len(self.start), axis=self.dim)


def _sliding(
    call: Call, x: Padded, dim: int, width: int, stride: int, padding: int, gap: int
) -> _Windows:
    start = jnp.arange(call.shape[dim]) * stride - padding
    stop = jnp.minimum(start + (width - 1) * gap + 1, x.sizes[dim])
    return _Windows(
        dim, width, start.astype(jnp.int32), stop.astype(jnp.int32), gap, _Grid(stride, padding)
    )


def _adaptive(call: Call, x: Padded, dim: int) -> _Windows:
    size, outputs, capacity = x.sizes[dim], call.sizes[dim], x.shape[dim]
    if is_static(size) and is_static(outputs) and size % outputs == 0:
        return _sliding(call, x, dim, size // outputs, size // outputs, 0, 1)
    cell, cells = jnp.arange(call.shape[dim]), jnp.maximum(outputs, 1)
    start, stop = cell * size // cells, jnp.minimum(-(-(cell + 1) * size // cells), size)
    width = min(capacity // outputs + 2, capacity) if is_static(outputs) else capacity
    return _Windows(dim, width, start.astype(jnp.int32), stop.astype(jnp.int32), 1, None)


def _each_dimension(rank: int, x: Padded, *settings: Ints) -> list[tuple[Any, ...]]:
    dims = range(x.ndim - rank, x.ndim)
    return list(zip(dims, *(per_dimension(each, rank) for each in settings), strict=True))


def _winners(data: jax.Array, windows: Sequence[_Windows], *carried: jax.Array) -> list[jax.Array]:
    """The maxima, and what `carried` holds in their places. The first wins, or the last NaN."""
    arrays = [data, *carried]
    for each in reversed(windows):
        axis = each.dim + 1
        elements, counts = each.elements(lax.stop_gradient(arrays[0]))
        best = elements.max(axis, keepdims=True, where=counts, initial=lowest(data.dtype))
        place = positions(elements.shape, axis)
        first = jnp.where(counts & (elements == best), place, each.width).min(axis, keepdims=True)
        last_nan = jnp.where(counts & (elements != elements), place, -1).max(axis, keepdims=True)
        wins = place == jnp.where(last_nan >= 0, last_nan, first)
        arrays = [jnp.where(wins, each.elements(x)[0], 0).sum(axis, dtype=x.dtype) for x in arrays]
    return arrays


@jax.custom_jvp
def _maxima(data: jax.Array, windows: Sequence[_Windows]) -> jax.Array:
    best = data
    for each in windows:
        best = each.reduce(best, lowest(data.dtype), lax.max)
    if not is_inexact(data.dtype):
        return best
    # XLA's CPU skips NaNs in a large maximum, and keeps them in a sum.
    total = jnp.abs(data)
    for each in windows:
        total = each.reduce(total, 0, lax.add)
    return jnp.where(total != total, total, best)


@_maxima.defjvp
def _maxima_jvp(primals: Any, tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """XLA's own derivative has no dilation, and breaks ties unlike eager."""
    return _maxima(*primals), _winners(*primals, tangents[0])[1]


def _mean(
    call: Call, x: Padded, windows: Sequence[_Windows], divisor: Extent | jax.Array
) -> jax.Array:
    total = x.data.astype(computation_dtype(x.dtype))
    for each in windows:
        total = each.reduce(total, 0, lax.add)
    divisor = jnp.broadcast_to(cast(divisor, total.dtype), total.shape)
    # Integers are divided towards zero.
    return total / divisor if is_inexact(call.dtype) else lax.div(total, divisor)


def _register(rank: int, max_op: Op, average_op: Op, adaptive_op: Op) -> None:
    @lowers(max_op, padding="lowest", dims=mixing_last(rank), work=4 * PASS)
    def max_pool(
        call: Call,
        x: Padded,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> tuple[jax.Array, jax.Array]:
        if 0 in (*x.shape, *call.shape):
            return (resized(x.data, call.shape),) * 2
        settings = _each_dimension(rank, x, kernel_size, stride or kernel_size, padding, dilation)
        windows = [_sliding(call, x, *each) for each in settings]
        index = jnp.zeros(x.shape, jnp.int32)
        for each in windows:
            index = index * jnp.asarray(x.sizes[each.dim], jnp.int32) + positions(x.shape, each.dim)
        return _maxima(x.data, windows), _winners(lax.stop_gradient(x.data), windows, index)[1]

    @lowers(average_op, padding="zero", dims=mixing_last(rank))
    def avg_pool(
        call: Call,
        x: Padded,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> jax.Array:
        if 0 in (*x.shape, *call.shape):
            return resized(x.data, call.shape)
        windows, divisor = [], jnp.ones((), int)
        for dim, width, step, pad in _each_dimension(
            rank, x, kernel_size, stride or kernel_size, padding
        ):
            windows.append(_sliding(call, x, dim, width, step, pad, 1))
            start, margin = positions(call.shape, dim) * step - pad, pad * count_include_pad
            count = jnp.minimum(start + width, x.sizes[dim] + margin) - jnp.maximum(start, -margin)
            divisor = divisor * jnp.maximum(count, 1)
        return _mean(call, x, windows, divisor if divisor_override is None else divisor_override)

    @lowers(adaptive_op, padding="zero", dims=mixing_last(rank))
    def adaptive_avg_pool(call: Call, x: Padded, output_size: Sequence[Extent]) -> jax.Array:
        if 0 in (*x.shape, *call.shape):
            return resized(x.data, call.shape)
        windows = [_adaptive(call, x, dim) for dim in range(x.ndim - rank, x.ndim)]
        divisor = jnp.ones((), int)
        for each in windows:
            divisor = divisor * each.along(jnp.maximum(each.stop - each.start, 1), x.ndim)
        return _mean(call, x, windows, divisor)


for _rank in (2, 3):
    _names = (f"max_pool{_rank}d_with_indices", f"avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")
    _register(_rank, *(getattr(aten, name).default for name in _names))
