"""A product that is zero wherever its first factor is, even if the second is infinite.

A mean over no rows has an infinite cotangent, which must not reach the padding. A `where` would do
for that, but it would also hide the slope of a gradient that happens to be zero.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from refimpl.kernels._dispatch import vary_together

_scaled_p = Primitive("refimpl_scaled")


def scaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Both have the same shape and dtype."""
    return _scaled_p.bind(*vary_together((x, factor)))


def _run(x: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, x * factor)


def _batch(operands: Any, axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    pairs = zip(operands, axes, strict=True)
    leading = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    return scaled(*jnp.broadcast_arrays(*leading)), 0


_scaled_p.def_impl(_run)
_scaled_p.def_abstract_eval(lambda x, factor: x)
ad.defbilinear(
    _scaled_p,
    lambda cotangent, x, factor: scaled(cotangent, factor),
    lambda cotangent, x, factor: scaled(x, cotangent),
)
batching.primitive_batchers[_scaled_p] = _batch
mlir.register_lowering(_scaled_p, mlir.lower_fun(_run, multiple_results=False))
