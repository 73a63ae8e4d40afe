"""Ops whose result is as long as the values say: distinct elements, repeats and histograms."""

import math

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast
from refimpl.lowerings.registry import lowers
from refimpl.lowerings.selection import true_positions
from refimpl.lowerings.sorting import sort_keys, stable_order
from refimpl.padded import (
    Extent,
    Padded,
    filled,
    live_count,
    live_mask,
    replaced,
    reshaped,
    resized,
    same_size,
    taken,
)

aten = torch.ops.aten
Distinct = tuple[Padded, jax.Array, jax.Array]


def _columns(data: jax.Array, dim: int) -> jax.Array:
    """A matrix with a column for each slice along `dim`."""
    moved = jnp.moveaxis(data, dim, -1)
    return moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])


def _lexicographic_order(keys: jax.Array) -> jax.Array:
    """Orders columns by a stable sort of each row, from the least significant to the most."""
    if len(keys) == 1:
        return stable_order(keys[0])

    def refine(order: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        return taken(order, 0, stable_order(taken(row, 0, order))), None

    return lax.scan(refine, jnp.arange(keys.shape[1], dtype=jnp.int32), keys, reverse=True)[0]


def _distinct_slices(call: Call, x: Padded, dim: int, consecutive: bool) -> Distinct:
    """The first slice of each run of equal ones, each slice's run, and each run's length."""
    length, size = x.shape[dim], x.sizes[dim]
    place = jnp.arange(length, dtype=jnp.int32)
    order = place if consecutive else _lexicographic_order(_columns(sort_keys(x), dim))
    ordered = taken(_columns(filled(x, 0).data, dim), 1, order)
    differs = (ordered != jnp.roll(ordered, 1, 1)).any(0)
    starts_run = (differs | (place == 0)) & (place < size)
    count = starts_run.sum()
    capacity = call.capacity(count, length)

    starts = true_positions(starts_run, capacity)
    values = Padded(taken(x.data, dim, taken(order, 0, starts)), replaced(x.sizes, dim, count))
    runs = jnp.cumsum(starts_run, dtype=jnp.int32) - 1
    inverse = runs if consecutive else jnp.zeros_like(runs).at[order].set(runs, unique_indices=True)
    ends = jnp.where(jnp.arange(capacity) + 1 < count, jnp.roll(starts, -1), size)
    return values, inverse, ends - starts


def _distinct(call: Call, x: Padded, dim: int | None, inverse: bool, consecutive: bool) -> Distinct:
    if dim is not None and x.ndim:
        width = live_count(x, [each for each in range(x.ndim) if each != dim % x.ndim])
        call.check(width > 0, "it can't compare slices that have no elements")
        return _distinct_slices(call, x, dim, consecutive)
    count = live_count(x)
    flat = Padded(reshaped(x, (x.data.size,), (count,)), (count,))
    values, runs, lengths = _distinct_slices(call, flat, 0, consecutive)
    if len(call.result(1).shape) != x.ndim or not inverse:
        return values, jnp.zeros(call.result(1).shape, int), lengths
    return values, reshaped(Padded(runs, flat.sizes), x.shape, x.sizes), lengths


@lowers(aten._unique2.default, padding="unread")
def unique(
    call: Call,
    x: Padded,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Distinct:
    return _distinct(call, x, None, return_inverse, consecutive=False)


@lowers(aten._unique.default, padding="unread")
def unique_without_counts(
    call: Call, x: Padded, *flags: bool, **named: bool
) -> tuple[Padded | jax.Array, ...]:
    return unique(call, x, *flags, **named)[:2]


@lowers(aten.unique_dim.default, padding="unread")
def unique_dim(call: Call, x: Padded, dim: int, *flags: bool, **named: bool) -> Distinct:
    return _distinct(call, x, dim, True, consecutive=False)


@lowers(aten.unique_consecutive.default, padding="unread")
def unique_consecutive(
    call: Call,
    x: Padded,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Distinct:
    return _distinct(call, x, dim, return_inverse, consecutive=True)


@lowers(aten.repeat_interleave.Tensor, padding="zero")
def repeat_interleave(
    call: Call, repeats: Padded, output_size: Extent | None = None
) -> Padded | jax.Array:
    """Each index, as many times as `repeats` says: a running count of the runs that have ended."""
    call.check((repeats.data >= 0).all(), "repeats can't be negative")
    ends = jnp.cumsum(repeats.data.astype(int))
    # A total that has wrapped around must not pass for a small one.
    total = jnp.where((ends < 0).any(), jnp.iinfo(ends.dtype).max, repeats.data.sum(dtype=int))
    if output_size is None:
        capacity = call.capacity(total, None)
    else:
        message = "output_size is {0}, but the repeats add up to {1}"
        call.check(total == output_size, message, output_size, total)
        capacity = call.shape[0]
    ended = jnp.zeros(capacity, jnp.int32).at[jnp.minimum(ends, capacity)].add(1, mode="drop")
    source = jnp.cumsum(ended, dtype=jnp.int32)
    return Padded(source, (total,)) if output_size is None else source


@lowers(aten.bincount.default, padding="zero")
def bincount(call: Call, x: Padded, weights: Padded | None = None, minlength: Extent = 0) -> Padded:
    bins = x.data.astype(int)
    call.check((bins >= 0).all(), "it counts non-negative integers, not {0}", bins.min(initial=0))
    length = jnp.maximum(jnp.where(x.sizes[0] > 0, bins.max(initial=0) + 1, 0), minlength)
    at_most = None
    if x.dtype.itemsize == 1 and isinstance(minlength, int):
        at_most = max(jnp.iinfo(x.dtype).max + 1, minlength)
    capacity = call.capacity(length, at_most)
    if weights is not None and not same_size(weights.sizes[0], x.sizes[0]):
        sizes = weights.sizes[0], x.sizes[0]
        call.check(sizes[0] == sizes[1], "there are {0} weights for {1} elements", *sizes)
    amounts = cast(live_mask(x) if weights is None else resized(weights.data, x.shape), call.dtype)
    totals = jnp.zeros(capacity, call.dtype).at[jnp.minimum(bins, capacity)]
    return Padded(totals.add(amounts, mode="drop"), (length,))
