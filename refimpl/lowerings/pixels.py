"""What the ops that read pixels at computed places share: a table of them, and a loop of tiles."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from refimpl.lowerings.call import Call, Layout
from refimpl.padded import positions

# Cuts the present tile's rows from an array.
OfTile = Callable[[jax.Array], jax.Array]


def pixels(table: jax.Array, row: jax.Array, counts: jax.Array) -> jax.Array:
    """Rows of `table`. One that doesn't count is zero, and no NaN passes it in either direction."""
    at = table.at[jnp.where(counts, row, -1)]
    return at.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def by_tiles(
    call: Call, result: Layout, tile: int, rows: Callable[[OfTile], jax.Array]
) -> jax.Array:
    """Fills the live rows of `result`, `tile` at a time. The backward pass computes each again."""
    dtype, shape, (live, *_) = result
    tile = min(tile, shape[0])

    def step(number: jax.Array) -> jax.Array:
        # A tile that would overhang the buffer starts earlier, and leaves those rows alone.
        first = jnp.minimum(number * tile, shape[0] - tile)
        found = rows(
            lambda x: lax.dynamic_slice_in_dim(x, first, tile, allow_negative_indices=False)
        )
        row = first + positions(found.shape, 0)
        found = jnp.where((number * tile <= row) & (row < live), found, 0).astype(dtype)
        return lax.dynamic_update_slice_in_dim(
            jnp.zeros(shape, dtype), found, first, 0, allow_negative_indices=False
        )

    counts = -(-jnp.asarray(live, jnp.int32)[None] // tile)
    return call.summed([step], counts, jnp.zeros(shape, dtype))
