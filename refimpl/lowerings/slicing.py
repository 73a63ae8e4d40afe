"""Ops that cut tensors apart and join them, at places that may be known only at run time."""

from collections.abc import Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast
from refimpl.lowerings.facts import ELEMENTWISE, OpView, along, letters, mixing_last
from refimpl.lowerings.registry import lowers
from refimpl.padded import (
    Extent,
    Padded,
    Scalar,
    broadcast,
    filled,
    is_static,
    positions,
    replaced,
    resized,
    taken,
    window,
)

aten = torch.ops.aten

_LONGEST = 2**31 - 1


def _slice_range(
    size: Extent, start: Extent | None, end: Extent | None, step: Extent
) -> tuple[Extent, Extent]:
    """Where a Python slice begins, and how many elements it has."""
    if all(part is None or is_static(part) for part in (size, start, end, step)):
        chosen = range(size)[start:end:step]
        return chosen.start, len(chosen)

    def clamped(index: Extent) -> jax.Array:
        index = max(-_LONGEST, min(index, _LONGEST)) if is_static(index) else index
        return jnp.clip(jnp.where(index < 0, index + size, index), 0, size)

    # A start past the end gives an empty slice, clamped or not, so it can stay static.
    start = start or 0 if start is None or (is_static(start) and start >= 0) else clamped(start)
    end = size if end is None else clamped(end)
    return start, (jnp.maximum(end - start, 0) + step - 1) // step


def _slice_dims(op: OpView) -> str:
    is_whole = op.start in (None, 0) and op.end in (None, 2**63 - 1) and op.step == 1
    return ELEMENTWISE if is_whole else along(op)


def _cat_dims(op: OpView) -> str:
    term = letters(op.result.ndim, [op.dim])
    return f"{', '.join(term if x.ndim == len(term) else '*' for x in op.operands)} -> {term}"


def _select_scatter_dims(op: OpView) -> str:
    term = letters(op.self.ndim, [op.dim])
    return f"{term}, {term.replace('_', '') if op.src.ndim == len(term) - 1 else '*'} -> {term}"


@lowers(aten.slice.Tensor, padding="unread", dims=_slice_dims, work=0)
def slice_(
    call: Call,
    x: Padded,
    dim: int = 0,
    start: Extent | None = None,
    end: Extent | None = None,
    step: Extent = 1,
) -> jax.Array | Padded:
    first, length = _slice_range(x.sizes[dim], start, end, step)
    capacity = max(x.shape[dim] - first, 0) if is_static(first) else x.shape[dim]
    if is_static(end) and end >= 0:
        capacity = min(capacity, max(end - first, 0) if is_static(first) else end)
    if is_static(start) and start < 0:
        capacity = min(capacity, -start)
    capacity = (
        length if is_static(length) else -(-capacity // step) if is_static(step) else capacity
    )
    capacity = capacity if is_static(length) else call.capacity(length, capacity)
    if is_static(step) and step == 1:
        data = window(x.data, dim, first, capacity)
    elif is_static(step):
        span = window(x.data, dim, first, max((capacity - 1) * step + 1, 0))
        data = lax.slice_in_dim(span, 0, None, step, dim)
    else:
        data = taken(x.data, dim, first + step * jnp.arange(capacity))
    return Padded(data, replaced(x.sizes, dim, length))


def _wrapped(call: Call, index: Extent, size: Extent) -> Extent:
    inside = (-size <= index) & (index < size)
    call.check(inside, "index {0} is out of bounds for a dimension of size {1}", index, size)
    if is_static(index):
        return index + size if index < 0 else index
    return jnp.where(index < 0, index + size, index)


@lowers(aten.select.int, padding="unread", dims=along, work=0)
def select(call: Call, x: Padded, dim: int, index: Extent) -> jax.Array:
    index = _wrapped(call, index, x.sizes[dim])
    data = x.data if x.shape[dim] else resized(x.data, replaced(x.shape, dim, 1))
    if is_static(index) and 0 <= index < data.shape[dim]:
        return lax.index_in_dim(data, index, dim, keepdims=False)
    return lax.dynamic_index_in_dim(data, index, dim, keepdims=False)


@lowers(aten.split_with_sizes.default, padding="unread", dims=along, work=0)
def split_with_sizes(
    call: Call, x: Padded, lengths: Sequence[Extent], dim: int = 0
) -> list[jax.Array]:
    *starts, total = accumulate(lengths, initial=0)
    message = "the pieces add up to {0}, but the dimension has size {1}"
    call.check(total == x.sizes[dim], message, total, x.sizes[dim])
    capacities = [min(call.result(piece).shape[dim], x.shape[dim]) for piece in range(len(lengths))]
    return [
        window(x.data, dim, start, capacity)
        for start, capacity in zip(starts, capacities, strict=True)
    ]


@lowers(aten.cat.default, padding="unread", dims=_cat_dims)
def cat(call: Call, tensors: Sequence[Padded], dim: int = 0) -> jax.Array:
    # An empty vector may be joined to anything.
    tensors = [x for x in tensors if x.ndim == len(call.shape) and x.shape[dim]]
    if not tensors:
        return jnp.zeros(call.shape, call.dtype)
    pieces = [
        resized(cast(x.data, call.dtype), replaced(call.shape, dim, x.shape[dim])) for x in tensors
    ]
    joined = jnp.concatenate(pieces, dim)
    if all(is_static(x.sizes[dim]) for x in tensors[:-1]):
        return joined
    # Each piece overwrites the padding of the one before it.
    joined = jnp.zeros_like(joined)
    start: Extent = 0
    for x, piece in zip(tensors, pieces, strict=True):
        joined = lax.dynamic_update_slice_in_dim(joined, piece, start, dim)
        start = start + x.sizes[dim]
    return joined


@lowers(aten.slice_scatter.default, padding="unread", dims=_cat_dims)
def slice_scatter(
    call: Call,
    x: Padded,
    source: Padded,
    dim: int = 0,
    start: Extent | None = None,
    end: Extent | None = None,
    step: Extent = 1,
) -> jax.Array:
    first, length = _slice_range(x.sizes[dim], start, end, step)
    capacity = length if is_static(length) else source.shape[dim]
    source = broadcast(source, replaced(x.shape, dim, capacity), replaced(x.sizes, dim, length))
    update = cast(source.data, x.dtype)
    if all(map(is_static, (first, length, step))) and step == 1 and first + length <= x.shape[dim]:
        return lax.dynamic_update_slice_in_dim(x.data, update, first, dim)
    steps, between = jnp.divmod(positions(x.shape, dim) - first, step)
    written = (steps >= 0) & (steps < length) & (between == 0)
    return jnp.where(written, taken(update, dim, steps.reshape(-1)), x.data)


@lowers(aten.select_scatter.default, padding="unread", dims=_select_scatter_dims)
def select_scatter(call: Call, x: Padded, source: Padded, dim: int, index: Extent) -> jax.Array:
    index = _wrapped(call, index, x.sizes[dim])
    if x.shape[dim] == 0:
        return x.data
    shape, sizes = list(x.shape), list(x.sizes)
    del shape[dim], sizes[dim]
    update = cast(broadcast(source, shape, sizes).data, x.dtype)
    return lax.dynamic_update_index_in_dim(x.data, update, index, dim % x.ndim)


@lowers(
    aten.constant_pad_nd.default, padding="unread", dims=lambda op: mixing_last(len(op.pad) // 2)
)
def constant_pad(call: Call, x: Padded, amounts: Sequence[Extent], value: Scalar = 0) -> jax.Array:
    value = cast(value, x.dtype)
    dims = range(x.ndim - 1, x.ndim - 1 - len(amounts) // 2, -1)
    data = filled(x, value, dims).data
    for dim, before in zip(dims, amounts[::2], strict=True):
        capacity, wanted = data.shape[dim], call.shape[dim]
        if is_static(before):
            edges = replaced([(0, 0, 0)] * x.ndim, dim, (before, wanted - before - capacity, 0))
            data = lax.pad(data, value, edges)
        else:
            source = positions(replaced(data.shape, dim, wanted), dim) - before
            moved = taken(data, dim, source.reshape(-1))
            data = jnp.where((source >= 0) & (source < capacity), moved, value)
    return data
