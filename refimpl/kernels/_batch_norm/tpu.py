"""The arithmetic of the batch_norm kernels. `two_passes` moves the tiles."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refimpl.kernels._batch_norm.blocks import choose_tiling
from refimpl.kernels._batch_norm.passes import Arrays, Tile, two_passes
from refimpl.kernels._batch_norm.reference import Statistics, dx_terms
from refimpl.kernels._extents import Extent


def forward(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    given: Statistics | None,
    rows: Extent,
    axis: int,
    eps: float,
    interpret: Any,
) -> tuple[jax.Array, Statistics]:
    def normalise(tile: Tile, channels: Arrays, sums: Arrays) -> jax.Array:
        scale, bias, *statistics = channels
        if statistics:
            centred, variance = tile.values[0] - statistics[0], statistics[1]
        else:
            pivot, offset, squares, count = sums
            centred, variance = tile.values[0] - pivot - offset, squares / count
        return centred * (scale * lax.rsqrt(variance + eps)) + bias

    y, sums = two_passes(
        None if given else _merge_moments,
        normalise,
        [x],
        [scale, bias, *(given or ())],
        rows,
        sums=1 if given else 4,
        tiling=choose_tiling(x.shape, x.dtype, axis, inputs=1),
        name="refimpl_batch_norm",
        interpret=interpret,
    )
    if given:
        return y, given
    pivot, offset, squares, count = sums
    return y, Statistics(pivot + offset, squares / jnp.maximum(count, 1))


def _merge_moments(tile: Tile, _: Arrays, sums: Arrays) -> Arrays:
    """Merges the tile's own mean and squared deviations in; E[x^2] - E[x]^2 would cancel.

    The mean is `pivot + offset`, where the pivot is the channel's first element. Sums about the
    pivot stay small, so data far from zero loses no digits.
    """
    (x,), (pivot, offset, squares, count) = tile.values, sums
    first = x[tuple(slice(1) if axis in tile.extents else slice(None) for axis in range(x.ndim))]
    pivot = jnp.where(tile.is_first, first, pivot)
    shifted, added = x - pivot, tile.count()
    tile_offset = tile.sum(shifted) / added
    tile_squares = tile.sum(jnp.square(shifted - tile_offset))
    gap, share = tile_offset - offset, added / (count + added)
    squares += tile_squares + gap * gap * count * share
    return pivot, offset + gap * share, squares, count + added


def backward(
    x: jax.Array,
    dy: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    cotangents: Statistics | None,
    rows: Extent,
    axis: int,
    eps: float,
    interpret: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def accumulate(tile: Tile, channels: Arrays, sums: Arrays) -> Arrays:
        (x, dy), mean = tile.values, channels[1]
        return sums[0] + tile.sum(dy), sums[1] + tile.sum(dy * (x - mean)), sums[2] + tile.count()

    def input_gradient(tile: Tile, channels: Arrays, sums: Arrays) -> jax.Array:
        (x, dy), (scale, mean, variance, *rest) = tile.values, channels
        sum_dy, sum_dy_centred, count = sums
        cotangents = Statistics(*rest) if rest else None
        gain, slope, shift = dx_terms(
            scale, Statistics(mean, variance), cotangents, sum_dy, sum_dy_centred, count, eps
        )
        return gain * dy + slope * (x - mean) + shift if rest else gain * dy

    dx, sums = two_passes(
        accumulate,
        input_gradient,
        [x, dy],
        [scale, *statistics, *(cotangents or ())],
        rows,
        sums=3,
        tiling=choose_tiling(x.shape, x.dtype, axis, inputs=2),
        name="refimpl_batch_norm_backward",
        interpret=interpret,
    )
    return dx, sums[0], sums[1]
