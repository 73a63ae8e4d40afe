"""Ops that make a tensor from scalars, or copy one."""

from typing import Any

import jax
import jax.numpy as jnp
import torch

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, is_inexact
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, broadcast

aten = torch.ops.aten


def _full(call: Call, value: Any) -> jax.Array:
    scalar = Padded(cast(value.data if isinstance(value, Padded) else value, call.dtype))
    return broadcast(scalar, call.shape, call.sizes).data


@lowers(aten.full.default, aten.full_like.default, aten.fill, padding="carried")
def full(call: Call, like: Any, value: Any, **placement: Any) -> jax.Array:
    return _full(call, value)


@lowers(aten.scalar_tensor.default, padding="carried")
def scalar_tensor(call: Call, value: Any, **placement: Any) -> jax.Array:
    return _full(call, value)


@lowers(
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.empty_permuted.default,
    aten.empty_like.default,
    padding="carried",
)
def empty(call: Call, *layout: Any, **placement: Any) -> jax.Array:
    return _full(call, 0)


@lowers(aten.arange.start_step, padding="carried")
def arange(call: Call, start: Any, end: Any, step: Any = 1, **placement: Any) -> jax.Array:
    # PyTorch computes in double precision, and rounds once.
    dtype = jax.dtypes.canonicalize_dtype(float if is_inexact(call.dtype) else int)
    return cast(start, dtype) + cast(step, dtype) * jnp.arange(call.shape[0], dtype=dtype)


@lowers(
    aten.alias.default,
    aten.clone.default,
    aten._to_copy.default,
    aten.lift_fresh_copy.default,
    aten.lift_fresh.default,
    padding="carried",
)
def identity(call: Call, x: Padded, **placement: Any) -> jax.Array:
    """JAX arrays have no strides and no aliases, and the runtime casts every result."""
    return x.data


@lowers(aten.copy.default, padding="pointwise")
def copy(call: Call, target: Padded, source: Any, non_blocking: bool = False) -> jax.Array:
    return source.data if isinstance(source, Padded) else _full(call, source)
