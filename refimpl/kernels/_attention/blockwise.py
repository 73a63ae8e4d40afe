"""Attention in XLA, a block of the scores at a time: FlashAttention's algorithm, as plain loops.

For each block of queries, a loop runs over the blocks of keys that some of them see. Both loops
have run-time bounds, so dead blocks cost nothing. The backward pass finds the scores again.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._attention.blocks import Blocks
from refimpl.kernels._attention.reference import (
    Sequences,
    Settings,
    Softmax,
    at_least_one,
    by_key,
    pairwise,
    scores,
    weighted,
)
from refimpl.kernels._attention.windows import (
    Index,
    Window,
    added,
    blocks_in,
    loop,
    mask_block,
    over_queries,
    sliced,
    window,
    zero_results,
    zeros_as,
)
from refimpl.kernels._matmul.reference import accumulator

_State = TypeVar("_State")


def forward(x: Sequences, settings: Settings, block: Blocks) -> tuple[jax.Array, Softmax]:
    wide = accumulator(x.q.dtype)

    def attend(rows: Window, results: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        q = rows.read(x.q)

        def add(columns: Window, state: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
            """The sums so far are relative to the old peak, so they shrink when it rises."""
            out, old = state
            found = _scores(x, q, columns.read(x.k), rows, columns, settings)
            peak = jnp.maximum(old.peak, lax.stop_gradient(found).max(-1, keepdims=True))
            weights, decay = jnp.exp(found - peak), jnp.exp(old.peak - peak)
            total = old.total * decay + weights.sum(-1, keepdims=True)
            out = out * decay + weighted(weights, columns.read(x.v), settings)
            return out, Softmax(peak, total)

        zero = zeros_as(q, 1, wide)
        nothing = zeros_as(q, x.v.shape[3], wide), Softmax(zero + jnp.finfo(wide).min, zero)
        out, (peak, total) = _over_keys(x, settings, block, rows, add, nothing)
        total = at_least_one(total)
        return jax.tree.map(rows.added, results, (out / total, Softmax(peak, total)))

    return over_queries(x, block, attend, zero_results(x))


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

    def attend(rows: Window, totals: dict[str, jax.Array]) -> dict[str, jax.Array]:
        q, d_rows, peak = rows.read(x.q), rows.read(d_out), rows.read(softmax.peak)
        share = 1 / at_least_one(rows.read(softmax.total))
        # The softmax's gradient needs each row's sum of weight * d_weight, which is this.
        mean = (rows.read(out).astype(wide) * d_rows.astype(wide)).sum(-1, keepdims=True)

        def add(columns: Window, old: dict[str, jax.Array]) -> dict[str, jax.Array]:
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
                new["mask"] = added(old["mask"], d_scores, rows.starts + columns.starts[2:])
            return new

        start = totals | {"q": zeros_as(q, q.shape[3], wide)}
        found = _over_keys(x, settings, block, rows, add, start)
        return found | {"q": rows.added(totals["q"], found["q"] * settings.scale)}

    sources = {name: getattr(x, name) for name in ("q", "k", "v", *["mask"] * of_mask)}
    zeros = {name: lax.full_like(source, 0, wide) for name, source in sources.items()}
    totals = over_queries(x, block, attend, zeros)
    return {name: totals[name].astype(source.dtype) for name, source in sources.items()}


def _over_keys(
    x: Sequences,
    settings: Settings,
    block: Blocks,
    rows: Window,
    step: Callable[[Window, _State], _State],
    state: _State,
) -> _State:
    """Runs `step` on each block from the first key that one of `rows` sees to the last."""
    capacity = x.k.shape[2]
    first: Index = 0
    end = capacity if x.keys is None else sliced(x.keys, rows.starts, rows.sizes).max()
    if settings.causal:
        end = jnp.minimum(end, rows.starts[2] + block.queries)
    if x.mask is not None and x.mask.shape[3] > block.keys:
        mask = mask_block(x.mask, rows.starts, rows.sizes)
        seen = (mask if mask.dtype == np.bool_ else mask != -np.inf).any((0, 1, 2))
        positions = lax.iota(np.int32, capacity)
        first = jnp.where(seen, positions, capacity).min() // block.keys
        end = jnp.minimum(end, jnp.where(seen, positions + 1, 0).max())
    starts = rows.starts[0], rows.starts[1] // (x.q.shape[1] // x.k.shape[1])
    sizes = block.batch, block.key_heads, block.keys

    def of_keys(j: Index, state: _State) -> _State:
        return step(window((*starts, j * block.keys), sizes, capacity, x.keys), state)

    return loop(first, blocks_in(end, block.keys), of_keys, state)


def _scores(
    x: Sequences, q: jax.Array, k: jax.Array, rows: Window, columns: Window, settings: Settings
) -> jax.Array:
    starts, sizes = rows.starts + columns.starts[2:], rows.sizes + columns.sizes[2:]
    mask = None if x.mask is None else mask_block(x.mask, starts, sizes)
    return scores(q, k, mask, rows.positions, columns.positions, settings)
