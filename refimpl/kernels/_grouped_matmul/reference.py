"""What the grouped products compute, in plain JAX. This is also the XLA path.

`ends` holds the row at which each group ends. It never decreases, and stays inside the buffer.
Off a TPU `lax.ragged_dot` multiplies every row by every matrix, so these are loops over live tiles.
"""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._matmul import matmul
from refimpl.kernels._matmul.reference import accumulator
from refimpl.kernels._slices import entry, sliced, updated

# Tiles come in so many heights, evenly spaced up to twice a mean group. Each is compiled.
HEIGHTS = 4
SHORTEST_TILE, TALLEST_TILE = 8, 512


class Form(Enum):
    """As einsums, in which each row m meets only its own group g."""

    PLAIN = "mk,gkn->mn"
    TRANSPOSED = "mk,gnk->mn"
    OUTER = "mk,mn->gkn"

    def result_shape(self, a: tuple[int, ...], b: tuple[int, ...], groups: int) -> tuple[int, ...]:
        if self is Form.OUTER:
            return groups, a[1], b[1]
        return a[0], b[1 if self is Form.TRANSPOSED else 2]


class GroupTile(NamedTuple):
    group: jax.Array
    first_row: jax.Array
    is_own: jax.Array  # For each of its rows, whether that is the group's, and no other tile's.

    def of(self, x: jax.Array) -> jax.Array:
        return sliced(x, self.first_row, len(self.is_own))


def reference(a: jax.Array, b: jax.Array, ends: jax.Array, form: Form, precision: str) -> jax.Array:
    multiply = partial(matmul, precision=precision, kernels="xla")

    def write_rows(tile: GroupTile, result: jax.Array) -> jax.Array:
        rows = multiply(tile.of(a), entry(b, tile.group), transpose_b=form is Form.TRANSPOSED)
        return updated(result, jnp.where(tile.is_own, rows, tile.of(result)), tile.first_row)

    def add_to_matrix(tile: GroupTile, result: jax.Array) -> jax.Array:
        left, right = (jnp.where(tile.is_own, tile.of(x), 0) for x in (a, b))
        matrix = multiply(left, right, transpose_a=True, out_dtype=result.dtype)
        return updated(result, (entry(result, tile.group) + matrix)[None], tile.group)

    is_outer = form is Form.OUTER
    dtype = accumulator(a.dtype) if is_outer else a.dtype
    shape = form.result_shape(a.shape, b.shape, len(ends))
    # Like an element of `a`, so that it lies on the same mesh and varies in the same way.
    zeros = lax.broadcast(lax.full_like(a[0, 0], 0, dtype), shape)
    step = add_to_matrix if is_outer else write_rows
    return _each_live_tile(step, zeros, ends, len(a)).astype(a.dtype)


def _each_live_tile(
    step: Callable[[GroupTile, jax.Array], jax.Array], result: jax.Array, ends: jax.Array, rows: int
) -> jax.Array:
    """Gives each group tiles of its own, so that a tile needs just one matrix.

    A tile reads or writes all of that matrix, however few its rows. So a group takes the tallest
    tiles while they are full, and then the shortest that holds the rest.
    """
    half_a_group = rows // len(ends) // 2 // SHORTEST_TILE * SHORTEST_TILE
    unit = min(max(half_a_group, SHORTEST_TILE), TALLEST_TILE // HEIGHTS)
    heights = sorted({min(unit * (1 + i), rows) for i in range(HEIGHTS)})
    tallest, starts = heights[-1], jnp.pad(ends, (1, 0))[:-1]
    full, rest = jnp.divmod(ends - starts, tallest)
    # For each height and group: its tiles, and then those of all the groups so far.
    limits = np.array([0, *heights], np.int32)[:, None]
    holds_the_rest = (rest[None] > limits[:-1]) & (rest[None] <= limits[1:])
    counts = jnp.where(limits[1:] == tallest, full[None], 0) + holds_the_rest.astype(np.int32)
    counted = lax.cumsum(counts, 1)

    def visit(i: int, number: jax.Array, result: jax.Array) -> jax.Array:
        height, group = heights[i], (number >= counted[i, :-1]).sum(dtype=np.int32)
        before = number - (counted[i] - counts[i]) if height == tallest else full
        start = entry(starts + before * tallest, group)
        # A tile that would overhang the buffer starts earlier, among the rows of another.
        first_row = jnp.minimum(start, rows - height)
        row = first_row + lax.broadcasted_iota(np.int32, (height, 1), 0)
        return step(
            GroupTile(group, first_row, (start <= row) & (row < entry(ends, group))), result
        )

    for i in range(len(heights)):
        result = lax.fori_loop(counted[i, -1] * 0, counted[i, -1], partial(visit, i), result)
    return result
