"""Sorts and searches. Padding holds what sorts last, and a stable sort keeps it behind its ties."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.kernels._deferred import deferred
from refimpl.lowerings import dtypes
from refimpl.lowerings.call import Call
from refimpl.lowerings.facts import MOVE, OpView, along
from refimpl.lowerings.indexing import checked_index
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, Value, filled, positions, replaced, resized

aten = torch.ops.aten
Pair = tuple[jax.Array, jax.Array]

# Some 16 comparisons for each element, none of them in a vector.
_SORTING = 64 * MOVE
_FEW = 256


def sort_keys(x: Padded, descending: bool = False) -> jax.Array:
    """The buffer, with padding that no live element sorts after. NaN is greater than infinity."""
    greatest = jnp.nan if dtypes.is_inexact(x.dtype) else dtypes.highest(x.dtype)
    return lax.stop_gradient(filled(x, dtypes.lowest(x.dtype) if descending else greatest).data)


def stable_order(keys: jax.Array, dim: int = -1, descending: bool = False) -> jax.Array:
    plain = partial(jnp.argsort, axis=dim, stable=True, descending=descending, dtype=jnp.int32)
    if keys.size < _FEW or dtypes.is_complex(keys.dtype):
        return plain(keys)
    packed = partial(_order_of_packed_keys, dim=dim % keys.ndim, descending=descending)
    if keys.dtype.itemsize <= 4:
        return deferred(packed, plain, keys, on="cpu")
    # Narrowing can see into this, and may spare a TPU its 64 bits.
    return lax.platform_dependent(
        keys, cpu=partial(deferred, packed, plain, on="cpu"), default=plain
    )


def _order_of_packed_keys(keys: jax.Array, dim: int, descending: bool) -> jax.Array:
    """XLA's CPU sorts integers five times as fast as pairs, so each holds its own position."""
    with jax.enable_x64(True):
        ranked = ~_as_integers(keys) if descending else _as_integers(keys)
        places = jnp.broadcast_to(positions(keys.shape, dim), keys.shape)

        def by(half: jax.Array) -> jax.Array:
            return lax.sort(half << 32 | places, dim, is_stable=False).astype(jnp.int32)

        if keys.dtype.itemsize <= 4:
            return by(ranked)
        take = partial(jnp.take_along_axis, axis=dim, mode="clip", wrap_negative_indices=False)
        order = by(ranked ^ 2**31)
        return take(order, by(take(ranked >> 32, order)))


def _as_integers(keys: jax.Array) -> jax.Array:
    """int64s in the same order. Those of narrower keys fit in 32 bits."""
    bits = 64 if keys.dtype.itemsize > 4 else 32
    if not dtypes.is_inexact(keys.dtype):
        is_unsigned = jnp.issubdtype(keys.dtype, jnp.unsignedinteger)
        return keys.astype(jnp.int64) + is_unsigned * -(2 ** (bits - 1))
    pattern, largest = keys.astype(f"float{bits}").view(f"int{bits}"), 2 ** (bits - 1) - 1
    signed = jnp.where(pattern < 0, -(pattern & largest), pattern)
    return jnp.where(keys != keys, largest, signed).astype(jnp.int64)


def _in_order(x: Padded, order: jax.Array, dim: int) -> Pair:
    return jnp.take_along_axis(x.data, order, dim, mode="clip", wrap_negative_indices=False), order


@lowers(aten.sort.default, aten.sort.stable, padding="unread", dims=along, work=_SORTING)
def sort(
    call: Call, x: Padded, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Pair:
    if x.ndim == 0:
        return x.data, jnp.zeros((), int)
    return _in_order(x, stable_order(sort_keys(x, descending), dim, descending), dim)


@lowers(aten.topk.default, padding="unread", dims=along, work=4 * MOVE)
def topk(
    call: Call, x: Padded, k: Extent, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Pair:
    """A run-time `k` takes as many as its capacity, and the surplus is padding."""
    if x.ndim == 0:
        return x.data, jnp.zeros((), int)
    capacity = call.capacity(k, x.shape[dim]) if isinstance(k, jax.Array) else k
    keys = sort_keys(x, largest)
    if largest and x.dtype != bool and 0 < capacity <= x.shape[dim]:
        # top_k is faster than a sort, but orders a NaN by its sign.
        keys = jnp.where(keys != keys, jnp.nan, keys) if dtypes.is_inexact(x.dtype) else keys
        order = lax.top_k(keys, capacity, axis=dim % x.ndim)[1]
    else:
        order = resized(stable_order(keys, dim, largest), replaced(x.shape, dim, capacity))
    return _in_order(Padded(resized(x.data, replaced(x.shape, dim, x.shape[dim] or 1))), order, dim)


def _search_dims(op: OpView) -> str | None:
    if op.sorter is not None or len(op.operands) != 2:
        return None
    return "_, ... -> ..." if op.sorted_sequence.ndim == 1 else "..._, ..._ -> ..._"


@lowers(aten.searchsorted, padding="unread", dims=_search_dims, work=8 * MOVE)
def searchsorted(
    call: Call,
    boundaries: Padded,
    x: Value,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Padded | None = None,
) -> jax.Array:
    """Eager's own bisection, so NaNs and unsorted boundaries give what they give there."""
    dtype = dtypes.promoted((boundaries, x))
    values = lax.stop_gradient(dtypes.cast(x.data if isinstance(x, Padded) else x, dtype))
    table, count = lax.stop_gradient(dtypes.cast(boundaries.data, dtype)), boundaries.sizes[-1]
    if table.size == 0:
        return jnp.zeros(values.shape, int)
    if sorter is not None:
        order = resized(checked_index(call, sorter, count), table.shape)
        table = jnp.take_along_axis(table, order, -1, mode="clip")
    if table.ndim > 1:
        table = resized(table, (*values.shape[:-1], table.shape[-1]))
    sought = values if table.ndim > 1 else values.reshape(-1)
    precedes = jnp.less if right or side == "right" else jnp.less_equal

    def halve(step: jax.Array, interval: Pair) -> Pair:
        low, high = interval
        middle = low + ((high - low) >> 1)
        probe = jnp.take_along_axis(table, middle, -1, mode="clip", wrap_negative_indices=False)
        below = precedes(sought, probe) | (low == high)
        return jnp.where(below, low, middle + 1), jnp.where(below, middle, high)

    whole = jnp.zeros(sought.shape, jnp.int32), jnp.full(sought.shape, count, jnp.int32)
    return lax.fori_loop(0, table.shape[-1].bit_length(), halve, whole)[0].reshape(values.shape)
