"""Attention on this machine's CPU: its time beside eager's, its memory, and what live lengths save.

`python -m bench.attention` prints the tables.
"""

from functools import partial

import jax
import numpy as np
import torch
import torch.nn.functional as F

import refimpl
from bench.live_size import DIRECTIONS, SHARES, assert_agrees, race_seconds, waiting
from bench.live_workloads import Attention
from bench.timing import QUICK, median_seconds
from refimpl.kernels import attention

LENGTHS = (512,) if QUICK else (512, 1024, 2048, 4096, 8192)
MASKS = ("none",) if QUICK else ("none", "causal", "padding")
HEADS, WIDTH = 8, 64
# The batch shrinks as the length grows, down to one row.
TOKENS = 512 if QUICK else 4096


def over_eager(length, mask, direction):
    """A compiled `scaled_dot_product_attention` over eager's, which is its fused CPU kernel."""
    torch.manual_seed(0)
    trains, shape = direction != "forward", (max(TOKENS // length, 1), HEADS, length, WIDTH)
    operands = [torch.randn(shape, requires_grad=trains) for _ in range(3)]
    cotangent = torch.randn(shape)
    # Scattered, so that no block is dead, and both sides do all the work.
    keep = torch.rand(shape[0], 1, 1, length) < 0.75 if mask == "padding" else None

    def function(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep, is_causal=mask == "causal")

    def run(function):
        out = function(*operands, keep)
        return torch.autograd.grad(out, operands, cotangent) if trains else out

    ours, eager = partial(run, refimpl.compile(function)), partial(run, function)
    assert_agrees(ours(), eager())
    times = median_seconds(ours, eager, rounds=7 if length < 4096 else 3)
    return times[0] / times[1]


def temporary_bytes(length, direction):
    """What XLA reserves beside the operands and the results, at 4 x 16 heads."""

    def both(q, k, v, cotangent):
        out, pull_back = jax.vjp(attention, q, k, v)
        return out if direction == "forward" else (out, pull_back(cotangent))

    shapes = [jax.ShapeDtypeStruct((4, 16, length, WIDTH), np.float32)] * 4
    return jax.jit(both).lower(*shapes).compile().memory_analysis().temp_size_in_bytes


def over_full(share):
    """The kernel alone with that share of its buffers live, over its time when they are full."""
    length = LENGTHS[-1]
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, HEADS, length, WIDTH))
    run = jax.jit(lambda q, k, v, live: attention(q, k, v, queries=live, keys=live))
    calls = [waiting(run, q, k, v, live) for live in (round(share * length), length)]
    part, full = median_seconds(*calls, rounds=3)
    return part / full


class OverEager:
    params = (LENGTHS, MASKS, DIRECTIONS)
    param_names = ("length", "mask", "direction")
    unit = "times eager"
    timeout = 600

    def track_ratio(self, length, mask, direction):
        return over_eager(length, mask, direction)


class TemporaryMemory:
    params = (LENGTHS[::2], DIRECTIONS)
    param_names = ("length", "direction")
    unit = "bytes"

    def track_bytes(self, length, direction):
        return temporary_bytes(length, direction)


class LiveLengths:
    params, param_names, unit = [0.25], ["live share"], "times the full length"

    def track_ratio(self, share):
        return over_full(share)


def _print_table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, figures in rows:
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


def main():
    lengths, shares = [f"{x:,}" for x in LENGTHS], [f"{x:.0%}" for x in SHARES]
    times = (
        (f"{direction}, mask: {mask}", [over_eager(x, mask, direction) for x in LENGTHS])
        for direction in DIRECTIONS
        for mask in MASKS
    )
    _print_table("Time over eager's", lengths, times)
    memory = ((way, [temporary_bytes(x, way) / 2**20 for x in LENGTHS]) for way in DIRECTIONS)
    _print_table("Temporaries, MiB", lengths, memory)
    races = ((way, race_seconds(Attention, way).values()) for way in DIRECTIONS)
    kept = ((way, [x["refimpl"] / x["exact"] for x in race]) for way, race in races)
    _print_table("Kept tokens, over the exact-size program", shares, kept)
    _print_table("Live, over full", shares[:-1], [("forward", map(over_full, SHARES[:-1]))])


if __name__ == "__main__":
    main()
