"""Python arithmetic on sizes and `.item()` values, which may be known only at run time."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.fx.node import Target

from refimpl._torch_compat import Args
from refimpl.lowerings.rounding import quotient
from refimpl.padded import Extent, Padded, Scalar, live_count

aten = torch.ops.aten


def _to_int(rounding: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    return lambda x: rounding(x).astype(int)


def divide(a: Scalar, b: Scalar) -> jax.Array:
    """JAX would divide two integers in float32 even in x64 mode."""
    return quotient(jnp.asarray(a, float), jnp.asarray(b, float))


def as_written(x: Any) -> Any:
    """XLA would fold a float's constants into the next operation's, or fuse the two roundings."""
    is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.where(x != x, jnp.nan, x) if is_float else x


def round_decimal(x: Any, digits: int, xp: ModuleType = jnp) -> Any:
    """Python rounds the exact value, so a tie that only the scaling made is no tie."""
    unit = 10.0 ** abs(digits)
    if digits >= 0:
        scaled = as_written(x * unit)
        excess = _error_of_product(x, xp.asarray(unit, scaled.dtype), scaled, xp)
    else:
        scaled = quotient(x, unit) if xp is jnp else x / unit
        excess = x - as_written(scaled * unit)
    whole = xp.rint(scaled)
    is_false_tie = (abs(scaled - whole) == 0.5) & (excess != 0)
    whole = xp.where(is_false_tie, xp.floor(scaled) + (excess > 0), whole)
    result = whole * unit if digits < 0 else quotient(whole, unit) if xp is jnp else whole / unit
    return xp.where(abs(scaled) < 2.0 ** (xp.finfo(scaled.dtype).nmant + 1), result, x)


def _error_of_product(a: object, b: object, product: Any, xp: ModuleType) -> Any:
    """`a * b - product` exactly, by Dekker's split into halves whose products don't round."""

    def halves(x: Any) -> tuple[Any, Any]:
        spread = as_written(x * (2.0 ** (xp.finfo(product.dtype).nmant // 2 + 1) + 1))
        high = as_written(spread - as_written(spread - x))
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def did_not_wrap(target: Any, operands: Sequence[Scalar], result: jax.Array) -> jax.Array:
    """Wrapping moves an int by its type's whole range, which even float32 can see."""
    estimate = target(
        *(jnp.asarray(x * 1.0 if type(x) is int else x, jnp.float32) for x in operands)
    )
    return abs(estimate - result.astype(jnp.float32)) < float(jnp.iinfo(result.dtype).max)


def _power(base: Scalar, exponent: Scalar) -> jax.Array:
    return jnp.power(base * 1.0 if isinstance(exponent, int) and exponent < 0 else base, exponent)


_SAME_ON_ARRAYS = [
    "add",
    "sub",
    "mul",
    "floordiv",
    "mod",
    "neg",
    "pos",
    "abs",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
]
_MATH = ["sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "log2"]

SCALAR_OPS: dict[Target, Callable[..., Scalar]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _SAME_ON_ARRAYS},
    **{getattr(math, name): getattr(jnp, name) for name in _MATH},
    **{getattr(torch, f"_sym_{name}"): getattr(jnp, name) for name in _MATH},
    operator.truediv: divide,
    operator.pow: _power,
    operator.not_: jnp.logical_not,
    math.pow: _power,
    math.floor: _to_int(jnp.floor),
    math.ceil: _to_int(jnp.ceil),
    math.trunc: _to_int(jnp.trunc),
    abs: abs,
    round: lambda x, digits=None: (
        _to_int(jnp.round)(x) if digits is None else round_decimal(x, digits)
    ),
    torch.sym_int: _to_int(jnp.trunc),
    torch.sym_float: lambda x: x.astype(float),
    torch.sym_not: jnp.logical_not,
    torch.sym_ite: jnp.where,
    torch.sym_max: jnp.maximum,
    torch.sym_min: jnp.minimum,
    torch.sym_sqrt: jnp.sqrt,
    torch.sym_sum: lambda terms: reduce(operator.add, terms),
}

GROWING = (operator.add, operator.sub, operator.mul, operator.pow)
OVERFLOW = "a Python int outgrows the integers of JAX"
DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)

# These read a tensor's own extents, and not those that tracing took it to have.
SIZE_READERS: dict[Target, Callable[..., Extent]] = {
    aten.sym_size.int: lambda x, dim: x.sizes[dim],
    aten.sym_numel.default: live_count,
}


def compute(target: Any, args: Args) -> Any:
    if target in SIZE_READERS:
        return SIZE_READERS[target](*args)
    if any(isinstance(leaf, jax.Array | Padded) for leaf in jax.tree.leaves(args)):
        return as_written(SCALAR_OPS[target](*args))
    # A divisor of 0 has failed its check, which may lie in a branch that never runs.
    return target(args[0], args[1] or 1) if target in DIVISIONS else target(*args)
