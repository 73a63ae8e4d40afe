"""Python arithmetic on sizes and `.item()` values, which may be known only at run time."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import torch

from refimpl.lowerings.rounding import quotient
from refimpl.padded import Padded, live_count

aten = torch.ops.aten


def _to_int(rounding: Callable[[Any], jax.Array]) -> Callable[[Any], jax.Array]:
    return lambda x: rounding(x).astype(int)


def divide(a: Any, b: Any) -> jax.Array:
    """JAX would divide two integers in float32 even in x64 mode."""
    return quotient(jnp.asarray(a, float), jnp.asarray(b, float))


def _power(base: Any, exponent: Any) -> jax.Array:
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

SCALAR_OPS: dict[Any, Callable[..., Any]] = {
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
    round: lambda x, digits=None: _to_int(jnp.round)(x) if digits is None else jnp.round(x, digits),
    torch.sym_int: _to_int(jnp.trunc),
    torch.sym_float: lambda x: x.astype(float),
    torch.sym_not: jnp.logical_not,
    torch.sym_ite: jnp.where,
    torch.sym_max: jnp.maximum,
    torch.sym_min: jnp.minimum,
    torch.sym_sqrt: jnp.sqrt,
    torch.sym_sum: lambda terms: reduce(operator.add, terms),
}

DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)

# These read a tensor's own extents, and not those that tracing took it to have.
SIZE_READERS: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda x, dim: x.sizes[dim],
    aten.sym_numel.default: live_count,
}


def compute(target: Any, args: Any) -> Any:
    if target in SIZE_READERS:
        return SIZE_READERS[target](*args)
    if any(isinstance(leaf, jax.Array | Padded) for leaf in jax.tree.leaves(args)):
        return SCALAR_OPS[target](*args)
    # A divisor of 0 has failed its check, which may lie in a branch that never runs.
    return target(args[0], args[1] or 1) if target in DIVISIONS else target(*args)
