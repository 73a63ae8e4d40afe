"""Ops whose every result depends on the operands' elements at the same position alone."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl._torch_compat import Op
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype, is_complex, is_inexact, promoted
from refimpl.lowerings.fusion import computed_once
from refimpl.lowerings.registry import lowers
from refimpl.lowerings.rounding import logarithm, quotient
from refimpl.padded import Padded, Real, Scalar, Value, live_mask

aten = torch.ops.aten


def elements(operand: Value, dtype: jnp.dtype) -> jax.Array:
    """A tensor's buffer, or a scalar, in the dtype in which to compute a result of `dtype`."""
    if operand is None or isinstance(operand, str):
        return operand
    if isinstance(operand, Padded):
        return cast(cast(operand.data, dtype), computation_dtype(dtype))
    return cast(operand, computation_dtype(dtype))


def pointwise(
    table: Mapping[Op, Callable[..., jax.Array]], in_operands_dtype: bool = False
) -> None:
    """Registers functions of arrays. They compute in the result's dtype, or in the operands'."""

    def register(op: Op, function: Callable[..., jax.Array]) -> None:
        @lowers(op, padding="pointwise")
        def lowering(call: Call, *operands: Value, **options: object) -> jax.Array:
            dtype = promoted(operands) if in_operands_dtype else call.dtype
            return function(*(elements(operand, dtype) for operand in operands), **options)

    for op, function in table.items():
        register(op, function)


def _add(a: jax.Array, b: jax.Array, alpha: Scalar = 1) -> jax.Array:
    return a + (b if isinstance(alpha, int) and alpha == 1 else b * cast(alpha, b.dtype))


def _subtract(a: jax.Array, b: jax.Array, alpha: Scalar = 1) -> jax.Array:
    return a - (b if isinstance(alpha, int) and alpha == 1 else b * cast(alpha, b.dtype))


def _wave(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """XLA takes these for cheap, and would compute a table of rotations again for every head."""
    return computed_once(function(x)) if 64 <= x.size <= 2**20 else function(x)


def _sign(x: jax.Array) -> jax.Array:
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _abs(x: jax.Array) -> jax.Array:
    # PyTorch's gradient at 0 is 0, and JAX's is 1.
    return jnp.where(x == 0, 0, jnp.abs(x)) if is_inexact(x.dtype) else jnp.abs(x)


def _extreme(choose: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA's CPU may skip a NaN once it fuses this into a sum. At one, eager's slopes are both 1."""
    found = choose(a, b)
    return jnp.where((a != a) | (b != b), a + b, found) if is_inexact(found.dtype) else found


def _clamp(
    x: jax.Array, low: jax.Array | Real | None = None, high: jax.Array | Real | None = None
) -> jax.Array:
    if not is_inexact(x.dtype):
        # Unlike a selection, these show the result's range.
        x = x if low is None else jnp.maximum(x, low)
        return x if high is None else jnp.minimum(x, high)
    if high is not None and low is not None and jnp.ndim(low):
        # Where the limits meet, eager gives the lower one no gradient.
        low = jnp.where(low == high, lax.stop_gradient(low), low)
    # On a limit the whole gradient goes to x, where jnp.clip would halve it.
    if low is not None:
        x = jnp.where((x < low) | (low != low), low, x)
    if high is not None:
        x = jnp.where((x > high) | (high != high), high, x)
    return x


def _hardtanh(x: jax.Array, low: Real = -1, high: Real = 1) -> jax.Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _elu(x: jax.Array, alpha: Scalar = 1, scale: Real = 1, input_scale: Real = 1) -> jax.Array:
    # At 0, eager takes the slope from the left and the curvature from the right.
    exponent = jnp.where(x > 0, 0, x) * input_scale
    return scale * jnp.where(x > 0, x, alpha * jnp.where(x == 0, exponent, jnp.expm1(exponent)))


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    """At the origin eager's slopes are 0. A point along the axis has the same angle."""
    is_origin = (y == 0) & (x == 0)
    along_axis = lax.stop_gradient(jnp.copysign(1, x))
    y, x = jnp.where(is_origin, lax.stop_gradient(y), y), jnp.where(is_origin, along_axis, x)
    return jnp.arctan2(y, x)


def _softplus(x: jax.Array, beta: Scalar = 1, threshold: Real = 20) -> jax.Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _gelu(x: jax.Array, approximate: str = "none") -> jax.Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _rounded(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    return lambda x: function(x) if is_inexact(x.dtype) else x


pointwise(
    {
        aten.add: _add,
        aten.sub: _subtract,
        aten.rsub: lambda a, b, alpha=1: _subtract(b, a, alpha),
        aten.mul: jnp.multiply,
        aten.div.Tensor: quotient,
        aten.div.Scalar: quotient,
        aten.neg: jnp.negative,
        aten.reciprocal: jnp.reciprocal,
        aten.sign: _sign,
        aten.maximum: partial(_extreme, jnp.maximum),
        aten.minimum: partial(_extreme, jnp.minimum),
        aten.clamp: _clamp,
        aten.clamp_min: _clamp,
        aten.clamp_max: lambda x, high: _clamp(x, None, high),
        aten.floor: _rounded(jnp.floor),
        aten.ceil: _rounded(jnp.ceil),
        aten.trunc: _rounded(jnp.trunc),
        aten.round.default: _rounded(jnp.round),
        aten.sqrt: jnp.sqrt,
        aten.rsqrt: lax.rsqrt,
        aten.exp: jnp.exp,
        aten.exp2: lambda x: 2**x,
        aten.expm1: jnp.expm1,
        aten.log: jnp.log,
        aten.log2: partial(logarithm, 2),
        aten.log10: partial(logarithm, 10),
        aten.log1p: jnp.log1p,
        aten.sin: partial(_wave, jnp.sin),
        aten.cos: partial(_wave, jnp.cos),
        aten.tan: jnp.tan,
        aten.asin: jnp.arcsin,
        aten.acos: jnp.arccos,
        aten.atan: jnp.arctan,
        aten.atan2: _atan2,
        aten.sinh: jnp.sinh,
        aten.cosh: jnp.cosh,
        aten.tanh: jnp.tanh,
        aten.asinh: jnp.arcsinh,
        aten.acosh: jnp.arccosh,
        aten.atanh: jnp.arctanh,
        aten.erf: lax.erf,
        aten.sigmoid: jax.nn.sigmoid,
        aten.relu: lambda x: jnp.where(x <= 0, 0, x),
        aten.leaky_relu: lambda x, slope=0.01: jnp.where(x > 0, x, x * slope),
        aten.hardtanh: _hardtanh,
        aten.elu: _elu,
        aten.gelu: _gelu,
        aten.silu: jax.nn.silu,
        aten.softplus: _softplus,
        aten.bitwise_not: jnp.invert,
        aten.bitwise_and: jnp.bitwise_and,
        aten.bitwise_or: jnp.bitwise_or,
        aten.bitwise_xor: jnp.bitwise_xor,
        aten.bitwise_left_shift: jnp.left_shift,
        aten.bitwise_right_shift: jnp.right_shift,
        aten.__lshift__: jnp.left_shift,
        aten.__rshift__: jnp.right_shift,
        aten.logical_not: jnp.logical_not,
        aten.logical_and: jnp.logical_and,
        aten.logical_or: jnp.logical_or,
        aten.logical_xor: jnp.logical_xor,
    }
)

pointwise(
    {
        aten.abs: _abs,
        aten.isnan: jnp.isnan,
        aten.isinf: jnp.isinf,
        aten.signbit: jnp.signbit,
    },
    in_operands_dtype=True,
)


def _comparison(op: Op, compare: Callable[[jax.Array, jax.Array], jax.Array]) -> None:
    @lowers(op, padding="pointwise")
    def lowering(call: Call, a: Value, b: Value) -> jax.Array:
        # Unlike arithmetic, a comparison rounds a scalar to a half-precision tensor's dtype.
        dtype = promoted((a, b))
        return compare(*(cast(x.data if isinstance(x, Padded) else x, dtype) for x in (a, b)))


for _name, _compare in {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}.items():
    _comparison(getattr(aten, _name), _compare)


@lowers(aten.where.self, padding="pointwise")
def where(call: Call, condition: Padded, a: Value, b: Value) -> jax.Array:
    return jnp.where(condition.data, elements(a, call.dtype), elements(b, call.dtype))


@lowers(aten.masked_fill, padding="pointwise")
def masked_fill(call: Call, x: Padded, mask: Padded, value: Value) -> jax.Array:
    return where(call, mask, value, x)


@lowers(aten.pow, padding="pointwise")
def power(call: Call, base: Value, exponent: Any) -> jax.Array:
    base = elements(base, call.dtype)
    if not isinstance(exponent, Padded) and not is_inexact(call.dtype):
        call.check(exponent >= 0, "integers can't be raised to a negative power")
        exponent = abs(exponent)
    if isinstance(exponent, int | float) and base.dtype != bool:
        if exponent == 0.5:
            return jnp.sqrt(base)
        if abs(exponent) <= 64 and exponent == int(exponent):
            return lax.integer_pow(base, int(exponent))
    exponent = elements(exponent, call.dtype)
    if is_inexact(base.dtype) or base.dtype == bool:
        # JAX's slope at 0 ** 0 and its curvature at 0 ** 1 are NaN, and PyTorch's are 0.
        is_flat, is_straight = ((base == 0) & (exponent == each) for each in (0, 1))
        curved = jnp.power(jnp.where(is_flat | is_straight, True, base), exponent)
        return jnp.where(is_straight, base, curved)
    # Of the integers, only 1 and -1 have a negative power that doesn't truncate to 0.
    whole = _integer_power(base, jnp.abs(exponent))
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, whole)


def _integer_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """Square and multiply over every bit: jnp.power looks at the lowest six alone."""
    base, exponent = jnp.broadcast_arrays(base, exponent)

    def step(bit: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        result, square = state
        wanted = (exponent >> jnp.asarray(bit, exponent.dtype)) & 1 == 1
        return jnp.where(wanted, result * square, result), square * square

    return lax.fori_loop(0, 8 * base.dtype.itemsize, step, (jnp.ones_like(base), base))[0]


def _division(ops: list[Op], divide: Callable[..., jax.Array]) -> None:
    @lowers(*ops, padding="pointwise")
    def lowering(call: Call, a: Value, b: Value, **options: object) -> jax.Array:
        dividend, divisor = elements(a, call.dtype), elements(b, call.dtype)
        if not is_inexact(call.dtype) and not (isinstance(b, int) and b):
            zero = Padded(jnp.broadcast_to(divisor == 0, call.shape), call.sizes)
            call.check(~(zero.data & live_mask(zero)).any(), "integer division by zero")
        return divide(*jnp.broadcast_arrays(dividend, divisor), **options)


def _divide(a: jax.Array, b: jax.Array, rounding_mode: str | None = "floor") -> jax.Array:
    if not is_inexact(a.dtype):
        return a // b if rounding_mode == "floor" else lax.div(a, b)
    if rounding_mode is None or is_complex(a.dtype):
        return quotient(a, b)
    if rounding_mode == "trunc":
        return jnp.trunc(quotient(a, b))
    return lax.stop_gradient(jnp.where(b == 0, a / b, a // b))


_division([aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide], _divide)
_division([aten.remainder], jnp.remainder)
_division([aten.fmod], lax.rem)
