"""Grouped matrix products. `ends` cuts one dimension into runs, and each run has its own matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.contractions import product
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, live_mask, resized

aten = torch.ops.aten

_SHORTEST_TILE, _LONGEST_TILE = 8, 512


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
        return _by_rows(call, b.data.T, a.data.mT, starts, ends).T
    if b.ndim == 3:
        return _by_rows(call, a.data, b.data, starts, ends)
    right = resized(b.data, (a.shape[1], b.shape[1]))
    inner = jnp.arange(a.shape[1])[:, None]
    member = (starts[:, None, None] <= inner) & (inner < ends[:, None, None])
    return _times(call, jnp.where(member.mT, a.data, 0), jnp.where(member, right, 0))


def _by_rows(
    call: Call, rows: jax.Array, matrices: jax.Array, starts: jax.Array, ends: jax.Array
) -> jax.Array:
    """Starts each group on a tile of its own, so that a tile needs just one matrix.

    A tile is about half a group, so the work is at most about 1.5 times eager's, where a masked
    product would multiply it by the number of groups.
    """
    count, groups = len(rows), len(ends)
    tile = min(max(1 << (count // groups // 2).bit_length() >> 1, _SHORTEST_TILE), _LONGEST_TILE)
    tiles_of = -((starts - ends) // tile)
    last_tile = jnp.cumsum(tiles_of)
    # How far each group's rows move to reach its first tile.
    shift = (last_tile - tiles_of) * tile - starts

    tiles = jnp.arange(min(count, count // tile + groups))
    owner = _run_of(tiles, last_tile)
    source = tiles[:, None] * tile + jnp.arange(tile) - shift[owner, None]
    used = (source < ends[owner, None])[..., None]
    packed = jnp.where(used, jnp.take(rows, source, axis=0, mode="clip"), 0)

    def multiply(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        tile_rows, group = operands
        return _times(call, tile_rows, lax.dynamic_index_in_dim(matrices, group, keepdims=False))

    results = lax.map(multiply, (packed, owner)).reshape(-1, matrices.shape[-1])
    row = jnp.arange(count)
    unpacked = jnp.take(results, row + shift[_run_of(row, ends)], axis=0, mode="clip")
    return jnp.where((row < ends[-1])[:, None], unpacked, 0)


def _run_of(positions: jax.Array, ends: jax.Array) -> jax.Array:
    return (positions[:, None] >= ends[:-1]).sum(1)


def _times(call: Call, a: jax.Array, b: jax.Array) -> jax.Array:
    return product(call, Padded(a), Padded(b)).data
