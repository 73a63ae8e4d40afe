"""The arithmetic of the batch_norm kernels. `two_passes` moves the tiles."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refimpl.kernels._batch_norm.blocks import choose_tiling
from refimpl.kernels._batch_norm.passes import Arrays, Tile, two_passes
from refimpl.kernels._batch_norm.reference import Statistics, dx_terms
from refimpl.kernels._extents import LiveExtent


def forward(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    given: Statistics | None,
    rows: LiveExtent,
    axis: int,
    eps: float,
    interpret: Any,
) -> tuple[jax.Array, Statistics]:
    def normalise(tile: Tile, channels: Arrays, sums: Arrays) -> jax.Array:
        scale, bias, *statistics = channels
        pivot, offset, variance = (statistics[0], 0, statistics[1]) if given else _moments(sums)
        gain = scale * lax.rsqrt(variance + eps)
        return (tile.load()[0] - pivot) * gain + (bias - offset * gain)

    y, sums = two_passes(
        None if given else _add_deviations,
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
    pivot, offset, variance = _moments(list(sums))
    return y, Statistics(pivot + offset, variance)


def _add_deviations(tile: Tile, _: Arrays, sums: Arrays) -> Arrays:
    """Sums deviations from a pivot, and their squares: about zero, E[x^2] - E[x]^2 would cancel.

    The pivot is the first tile's mean. Its squared distance from the true mean is at most the
    variance times the number of tiles, so what cancels is bounded whatever the data's offset.
    """
    pivot, total, squares, count = sums
    pivot = lax.cond(tile.is_first, lambda: tile.sum(tile.load()[0]) / tile.count(), lambda: pivot)
    deviation = tile.load()[0] - pivot
    total, squares = total + tile.sum(deviation), squares + tile.sum(deviation * deviation)
    return pivot, total, squares, count + tile.count()


def _moments(sums: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean, as a pivot and an offset whose sum would round, and the variance."""
    pivot, total, squares, count = sums
    share = 1 / jnp.maximum(count, 1)
    offset = total * share
    return pivot, offset, jnp.maximum(squares * share - offset * offset, 0)


def backward(
    x: jax.Array,
    dy: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    cotangents: Statistics | None,
    rows: LiveExtent,
    axis: int,
    eps: float,
    interpret: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def accumulate(tile: Tile, channels: Arrays, sums: Arrays) -> Arrays:
        (x, dy), mean = tile.load(), channels[1]
        return sums[0] + tile.sum(dy), sums[1] + tile.sum(dy * (x - mean)), sums[2] + tile.count()

    def input_gradient(tile: Tile, channels: Arrays, sums: Arrays) -> jax.Array:
        (x, dy), (scale, mean, variance, *rest) = tile.load(), channels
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
