"""What batch_norm and its gradient compute, in plain JAX. This is also the XLA path."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from refimpl.kernels._extents import LiveExtent, keep_live


class Statistics(NamedTuple):
    mean: jax.Array
    variance: jax.Array


def live_count(shape: tuple[int, ...], axis: int, rows: LiveExtent, dtype: jnp.dtype) -> jax.Array:
    """Live elements in a channel; at least one, so that no rows give zeros rather than NaN."""
    per_row = math.prod(shape[1:axis] + shape[axis + 1 :])
    return jnp.maximum(jnp.asarray(shape[0] if rows is None else rows, dtype) * per_row, 1)


def _others(x: jax.Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(x.ndim) if other != axis)


def reference(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    given: Statistics | None,
    rows: LiveExtent,
    axis: int,
    eps: float,
) -> tuple[jax.Array, Statistics]:
    others = _others(x, axis)
    wide = keep_live(x, {0: rows}).astype(scale.dtype)
    if given is None:
        count = live_count(x.shape, axis, rows, scale.dtype)
        # Sums are taken about each channel's first element, so a large offset costs no digits.
        first = tuple(slice(None) if other == axis else slice(1) for other in range(x.ndim))
        pivot = lax.stop_gradient(wide[first].sum(others, keepdims=True))
        shifted = keep_live(wide - pivot, {0: rows})
        offset = shifted.sum(others, keepdims=True) / count
        centred = keep_live(shifted - offset, {0: rows})
        given = Statistics((pivot + offset).ravel(), (centred * centred).sum(others) / count)
    else:
        centred = wide - lax.expand_dims(given.mean, others)
    gain = scale * lax.rsqrt(given.variance + eps)
    y = centred * lax.expand_dims(gain, others) + lax.expand_dims(bias, others)
    return keep_live(y.astype(x.dtype), {0: rows}), given


def reference_backward(
    x: jax.Array,
    dy: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    cotangents: Statistics | None,
    rows: LiveExtent,
    axis: int,
    eps: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """dx, and each channel's sums of dy and of dy * (x - mean), which give the other gradients.

    `cotangents` are those of the batch's statistics, and None if the statistics were given.
    """
    others = _others(x, axis)
    dy = keep_live(dy, {0: rows}).astype(scale.dtype)
    centred = keep_live(x.astype(scale.dtype) - lax.expand_dims(statistics.mean, others), {0: rows})
    sum_dy, sum_dy_centred = dy.sum(others), (dy * centred).sum(others)
    count = live_count(x.shape, axis, rows, scale.dtype)
    gain, slope, shift = (
        lax.expand_dims(term, others)
        for term in dx_terms(scale, statistics, cotangents, sum_dy, sum_dy_centred, count, eps)
    )
    dx = (gain * dy + slope * centred + shift).astype(x.dtype)
    return keep_live(dx, {0: rows}), sum_dy, sum_dy_centred


def dx_terms(
    scale: jax.Array,
    statistics: Statistics,
    cotangents: Statistics | None,
    sum_dy: jax.Array,
    sum_dy_centred: jax.Array,
    count: jax.Array,
    eps: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each channel, the terms of `dx = gain * dy + slope * (x - mean) + shift`."""
    gain = scale * lax.rsqrt(statistics.variance + eps)
    if cotangents is None:
        return gain, jnp.zeros_like(gain), jnp.zeros_like(gain)
    through_y = statistics_gradient(scale, statistics, sum_dy, sum_dy_centred, eps)
    slope = 2 * (through_y.variance + cotangents.variance) / count
    return gain, slope, (through_y.mean + cotangents.mean) / count


def statistics_gradient(
    scale: jax.Array,
    statistics: Statistics,
    sum_dy: jax.Array,
    sum_dy_centred: jax.Array,
    eps: float,
) -> Statistics:
    """What reaches the mean and the variance through y."""
    gain = scale * lax.rsqrt(statistics.variance + eps)
    return Statistics(-gain * sum_dy, -0.5 * gain * sum_dy_centred / (statistics.variance + eps))
