"""Live extents: how much of a buffer's axis holds data. What lies beyond may be NaN."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

# None means that the whole axis is live, and costs nothing.
LiveExtent = jax.Array | None


def clamp_extent(name: str, extent: int | jax.Array | None, size: int) -> LiveExtent:
    """A caller's extent as an int32 in [0, size], so that no kernel can leave its buffer."""
    if extent is None:
        return None
    if isinstance(extent, np.ndarray | np.integer) and extent.ndim == 0:
        extent = extent.item()
    if isinstance(extent, int) and not isinstance(extent, bool):
        return None if extent >= size else jnp.int32(max(extent, 0))
    if not isinstance(extent, jax.Array) or extent.ndim or extent.dtype.kind not in "iu":
        raise TypeError(f"the live extent {name} must be an integer scalar, but is {extent!r}")
    # Clamped in its own type first: narrowing an int64 would wrap it.
    largest = min(size, jnp.iinfo(extent.dtype).max)
    low, high = (np.array(limit, extent.dtype) for limit in (0, largest))
    return lax.convert_element_type(lax.clamp(low, extent, high), np.int32)


def clamp_extents(name: str, extents: ArrayLike | Sequence[int], size: int) -> jax.Array:
    """`clamp_extent` of each, in an array of any shape."""
    library = jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(extents)) else np

    def clamped(x: ArrayLike) -> ArrayLike:
        if isinstance(x, int | np.integer) and not isinstance(x, bool):
            return min(max(int(x), 0), size)
        return x

    # A list's numbers go first: to share one dtype, they might overflow or become floats.
    found = library.asarray(jax.tree.map(clamped, extents))
    if not found.size:
        return jnp.zeros(found.shape, np.int32)
    if found.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, but their dtype is {found.dtype}")
    return jnp.asarray(found.clip(0, min(size, np.iinfo(found.dtype).max)).astype(np.int32))


def keep_live(x: jax.Array, extents: Mapping[int, jax.Array | int | None]) -> jax.Array:
    """Zeroes `x` beyond each axis's extent. It selects, because 0 * NaN is NaN."""
    live = None
    for axis, extent in extents.items():
        if extent is not None:
            inside = lax.broadcasted_iota(np.int32, x.shape, axis % x.ndim) < extent
            live = inside if live is None else live & inside
    return x if live is None else lax.select(live, x, lax.full_like(x, 0))
