"""Loops over blocks of the queries, and reads and adds to one block's part of an array."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._attention.blocks import Blocks
from refimpl.kernels._attention.masks import Mask, written_out
from refimpl.kernels._attention.reference import Positions, Sequences, Softmax
from refimpl.kernels._matmul.reference import accumulator

_State = TypeVar("_State")
Index = jax.Array | int


class Window(NamedTuple):
    """A block of the queries or of the keys: its place along the batch, heads and length."""

    starts: tuple[Index, ...]
    sizes: tuple[int, ...]
    positions: Positions

    def read(self, x: jax.Array) -> jax.Array:
        return self.positions.only(sliced(x, self.starts, self.sizes))

    def added(self, total: jax.Array, part: jax.Array) -> jax.Array:
        return added(total, self.positions.only(part), self.starts)


def window(
    starts: tuple[Index, ...], sizes: tuple[int, ...], capacity: int, lengths: jax.Array | None
) -> Window:
    """A block that would overhang is moved back, and what it then repeats counts as dead."""
    *outer, wanted = starts
    start = jnp.minimum(wanted, capacity - sizes[2])
    positions = start + lax.broadcasted_iota(np.int32, (1, 1, sizes[2], 1), 2)
    where = positions >= wanted if capacity % sizes[2] else None
    if lengths is not None:
        inside = positions < sliced(lengths, starts, sizes)
        where = inside if where is None else where & inside
    return Window((*outer, start), sizes, Positions(positions, where))


def over_queries(
    x: Sequences, block: Blocks, step: Callable[[Window, _State], _State], state: _State
) -> _State:
    """Runs `step` on each block that has a live query."""
    batch, heads, capacity, _ = x.q.shape
    sizes = block.batch, block.key_heads * heads // x.k.shape[1], block.queries
    across = heads // sizes[1]

    def of_heads(number: Index, state: _State) -> _State:
        starts = number // across * sizes[0], number % across * sizes[1]

        def of_queries(i: Index, state: _State) -> _State:
            return step(window((*starts, i * block.queries), sizes, capacity, x.queries), state)

        end = capacity if x.queries is None else sliced(x.queries, starts, sizes).max()
        return loop(0, blocks_in(end, block.queries), of_queries, state)

    return loop(0, batch // block.batch * across, of_heads, state)


def blocks_in(length: Index, size: int) -> Index:
    return (length + size - 1) // size


def loop(
    first: Index, end: Index, step: Callable[[Index, _State], _State], state: _State
) -> _State:
    if isinstance(first, int) and isinstance(end, int) and end == first + 1:
        return step(first, state)
    return lax.fori_loop(jnp.int32(first), jnp.int32(end), step, state)


def sliced(x: jax.Array, starts: tuple[Index, ...], sizes: tuple[int, ...]) -> jax.Array:
    """The other axes are whole. So is one of size 1, as XLA moves a window back inside."""
    corner = _corner(starts)
    shape = [*map(min, sizes[: len(starts)], x.shape), *x.shape[len(starts) :]]
    return lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)


def mask_block(mask: Mask, starts: tuple[Index, ...], sizes: tuple[int, ...]) -> jax.Array:
    return written_out(mask, partial(sliced, starts=starts, sizes=sizes))


def added(total: jax.Array, part: jax.Array, starts: tuple[Index, ...]) -> jax.Array:
    """XLA does this in place. `part` is summed along the axes on which `total` broadcasts."""
    part = part.sum([axis for axis in range(4) if total.shape[axis] == 1], keepdims=True)
    new = sliced(total, starts, part.shape) + part.astype(total.dtype)
    return lax.dynamic_update_slice(total, new, _corner(starts), allow_negative_indices=False)


def _corner(starts: tuple[Index, ...]) -> list[jax.Array | np.int32]:
    return [np.int32(x) if isinstance(x, int) else x for x in (*starts, 0, 0)[:4]]


def zeros_as(like: jax.Array, width: int, dtype: np.dtype | None = None) -> jax.Array:
    """Inside a `shard_map`, a loop's state must vary from the start as `like` does."""
    return lax.full_like(like, 0, dtype, (*like.shape[:3], width))


def zero_results(x: Sequences) -> tuple[jax.Array, Softmax]:
    zero = zeros_as(x.q, 1, accumulator(x.q.dtype))
    return zeros_as(x.q, x.v.shape[3]), Softmax(zero, zero)
