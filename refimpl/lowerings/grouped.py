"""Grouped matrix products. `ends` cuts one dimension into runs, and each run has its own matrix."""

from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.kernels._dispatch import vary_together
from refimpl.lowerings.call import Call
from refimpl.lowerings.contractions import product
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, live_mask, positions, resized

aten = torch.ops.aten

# Tiles come in so many sizes, evenly spaced up to twice a mean group. Each is compiled.
_SIZES = 4
_UNIT, _LONGEST_TILE = 8, 512


@lowers(aten._grouped_mm.default, padding="zero")
def grouped_mm(
    call: Call,
    a: Padded,
    b: Padded,
    offs: Padded | None = None,
    bias: None = None,
    out_dtype: Any = None,
) -> jax.Array:
    if 0 in a.shape or 0 in b.shape or (offs and 0 in offs.shape):
        return jnp.zeros(call.shape, call.dtype)
    if offs is None:
        return product(call, a, b).data
    cut = a.sizes[1] if a.ndim == b.ndim else a.sizes[0] if a.ndim == 2 else b.sizes[1]
    ends = lax.cummax(jnp.clip(offs.data, 0, cut).astype(jnp.int32))
    starts = jnp.pad(ends, (1, 0))[:-1]
    in_order = jnp.all((offs.data >= starts) | ~live_mask(offs))
    call.check(in_order, "grouped_mm: offs must not decrease")
    if a.ndim == 3:
        return _by_rows(call, b.data.T, a.data.mT, starts, ends, not call.is_transposed("self")).T
    if b.ndim == 3:
        return _by_rows(call, a.data, b.data, starts, ends, call.is_transposed("mat2"))
    right = resized(b.data, (a.shape[1], b.shape[1]))
    inner = jnp.arange(a.shape[1])[:, None]
    member = (starts[:, None, None] <= inner) & (inner < ends[:, None, None])
    left, right = jnp.where(member.mT, a.data, 0), jnp.where(member, right, 0)
    return product(call, Padded(left), Padded(right)).data


def _by_rows(
    call: Call,
    rows: jax.Array,
    matrices: jax.Array,
    starts: jax.Array,
    ends: jax.Array,
    is_transposed: bool,
) -> jax.Array:
    """Gives each group tiles of its own, so that a tile needs just one matrix.

    A tile reads its matrix, and in the backward pass adds to its gradient, however few its rows.
    So a group takes the largest tiles while they are full, and then one that holds the rest.
    """
    # XLA cancels this against the model's own transpose, and reads the weights where they lie.
    stored = matrices.mT if is_transposed else matrices
    rows, stored, starts, ends = vary_together((rows, stored, starts, ends))
    count = len(rows)
    unit = min(max(count // len(ends) // 2 // _UNIT, 1) * _UNIT, _LONGEST_TILE // _SIZES)
    rooms = sorted({min(unit * (1 + size), count) for size in range(_SIZES)})
    whole, rest = jnp.divmod(ends - starts, rooms[-1])
    tiles = [(rest > below) & (rest <= room) for below, room in pairwise([0, *rooms])]
    tiles = [each.astype(jnp.int32) for each in tiles]
    tiles[-1] += whole
    last_tiles = jnp.cumsum(jnp.stack(tiles), 1, jnp.int32)
    shape = count, matrices.shape[-1]

    def step(size: int, number: jax.Array) -> jax.Array:
        room, group = rooms[size], (number >= last_tiles[size, :-1]).sum(dtype=jnp.int32)
        before = number - (last_tiles[size] - tiles[size]) if room == rooms[-1] else whole
        start = _entry(starts + before * rooms[-1], group)
        # A tile that would overhang the buffer starts earlier, among the rows of another.
        first = jnp.minimum(start, count - room)
        row = first + positions((room, 1), 0)
        is_own = (start <= row) & (row < _entry(ends, group))
        tile = lax.dynamic_slice_in_dim(rows, first, room, allow_negative_indices=False)
        operands = Padded(jnp.where(is_own, tile, 0)), Padded(_entry(stored, group))
        result = jnp.where(is_own, product(call, *operands, transpose_b=is_transposed).data, 0)
        return lax.dynamic_update_slice_in_dim(
            jnp.zeros(shape, rows.dtype), result, first, 0, allow_negative_indices=False
        )

    steps = [partial(step, size) for size in range(len(rooms))]
    return call.summed(steps, last_tiles[:, -1], jnp.zeros(shape, rows.dtype))


def _entry(x: jax.Array, place: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, place, keepdims=False, allow_negative_indices=False)
