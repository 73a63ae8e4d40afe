"""Splash attention under a mask with an entry for each pair, a strip of the queries at a time.

Splash reads such a mask from a copy in 32-bit integers, which for a strip is linear in the length.
"""

from dataclasses import replace

import jax
import numpy as np
from jax import lax

from refimpl.kernels._attention import tpu
from refimpl.kernels._attention.blocks import Blocks, strip_for_splash
from refimpl.kernels._attention.reference import Sequences, Settings, Softmax, at_least_one
from refimpl.kernels._attention.windows import Window, mask_block, over_queries, zero_results


def forward(x: Sequences, settings: Settings, interpret: bool) -> tuple[jax.Array, Softmax]:
    def add(rows: Window, results: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        found = tpu.forward(_strip(x, rows, settings), replace(settings, causal=False), interpret)
        return jax.tree.map(rows.added, results, found)

    if (strip := _strip_sizes(x)) is None:
        return tpu.forward(x, settings, interpret)
    return over_queries(x, strip, add, zero_results(x))


def backward(
    x: Sequences,
    out: jax.Array,
    softmax: Softmax,
    d_out: jax.Array,
    settings: Settings,
    interpret: bool,
) -> dict[str, jax.Array]:
    def add(rows: Window, totals: dict[str, jax.Array]) -> dict[str, jax.Array]:
        found = tpu.backward(
            _strip(x, rows, settings),
            rows.read(out),
            Softmax(rows.read(softmax.peak), at_least_one(rows.read(softmax.total))),
            rows.read(d_out),
            replace(settings, causal=False),
            interpret,
        )
        of_keys = {name: totals[name] + found[name] for name in "kv"}
        return of_keys | {"q": rows.added(totals["q"], found["q"])}

    if (strip := _strip_sizes(x)) is None:
        return tpu.backward(x, out, softmax, d_out, settings, interpret)
    zeros = {name: lax.full_like(getattr(x, name), 0, np.float32) for name in "qkv"}
    totals = over_queries(x, strip, add, zeros)
    return {name: total.astype(x.q.dtype) for name, total in totals.items()}


def _strip_sizes(x: Sequences) -> Blocks | None:
    strip = strip_for_splash(x)
    return strip if x.mask is not None and x.mask.shape[2] > strip.queries else None


def _strip(x: Sequences, rows: Window, settings: Settings) -> Sequences:
    """Its mask also says which queries are live, and what a causal one sees from its place."""
    assert x.mask is not None
    mask, (number, is_live) = mask_block(x.mask, rows.starts, rows.sizes), rows.positions
    if is_live is not None:
        mask &= is_live
    if settings.causal:
        mask &= lax.iota(np.int32, x.k.shape[2]).reshape(1, 1, 1, -1) <= number
    return x._replace(q=rows.read(x.q), mask=mask, queries=None)
