"""Batch normalisation over live rows: the entry point, which checks and normalises."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from refimpl.kernels._batch_norm.blocks import beats_xla
from refimpl.kernels._batch_norm.gradient import normalise
from refimpl.kernels._batch_norm.reference import Statistics
from refimpl.kernels._dispatch import Kernels, check_choice, supports, vary_together
from refimpl.kernels._extents import LiveExtent, clamp_extent


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    rows: int | jax.Array | None = None,
    eps: float = 1e-5,
    axis: int = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    kernels: Kernels = "pallas",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalises each channel of `x[:rows]`. Returns `(y, mean, biased variance)`.

    `y` has the shape and dtype of `x`, and is zero beyond `rows`. The statistics are at least
    float32, and zero if no row is live. Padding reaches neither a result nor a gradient.

    Args:
        scale, bias: one value for each channel, or None for ones and zeros.
        rows: the live extent of axis 0, which may be traced. It is clamped into the buffer.
        axis: where the channels are: 1 for NCHW, -1 for NHWC.
        mean, variance: statistics to use in place of the batch's own, as in inference.
        kernels: "pallas" is the kernel, interpreted off a TPU. "xla" is the reference. "auto" is
            the kernel on a TPU, unless the dtype or the shape is better left to XLA.
    """
    x = jnp.asarray(x)
    check_choice("batch_norm", kernels, x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"batch_norm needs a floating-point x, but its dtype is {x.dtype}")
    if not -x.ndim < axis < x.ndim or axis == 0:
        raise ValueError(
            f"batch_norm needs rows on axis 0 and channels on a later axis, "
            f"but got axis={axis} for x of shape {x.shape}"
        )
    if (mean is None) != (variance is None):
        raise ValueError("batch_norm needs both mean and variance, or neither")
    channels, dtype = x.shape[axis], jnp.promote_types(x.dtype, jnp.float32)

    def per_channel(name: str, value: ArrayLike | None, default: float = 0) -> jax.Array:
        if value is None:
            return jnp.full(channels, default, dtype)
        if jnp.shape(value) != (channels,):
            raise ValueError(
                f"batch_norm needs a {name} of shape {(channels,)} for axis {axis} of x "
                f"{x.shape}, but got {jnp.shape(value)}"
            )
        return jnp.asarray(value, dtype)

    given = None
    if mean is not None:
        given = Statistics(per_channel("mean", mean), per_channel("variance", variance))
    scale, bias = per_channel("scale", scale, default=1), per_channel("bias", bias)
    live = clamp_extent("rows", rows, x.shape[0])
    y, statistics = _dispatch(x, scale, bias, given, live, axis % x.ndim, float(eps), kernels)
    return y, statistics.mean, statistics.variance


@partial(jax.jit, static_argnums=(5, 6, 7), inline=True)
def _dispatch(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    given: Statistics | None,
    rows: LiveExtent,
    axis: int,
    eps: float,
    kernels: Kernels,
) -> tuple[jax.Array, Statistics]:
    wanted = kernels == "pallas" or beats_xla(rows, training=given is None)
    if not (wanted and x.size and supports("batch_norm", x.dtype)):
        kernels = "xla"
    return normalise(axis, eps, kernels, *vary_together((x, scale, bias, given, rows)))
