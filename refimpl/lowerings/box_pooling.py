"""Pooling over boxes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import computation_dtype
from refimpl.lowerings.facts import Facts
from refimpl.lowerings.registry import lowers_by_name
from refimpl.lowerings.rounding import quotient, rounded
from refimpl.padded import Extent, Padded, live_mask, taken


class _Taps(NamedTuple):
    places: tuple[jax.Array, jax.Array]
    weights: tuple[jax.Array, jax.Array]
    inside: jax.Array


def _taps(at: jax.Array, size: Extent) -> _Taps:
    inside = (at >= -1) & (at <= size)
    at = jnp.clip(jnp.where(inside, at, 0), 0, size - 1)
    low = at.astype(jnp.int32)
    share = at - low
    return _Taps((low, jnp.minimum(low + 1, size - 1)), (1 - share, share), inside)


@lowers_by_name("torchvision::roi_align", "unread", Facts(work=0))
def roi_align(
    call: Call,
    x: Padded,
    rois: Padded,
    scale: float,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> jax.Array:
    if 0 in call.shape or 0 in x.shape:
        return jnp.zeros(call.shape, call.dtype)
    dtype = computation_dtype(x.dtype)
    _, channels, rows, columns = x.shape
    table = x.data.astype(dtype).transpose(0, 2, 3, 1).reshape(-1, channels)
    live = live_mask(rois, [0])
    boxes = jnp.where(live, lax.stop_gradient(rois.data).astype(dtype), 0)
    image = boxes[:, 0].astype(jnp.int32)
    corners = rounded(boxes[:, 1:] * scale) - 0.5 * aligned
    starts, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
    sides = sides if aligned else jnp.maximum(sides, 1)
    bins = quotient(sides, jnp.array([width, height], dtype))
    grids = jnp.ceil(bins) if sampling_ratio <= 0 else jnp.full_like(bins, sampling_ratio)
    grids = jnp.where(live & (grids > 0), grids, 0).astype(jnp.int32)
    samples = grids[:, 0] * grids[:, 1]
    ends = jnp.cumsum(samples, dtype=jnp.int32)
    tile = max(min(2**18 // (channels * height * width), 256), 1)
    shape = len(boxes), height, width, channels

    def step(number: jax.Array) -> jax.Array:
        item = number * tile + jnp.arange(tile, dtype=jnp.int32)
        box = jnp.minimum((ends <= item[:, None]).sum(1, dtype=jnp.int32), len(ends) - 1)
        start, size, grid, first = (taken(a, 0, box) for a in (starts, bins, grids, ends - samples))
        grid = jnp.maximum(grid, 1)
        within = jnp.stack(jnp.divmod(item - first, grid[:, 0])[::-1], 1).astype(dtype)
        shift = quotient((within + 0.5) * size, grid.astype(dtype))
        across, down = (
            _taps(
                start[:, i, None]
                + rounded(jnp.arange(n, dtype=dtype) * size[:, i, None])
                + shift[:, i, None],
                x.sizes[3 - i],
            )
            for i, n in enumerate((width, height))
        )
        top = taken(image, 0, box)[:, None, None] * rows
        total = sum(
            (a[:, :, None] * b[:, None])[..., None]
            * taken(table, 0, (top + row[:, :, None]) * columns + column[:, None])
            for row, a in zip(down.places, down.weights, strict=True)
            for column, b in zip(across.places, across.weights, strict=True)
        )
        counts = down.inside[:, :, None] & across.inside[:, None] & (item < ends[-1])[:, None, None]
        total = jnp.where(
            counts[..., None], total / grid.prod(1).astype(dtype)[:, None, None, None], 0
        )
        return jnp.zeros(shape, dtype).at[box].add(total, mode="promise_in_bounds")

    return call.summed([step], -(-ends[-1:] // tile), jnp.zeros(shape, dtype)).transpose(0, 3, 1, 2)
