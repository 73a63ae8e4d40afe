"""Selection by a mask: the source of most run-time sizes."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.kernels._deferred import deferred
from refimpl.kernels._dispatch import vary_together
from refimpl.lowerings.call import Call
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, broadcast, filled, live_count, reshaped, resized, taken

aten = torch.ops.aten


def live_true(mask: Padded) -> jax.Array:
    """The mask's buffer as bools, false in the padding."""
    return filled(Padded(mask.data != 0, mask.sizes), False).data


def ranks(mask: jax.Array) -> jax.Array:
    """For each element in row-major order, how many true ones come before it."""
    flat = mask.reshape(-1).astype(jnp.int32)
    return jnp.cumsum(flat, dtype=jnp.int32) - flat


def true_positions(mask: jax.Array, capacity: int) -> jax.Array:
    """The flat positions of the first `capacity` true elements, and then zeros."""
    if not (mask.size and capacity):
        return jnp.zeros(capacity, jnp.int32)
    on_cpu, elsewhere = (partial(way, capacity) for way in (_by_walking_bits, _by_ranks))
    return deferred(on_cpu, elsewhere, mask.reshape(-1), on="cpu")


def _by_ranks(capacity: int, mask: jax.Array) -> jax.Array:
    destination = jnp.where(mask, ranks(mask), capacity)
    every_position = jnp.arange(mask.size, dtype=jnp.int32)
    return jnp.zeros(capacity, jnp.int32).at[destination].set(every_position, mode="drop")


def _by_walking_bits(capacity: int, mask: jax.Array) -> jax.Array:
    """A step for each true element and each empty word. XLA makes so small a loop native code."""
    bits = resized(mask, [-(-mask.size // 32) * 32]).reshape(-1, 32).astype(jnp.uint32)
    words = (bits << jnp.arange(32, dtype=jnp.uint32)).sum(1, dtype=jnp.uint32)

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        place, word, count, found = state
        lowest_bit = lax.population_count(~word & (word - 1)).astype(jnp.int32)
        position = jnp.where(word != 0, 32 * place + lowest_bit, 0)
        found = lax.dynamic_update_index_in_dim(
            found, position, count, 0, allow_negative_indices=False
        )
        rest = word & (word - 1)
        place += rest == 0
        following = lax.dynamic_index_in_dim(words, place, 0, False, allow_negative_indices=False)
        return place, jnp.where(rest == 0, following, rest), count + (word != 0), found

    start = vary_together((jnp.int32(0), words[0], jnp.int32(0), jnp.zeros(capacity, jnp.int32)))
    return lax.while_loop(lambda at: (at[0] < len(words)) & (at[2] < capacity), step, start)[3]


def coordinates(mask: jax.Array, capacity: int, count: Extent) -> list[Padded]:
    """`nonzero(as_tuple=True)`, each index in a buffer of `capacity`."""
    rest, found = true_positions(mask, capacity), []
    for length in reversed(mask.shape[1:]):
        rest, position = jnp.divmod(rest, max(length, 1))
        found.append(position)
    return [Padded(position, (count,)) for position in reversed([*found, rest])][: mask.ndim]


@lowers(aten.nonzero.default, padding="unread")
def nonzero(call: Call, x: Padded) -> Padded:
    mask = live_true(x)
    count = mask.sum()
    capacity = call.capacity(count, mask.size)
    columns = [column.data[:, None] for column in coordinates(mask, capacity, count)]
    data = jnp.concatenate(columns, 1) if columns else jnp.zeros((capacity, 0))
    return Padded(data, (count, x.ndim))


@lowers(aten.masked_select.default, padding="unread")
def masked_select(call: Call, x: Padded, mask: Padded) -> Padded:
    x, mask = broadcast_together([x, mask])
    chosen = live_true(mask)
    count = chosen.sum()
    source = true_positions(chosen, call.capacity(count, chosen.size))
    return Padded(taken(x.data.reshape(-1), 0, source), (count,))


@lowers(aten.masked_scatter.default, padding="unread")
def masked_scatter(call: Call, x: Padded, mask: Padded, source: Padded) -> jax.Array:
    x, mask = (broadcast(operand, call.shape, call.sizes) for operand in (x, mask))
    chosen, available = live_true(mask), live_count(source)
    message = "the mask selects {0} elements, but the source has {1}"
    call.check(chosen.sum() <= available, message, chosen.sum(), available)
    values = reshaped(source, (source.data.size,), (available,))
    return jnp.where(chosen, taken(values, 0, ranks(chosen)).reshape(chosen.shape), x.data)


def broadcast_together(operands: list[Padded]) -> list[Padded]:
    """For ops whose result lacks the operands' common shape, so that tracing can't tell it."""
    shape: list[int] = []
    sizes: list[Extent] = []
    for dim in range(-max(x.ndim for x in operands), 0):
        present = [(x.shape[dim], x.sizes[dim]) for x in operands if x.ndim >= -dim]
        capacities = [each for each in present if not (isinstance(each[1], int) and each[1] == 1)]
        static = [each for each in capacities if isinstance(each[1], int)]
        capacity, size = (static or capacities or present)[0]
        for other_capacity, other in () if static else capacities[1:]:
            if other is not size:
                capacity, size = max(capacity, other_capacity), jnp.where(size == 1, other, size)
        shape.append(capacity)
        sizes.append(size)
    return [broadcast(x, shape, sizes) for x in operands]
