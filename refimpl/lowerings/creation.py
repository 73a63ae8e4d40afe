"""Ops that make a tensor from scalars, or copy one."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype, is_inexact, jax_dtype
from refimpl.lowerings.facts import ELEMENTWISE
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, Real, Value, broadcast

aten = torch.ops.aten

# Compile time grows with the size of a constant.
_LONGEST_TABLE = 2**16


def _full(call: Call, value: Value) -> jax.Array:
    scalar = Padded(cast(value.data if isinstance(value, Padded) else value, call.dtype))
    return broadcast(scalar, call.shape, call.sizes).data


@lowers(
    aten.full.default,
    aten.full_like.default,
    aten.fill,
    padding="carried",
    dims=ELEMENTWISE,
    work=0,
)
def full(
    call: Call, like: Padded | Sequence[Extent], value: Value, **placement: object
) -> jax.Array:
    return _full(call, value)


@lowers(aten.scalar_tensor.default, padding="carried")
def scalar_tensor(call: Call, value: Value, **placement: object) -> jax.Array:
    return _full(call, value)


@lowers(
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.empty_permuted.default,
    aten.empty_like.default,
    padding="carried",
    dims=ELEMENTWISE,
    work=0,
)
def empty(call: Call, *layout: object, **placement: object) -> jax.Array:
    return _full(call, 0)


@lowers(aten.arange.start_step, padding="carried")
def arange(
    call: Call, start: Real, end: Real | None, step: Real = 1, **placement: object
) -> jax.Array:
    """Eager computes floats in float64 on a CPU, as the table does, and float32 on a GPU."""
    (count,) = call.shape
    dtype = computation_dtype(call.dtype)
    if not is_inexact(dtype) or all(_is_whole(x, count) for x in (start, step)):
        dtype = jax_dtype(torch.int64)
    elif isinstance(start + step, int | float) and count <= _LONGEST_TABLE:
        return jnp.asarray((start + step * np.arange(count, dtype=float)).astype(dtype))
    return cast(start, dtype) + cast(step, dtype) * jnp.arange(count, dtype=dtype)


def _is_whole(number: Real, count: int) -> bool:
    """Whether it is an integer, of which a sum of `count` can't overflow."""
    if isinstance(number, int | float):
        return number == int(number) and abs(number) * (count + 1) < 2**30
    return not is_inexact(number.dtype)


@lowers(
    aten.alias.default,
    aten.clone.default,
    aten._to_copy.default,
    aten.lift_fresh_copy.default,
    aten.lift_fresh.default,
    padding="carried",
    dims=ELEMENTWISE,
    work=0,
)
def identity(call: Call, x: Padded, **placement: object) -> jax.Array:
    """JAX arrays have no strides and no aliases, and the runtime casts every result."""
    return x.data


@lowers(aten.copy.default, padding="pointwise")
def copy(call: Call, target: Padded, source: Value, non_blocking: bool = False) -> jax.Array:
    return source.data if isinstance(source, Padded) else _full(call, source)
