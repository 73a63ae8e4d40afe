"""PyTorch's dtypes and its type promotion, in JAX's terms."""

from collections.abc import Iterable
from functools import reduce

import jax
import jax.numpy as jnp
import torch
from jax.typing import ArrayLike

from refimpl.errors import UnsupportedError
from refimpl.padded import Padded, Real, Value

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_SCALAR_DTYPES = (torch.bool, torch.int64, torch.float32, torch.complex64)


def exact_dtype(dtype: torch.dtype) -> jnp.dtype:
    found = getattr(jnp, str(dtype).removeprefix("torch."), None)
    if found is None:
        raise UnsupportedError(f"JAX has no {dtype}: convert the tensor to another dtype")
    return jnp.dtype(found)


def jax_dtype(dtype: torch.dtype) -> jnp.dtype:
    """The dtype that holds `dtype` now: a 64-bit type narrows unless JAX's x64 mode is on."""
    return jax.dtypes.canonicalize_dtype(exact_dtype(dtype))


def is_inexact(dtype: jnp.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: jnp.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def computation_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """PyTorch computes on half-precision values in float32, and rounds once at the end."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def lowest(dtype: jnp.dtype) -> Real:
    return -jnp.inf if is_inexact(dtype) else False if dtype == jnp.bool_ else jnp.iinfo(dtype).min


def highest(dtype: jnp.dtype) -> Real:
    return jnp.inf if is_inexact(dtype) else True if dtype == jnp.bool_ else jnp.iinfo(dtype).max


def cast(value: ArrayLike, dtype: jnp.dtype) -> jax.Array:
    """A buffer or a scalar as `dtype`, by PyTorch's rules."""
    if isinstance(value, int) and jnp.issubdtype(dtype, jnp.integer):
        if not -(2**31) <= value < 2**31 and jax.dtypes.canonicalize_dtype(int).itemsize == 4:
            raise UnsupportedError(
                f"the constant {value} needs 64 bits: turn on jax_enable_x64, or use compile"
            )
        return jnp.asarray(value).astype(dtype)
    if isinstance(value, int | float) and is_inexact(dtype):
        return jnp.asarray(float(value)).astype(dtype)
    value = jnp.asarray(value)
    if is_complex(value.dtype) and not is_complex(dtype):
        value = value != 0 if dtype == jnp.bool_ else value.real
    if is_inexact(value.dtype) and jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
        # XLA saturates where PyTorch wraps around.
        value = value.astype(jnp.int32)
    return value.astype(dtype)


def promoted(operands: Iterable[Value | None]) -> jnp.dtype:
    """`torch.result_type`: a 0-d tensor, then a scalar, counts only if it is of a higher kind."""
    tensors = [x for x in operands if isinstance(x, Padded)]
    scalars = [x for x in operands if x is not None and not isinstance(x, Padded)]
    tiers = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [jax_dtype(_SCALAR_DTYPES[_kind(jnp.result_type(x))]) for x in scalars],
    )
    winners = [reduce(_promote_pair, tier) for tier in tiers if tier]
    return reduce(lambda a, b: _promote_pair(a, b) if _kind(b) > _kind(a) else a, winners)


def _kind(dtype: jnp.dtype) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))


def _promote_pair(a: jnp.dtype, b: jnp.dtype) -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.promote_types(a, b))
