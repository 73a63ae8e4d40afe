"""Chooses megablox's blocks: of those that fit VMEM, the quickest by a rough time estimate.

Tall tiles fetch a matrix less often, but a tile that two groups share is multiplied twice.
"""

import itertools
import statistics
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels._chip import LANES, LIVE_SHARES, MODEL_ERROR, STEP_SECONDS, imbalance, round_up

# Megablox asks for no VMEM of its own, and the least that a chip gives a kernel unasked is 16 MiB.
VMEM_BYTES = 15 * 2**20
HEIGHTS = (128, 256, 512)
# Megablox counts the visits to each tile with a float32 histogram. With about twice as many tiles
# its bins round into one another, and it multiplies the wrong rows.
MOST_TILES = 2048
MOST_ROWS = MOST_TILES * max(HEIGHTS)


class GroupedBlocks(NamedTuple):
    m: int
    k: int
    n: int


class GroupedProblem(NamedTuple):
    m: int
    k: int
    n: int
    groups: int
    dtype: np.dtype
    is_outer: bool  # The [k, n] matrices are the result, and m is summed.
    is_exact: bool  # Each product takes six bfloat16 passes.


@lru_cache(maxsize=1024)
def choose_blocks(problem: GroupedProblem, chips: tuple[pltpu.TpuInfo, ...]) -> GroupedBlocks:
    """Of the blocks that are nearly the best for a full buffer, the best over all live shares."""

    def seconds(blocks: GroupedBlocks, shares: tuple[float, ...]) -> float:
        cases = itertools.product(chips, shares)
        return statistics.geometric_mean([_seconds(blocks, problem, *case) for case in cases])

    heights = [x for x in HEIGHTS if problem.m <= MOST_TILES * x]
    edges = itertools.product(heights, _edges(problem.k), _edges(problem.n))
    every = itertools.starmap(GroupedBlocks, edges)
    when_full = {x: seconds(x, (1.0,)) for x in every if _vmem_needed(x, problem) <= VMEM_BYTES}
    limit = min(when_full.values()) * (1 + MODEL_ERROR / 4)
    nearly_best = [x for x in when_full if when_full[x] <= limit]
    return min(nearly_best, key=lambda x: seconds(x, LIVE_SHARES))


def clearing_block(columns: int) -> tuple[int, int]:
    """At most 1 MiB of float32. JAX's simulator can't write in place a block that overhangs."""
    divisors = (x for x in range(LANES, 2049, LANES) if columns % x == 0)
    width = max(divisors, default=min(columns, 2**14))
    return max(x for x in (16, 32, 64, 128) if x * width <= 2**18), width


def _edges(size: int) -> list[int]:
    """Whole registers that cut an axis into nearly equal parts."""
    registers = pl.cdiv(size, LANES)
    return sorted({pl.cdiv(registers, parts) * LANES for parts in range(1, registers + 1)})


def _vmem_needed(blocks: GroupedBlocks, problem: GroupedProblem) -> int:
    m, k, n = blocks
    operands, result = (m * k + m * n, k * n) if problem.is_outer else (m * k + k * n, m * n)
    size = problem.dtype.itemsize
    # A dot may spill a copy of its operands, which is twice as large if they are masked or split.
    copies = 2 if problem.is_outer or problem.is_exact or problem.k % k else 1
    # Blocks are double-buffered. The accumulator and the dot's result are float32.
    return (2 + copies) * operands * size + 2 * result * size + 2 * result * 4


def _seconds(
    blocks: GroupedBlocks, problem: GroupedProblem, chip: pltpu.TpuInfo, share: float
) -> float:
    (m, k, n), side = blocks, chip.mxu_column_size
    live = max(round(share * problem.m), 1)
    groups = min(problem.groups, live)
    visits = pl.cdiv(live, m) + groups - 1
    k_tiles, n_tiles = pl.cdiv(problem.k, k), pl.cdiv(problem.n, n)
    flops = 2 * m * round_up(k, side) * round_up(n, side) * (6 if problem.is_exact else 1)
    busy = visits * k_tiles * n_tiles * (flops / chip.bf16_ops_per_second + STEP_SECONDS)

    moved = visits * m * problem.k * n_tiles
    if problem.is_outer:
        moved += visits * m * problem.n * k_tiles + problem.groups * problem.k * problem.n
    else:  # With all of k in one block, a group's tiles share a fetch of its matrix.
        moved += (groups if k_tiles == 1 else visits) * problem.k * problem.n + live * problem.n
    bandwidth = chip.mem_bw_bytes_per_second / problem.dtype.itemsize
    padding = 2 * problem.m * (problem.k + problem.n) * bool(problem.m % m)
    # The two never overlap perfectly, which also settles ties.
    seconds = max(busy, moved / bandwidth) + 0.02 * min(busy, moved / bandwidth)
    return seconds * imbalance(n_tiles, chip) + padding / bandwidth
