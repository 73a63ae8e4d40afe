"""Products of bfloat16 or float16 operands that add up in float32, forward and backward.

JAX's own product with a float32 result has a float32 cotangent, so its transposes widen the other
operand to match. This primitive wraps a `dot_general` or a convolution, and its transposes and its
batched form are the primitive again. Each platform then gets its operands in the type it wants.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir

_FLOAT32 = np.dtype(np.float32)
_PRODUCTS = (lax.dot_general_p, lax.conv_general_dilated_p)

half_product_p = Primitive("refimpl_half_product")


class _Half(NamedTuple):
    dtype: np.dtype
    widen_on_cpu: bool


def is_half(dtype: np.dtype) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def accumulated(
    product: Callable[[jax.Array, jax.Array], jax.Array],
    a: jax.Array,
    b: jax.Array,
    *,
    widen_on_cpu: bool,
) -> jax.Array:
    """`product(a, b)`, as float32 if they are half. Beyond that it may only move elements."""
    return (
        _rebound(product, _Half(a.dtype, widen_on_cpu), a, b) if is_half(a.dtype) else product(a, b)
    )


def _rebound(function: Callable[..., jax.Array], half: _Half, *operands: Any) -> jax.Array:
    """Traces `function` on float32, and runs it on `operands` with its product wrapped."""
    jaxpr = jax.make_jaxpr(function)(*(_widened(jax.typeof(x)) for x in operands)).jaxpr
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for equation in jaxpr.eqns:
        args = [x.val if isinstance(x, Literal) else values[x] for x in equation.invars]
        op, (result,) = equation.primitive, equation.outvars
        if op in _PRODUCTS:
            settings = tuple(equation.params.items())
            values[result] = half_product_p.bind(*args, op=op, settings=settings, half=half)
        else:
            values[result] = op.bind(*args, **equation.params)
    return values[jaxpr.outvars[0]]


def _widened(aval: Any) -> Any:
    return aval.update(dtype=_FLOAT32, weak_type=False)


def _plain(op: Primitive, settings: Any) -> Callable[..., jax.Array]:
    return partial(op.bind, **dict(settings))


def _shape(a: Any, b: Any, *, op: Primitive, settings: Any, half: _Half) -> Any:
    return op.abstract_eval(_widened(a), _widened(b), **dict(settings))[0]


def _transposed(
    side: int, cotangent: Any, *operands: Any, op: Primitive, settings: Any, half: _Half
) -> jax.Array:
    wanted = operands[side].aval

    def gradient(cotangent: jax.Array, other: jax.Array) -> jax.Array:
        def product(x: jax.Array) -> jax.Array:
            return _plain(op, settings)(*((other, x) if side else (x, other)))

        return jax.linear_transpose(product, _widened(wanted))(cotangent)[0]

    return _rebound(gradient, half, cotangent, operands[1 - side]).astype(wanted.dtype)


def _batch(operands: Any, axes: Any, *, op: Primitive, settings: Any, half: _Half) -> Any:
    return _rebound(jax.vmap(_plain(op, settings), tuple(axes)), half, *operands), 0


def _run(
    platform: str, a: jax.Array, b: jax.Array, *, op: Primitive, settings: Any, half: _Half
) -> jax.Array:
    dtype, result, precision = half.dtype, _FLOAT32, lax.Precision.DEFAULT
    if platform == "cpu" and (half.widen_on_cpu or a.dtype != b.dtype):
        dtype = _FLOAT32
    elif platform == "tpu" and dtype == jnp.float16:
        # The matrix unit takes bfloat16, so a single pass would drop three of float16's bits.
        precision = lax.Precision.HIGH
    elif platform == "cuda" and op is lax.conv_general_dilated_p:
        # cuDNN adds up in float32 unasked. Asked for a float32 result, XLA widens the operands.
        result = dtype
    changes = {"precision": (precision, precision), "preferred_element_type": result}
    return op.bind(a.astype(dtype), b.astype(dtype), **dict(settings) | changes).astype(_FLOAT32)


half_product_p.def_impl(lambda *args, **params: _run(jax.default_backend(), *args, **params))
half_product_p.def_abstract_eval(_shape)
ad.defbilinear(half_product_p, partial(_transposed, 0), partial(_transposed, 1))
batching.primitive_batchers[half_product_p] = _batch
for _platform in (None, "cpu", "tpu", "cuda"):
    _rule = mlir.lower_fun(partial(_run, _platform or ""), multiple_results=False)
    mlir.register_lowering(half_product_p, _rule, platform=_platform)
