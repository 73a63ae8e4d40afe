"""The kernel's derivative: one more kernel for dx, and a little arithmetic on its sums."""

from functools import partial
from typing import Any

import jax
from jax import lax

from refimpl.kernels._batch_norm import tpu
from refimpl.kernels._batch_norm.reference import (
    Statistics,
    reference,
    reference_backward,
    statistics_gradient,
)
from refimpl.kernels._dispatch import Choice, launch
from refimpl.kernels._extents import LiveExtent

Result = tuple[jax.Array, Statistics]
Residuals = tuple[jax.Array, jax.Array, Statistics | None, Statistics | None, LiveExtent]


def normalise(
    axis: int,
    eps: float,
    kernels: Choice,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    given: Statistics | None,
    rows: LiveExtent,
) -> Result:
    kernel, xla = (partial(f, axis=axis, eps=eps) for f in (tpu.forward, reference))
    rules = partial(_forward, axis, eps), partial(_backward, axis, eps)
    return launch(kernel, xla, kernels, x, scale, bias, given, rows, gradient=rules)


def _forward(axis: int, eps: float, kernels: Choice, *args: Any) -> tuple[Result, Residuals]:
    x, scale, _, given, rows = args
    y, statistics = normalise(axis, eps, kernels, *args)
    return (y, statistics), (x, scale, given, statistics if given is None else None, rows)


def _backward(
    axis: int, eps: float, kernels: Choice, residuals: Residuals, cotangents: Result
) -> tuple[jax.Array, jax.Array, jax.Array, Statistics | None, None]:
    x, scale, given, computed, rows = residuals
    dy, d_statistics = cotangents
    statistics = given or computed
    assert statistics is not None
    dx, sum_dy, sum_dy_centred = _dx_and_sums(
        axis, eps, kernels, x, dy, scale, statistics, None if given else d_statistics, rows
    )
    d_given = None
    if given:
        through_y = statistics_gradient(scale, given, sum_dy, sum_dy_centred, eps)
        d_given = jax.tree.map(lax.add, through_y, d_statistics)
    return dx, sum_dy_centred * lax.rsqrt(statistics.variance + eps), sum_dy, d_given, None


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _dx_and_sums(axis: int, eps: float, kernels: Choice, *args: Any) -> Any:
    kernel, xla = (partial(f, axis=axis, eps=eps) for f in (tpu.backward, reference_backward))
    return launch(kernel, xla, kernels, *args)


@_dx_and_sums.defjvp
def _second_order(axis: int, eps: float, kernels: Choice, primals: Any, tangents: Any) -> Any:
    """Too rare to deserve a third kernel."""
    return jax.jvp(partial(reference_backward, axis=axis, eps=eps), primals, tangents)
