"""Attention in XLA, a block of the scores at a time: FlashAttention's algorithm, as plain loops.

For each block of queries, a loop runs over the blocks of keys that some of them see. Both loops
have run-time bounds, so dead blocks cost nothing. The backward pass finds the scores again.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._attention.blocks import Blocks
from refimpl.kernels._attention.reference import (
    Positions,
    Sequences,
    Settings,
    Softmax,
    at_least_one,
    by_key,
    pairwise,
    scores,
    weighted,
)
from refimpl.kernels._matmul.reference import accumulator

_State = TypeVar("_State")
_Index = jax.Array | int


def forward(x: Sequences, settings: Settings, block: Blocks) -> tuple[jax.Array, Softmax]:
    wide = accumulator(x.q.dtype)

    def attend(rows: _Window, results: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        q = rows.read(x.q)

        def add(columns: _Window, state: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
            """The sums so far are relative to the old peak, so they shrink when it rises."""
            out, old = state
            found = _scores(x, q, columns.read(x.k), rows, columns, settings)
            peak = jnp.maximum(old.peak, lax.stop_gradient(found).max(-1, keepdims=True))
            weights, decay = jnp.exp(found - peak), jnp.exp(old.peak - peak)
            total = old.total * decay + weights.sum(-1, keepdims=True)
            out = out * decay + weighted(weights, columns.read(x.v), settings)
            return out, Softmax(peak, total)

        zero = _zeros(q, 1, wide)
        nothing = _zeros(q, x.v.shape[3], wide), Softmax(zero + jnp.finfo(wide).min, zero)
        out, (peak, total) = _over_keys(x, settings, block, rows, add, nothing)
        total = at_least_one(total)
        return jax.tree.map(rows.added, results, (out / total, Softmax(peak, total)))

    zero = _zeros(x.q, 1, wide)
    return _over_queries(x, block, attend, (_zeros(x.q, x.v.shape[3]), Softmax(zero, zero)))


def backward(
    x: Sequences,
    out: jax.Array,
    softmax: Softmax,
    d_out: jax.Array,
    settings: Settings,
    block: Blocks,
    of_mask: bool,
) -> dict[str, jax.Array]:
    """The gradients of q, k and v by name, and with `of_mask` the mask's."""
    wide = accumulator(x.q.dtype)

    def attend(rows: _Window, totals: dict[str, jax.Array]) -> dict[str, jax.Array]:
        q, d_rows, peak = rows.read(x.q), rows.read(d_out), rows.read(softmax.peak)
        share = 1 / at_least_one(rows.read(softmax.total))
        # The softmax's gradient needs each row's sum of weight * d_weight, which is this.
        mean = (rows.read(out).astype(wide) * d_rows.astype(wide)).sum(-1, keepdims=True)

        def add(columns: _Window, old: dict[str, jax.Array]) -> dict[str, jax.Array]:
            k, v = columns.read(x.k), columns.read(x.v)
            weights = jnp.exp(_scores(x, q, k, rows, columns, settings) - peak) * share
            d_scores = weights * (pairwise(d_rows, v, settings) - mean)
            d_k = by_key(d_scores, q, block.key_heads, settings) * settings.scale
            new = {
                "q": old["q"] + weighted(d_scores, k, settings),
                "k": columns.added(old["k"], d_k),
                "v": columns.added(old["v"], by_key(weights, d_rows, block.key_heads, settings)),
            }
            if of_mask:
                new["mask"] = _added(old["mask"], d_scores, rows.starts + columns.starts[2:])
            return new

        start = totals | {"q": _zeros(q, q.shape[3], wide)}
        found = _over_keys(x, settings, block, rows, add, start)
        return found | {"q": rows.added(totals["q"], found["q"] * settings.scale)}

    sources = {name: getattr(x, name) for name in ("q", "k", "v", *["mask"] * of_mask)}
    zeros = {name: lax.full_like(source, 0, wide) for name, source in sources.items()}
    totals = _over_queries(x, block, attend, zeros)
    return {name: totals[name].astype(source.dtype) for name, source in sources.items()}


class _Window(NamedTuple):
    """A block of the queries or of the keys: its place along the batch, heads and length."""

    starts: tuple[_Index, ...]
    sizes: tuple[int, ...]
    positions: Positions

    def read(self, x: jax.Array) -> jax.Array:
        return self.positions.only(_sliced(x, self.starts, self.sizes))

    def added(self, total: jax.Array, part: jax.Array) -> jax.Array:
        return _added(total, self.positions.only(part), self.starts)


def _window(
    starts: tuple[_Index, ...], sizes: tuple[int, ...], capacity: int, lengths: jax.Array | None
) -> _Window:
    """A block that would overhang is moved back, and what it then repeats counts as dead."""
    *outer, wanted = starts
    start = jnp.minimum(wanted, capacity - sizes[2])
    positions = start + lax.broadcasted_iota(np.int32, (1, 1, sizes[2], 1), 2)
    where = positions >= wanted if capacity % sizes[2] else None
    if lengths is not None:
        inside = positions < _sliced(lengths, starts, sizes)
        where = inside if where is None else where & inside
    return _Window((*outer, start), sizes, Positions(positions, where))


def _over_queries(
    x: Sequences, block: Blocks, step: Callable[[_Window, _State], _State], state: _State
) -> _State:
    """Runs `step` on each block that has a live query."""
    batch, heads, capacity, _ = x.q.shape
    sizes = block.batch, block.key_heads * heads // x.k.shape[1], block.queries
    across = heads // sizes[1]

    def of_heads(number: _Index, state: _State) -> _State:
        starts = number // across * sizes[0], number % across * sizes[1]

        def of_queries(i: _Index, state: _State) -> _State:
            return step(_window((*starts, i * block.queries), sizes, capacity, x.queries), state)

        end = capacity if x.queries is None else _sliced(x.queries, starts, sizes).max()
        return _loop(0, _blocks(end, block.queries), of_queries, state)

    return _loop(0, batch // block.batch * across, of_heads, state)


def _over_keys(
    x: Sequences,
    settings: Settings,
    block: Blocks,
    rows: _Window,
    step: Callable[[_Window, _State], _State],
    state: _State,
) -> _State:
    """Runs `step` on each block from the first key that one of `rows` sees to the last."""
    capacity = x.k.shape[2]
    first: _Index = 0
    end = capacity if x.keys is None else _sliced(x.keys, rows.starts, rows.sizes).max()
    if settings.causal:
        end = jnp.minimum(end, rows.starts[2] + block.queries)
    if x.mask is not None and x.mask.shape[3] > block.keys:
        mask = _sliced(x.mask, rows.starts, rows.sizes)
        seen = (mask if mask.dtype == np.bool_ else mask != -np.inf).any((0, 1, 2))
        positions = lax.iota(np.int32, capacity)
        first = jnp.where(seen, positions, capacity).min() // block.keys
        end = jnp.minimum(end, jnp.where(seen, positions + 1, 0).max())
    starts = rows.starts[0], rows.starts[1] // (x.q.shape[1] // x.k.shape[1])
    sizes = block.batch, block.key_heads, block.keys

    def of_keys(j: _Index, state: _State) -> _State:
        return step(_window((*starts, j * block.keys), sizes, capacity, x.keys), state)

    return _loop(first, _blocks(end, block.keys), of_keys, state)


def _scores(
    x: Sequences, q: jax.Array, k: jax.Array, rows: _Window, columns: _Window, settings: Settings
) -> jax.Array:
    starts, sizes = rows.starts + columns.starts[2:], rows.sizes + columns.sizes[2:]
    mask = None if x.mask is None else _sliced(x.mask, starts, sizes)
    return scores(q, k, mask, rows.positions, columns.positions, settings)


def _blocks(length: _Index, size: int) -> _Index:
    return (length + size - 1) // size


def _loop(
    first: _Index, end: _Index, step: Callable[[_Index, _State], _State], state: _State
) -> _State:
    if isinstance(first, int) and isinstance(end, int) and end == first + 1:
        return step(first, state)
    return lax.fori_loop(jnp.int32(first), jnp.int32(end), step, state)


def _sliced(x: jax.Array, starts: tuple[_Index, ...], sizes: tuple[int, ...]) -> jax.Array:
    """The other axes are whole. So is one of size 1, as XLA moves a window back inside."""
    corner = _corner(starts)
    shape = [*map(min, sizes[: len(starts)], x.shape), *x.shape[len(starts) :]]
    return lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)


def _added(total: jax.Array, part: jax.Array, starts: tuple[_Index, ...]) -> jax.Array:
    """XLA does this in place. `part` is summed along the axes on which `total` broadcasts."""
    part = part.sum([axis for axis in range(4) if total.shape[axis] == 1], keepdims=True)
    new = _sliced(total, starts, part.shape) + part.astype(total.dtype)
    return lax.dynamic_update_slice(total, new, _corner(starts), allow_negative_indices=False)


def _corner(starts: tuple[_Index, ...]) -> list[jax.Array | np.int32]:
    return [np.int32(x) if isinstance(x, int) else x for x in (*starts, 0, 0)[:4]]


def _zeros(like: jax.Array, width: int, dtype: np.dtype | None = None) -> jax.Array:
    """Inside a `shard_map`, a loop's state must vary from the start as `like` does."""
    return lax.full_like(like, 0, dtype, (*like.shape[:3], width))
