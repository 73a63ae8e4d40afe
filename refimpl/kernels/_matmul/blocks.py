"""Chooses the tiled kernel's blocks: of those that fit VMEM, the quickest by a time estimate.

The estimate is a closed form of the schedule model in `testing/`, and takes its constants from
compiled schedules. Live extents aren't known yet, so it is averaged over several live shares.
"""

import itertools
import math
import statistics
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels._chip import (
    LANES,
    LIVE_SHARES,
    STEP_SECONDS,
    imbalance,
    round_up,
    sublanes,
    vmem_bytes,
)
from refimpl.kernels._matmul.reference import Product, accumulator

# Bundles in which a dot starts and drains the MXUs, and in which a grid step issues its DMAs.
DOT_BUNDLES, STEP_BUNDLES = 270, 120
# A chunk is unrolled, so its length sets the compile time. XLA's own steps are about this long.
CHUNK_CYCLES = 8192


class Blocks(NamedTuple):
    m: int
    k: int
    n: int
    chunk: int  # Rows in one dot. Dead rows are skipped by the chunk.
    order: str = "mn"  # Of the grid's outer and inner axis.
    batch: int = 1  # Matrices in one step.
    is_shared: bool = False  # Two cores may share out the outer axis, so its length is static.


class Problem(NamedTuple):
    product: Product
    dtype: np.dtype
    a_batch: tuple[int, ...]
    b_batch: tuple[int, ...]
    dynamic: str  # Which of "mkn" have live extents.

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(map(max, self.a_batch, self.b_batch))

    @property
    def passes(self) -> float:
        """The MXU's time for each product, relative to bfloat16."""
        if self.dtype == np.float32:
            return {"highest": 6, "high": 3, "medium": 1}[self.product.precision]
        return self.dtype.itemsize / 2


@lru_cache(maxsize=1024)
def choose_blocks(problem: Problem, chips: tuple[pltpu.TpuInfo, ...]) -> Blocks:
    budget = min(chip.vmem_capacity_bytes for chip in chips) // 2
    candidates = _candidates(problem)
    # With several chips to suit, the program may end up on any.
    if len(chips) > 1 or chips[0].is_megacore:
        # Along a live extent, the second core would get the dead half.
        orders = [order for order in ("mn", "nm") if order[0] not in problem.dynamic]
        candidates = (
            x._replace(is_shared=True) for x in candidates if x.order in orders or not orders
        )
    fitting = (
        blocks
        for blocks in candidates
        if _vmem_needed(blocks, problem.product, problem.dtype) <= budget
        and min(_mxu_cycles(blocks, problem, chip) for chip in chips) <= CHUNK_CYCLES
    )
    return min(fitting, key=lambda blocks: typical_seconds(blocks, problem, chips))


def typical_seconds(blocks: Blocks, problem: Problem, chips: tuple[pltpu.TpuInfo, ...]) -> float:
    shares = LIVE_SHARES if problem.dynamic else (1.0,)
    return statistics.geometric_mean(
        [estimate_seconds(blocks, problem, chip, share) for chip in chips for share in shares]
    )


def vmem_limit(blocks: Blocks, product: Product, dtype: np.dtype) -> int:
    """With a margin, because the compiler's own temporaries are hard to foresee."""
    return max(_vmem_needed(blocks, product, dtype) * 3 // 2, 12 * 2**20)


def estimate_seconds(blocks: Blocks, problem: Problem, chip: pltpu.TpuInfo, share: float) -> float:
    """The kernel's time when `share` of each dynamic axis is live."""
    p = problem.product
    m, k, n = (
        math.ceil(size * share) if axis in problem.dynamic else size
        for axis, size in zip("mkn", (p.m, p.k, p.n), strict=True)
    )
    m_tiles, k_tiles, n_tiles = -(-m // blocks.m), -(-k // blocks.k), -(-n // blocks.n)
    rows, depth = min(m_tiles * blocks.m, p.m), min(k_tiles * blocks.k, p.k)
    columns = min(n_tiles * blocks.n, p.n)
    written_tiles, written = m_tiles * n_tiles, rows * columns
    if p.zero_padding:
        written_tiles, written = -(-p.m // blocks.m) * -(-p.n // blocks.n), p.m * p.n

    matrices = math.prod(problem.batch)
    repeats = k_tiles * matrices / blocks.batch
    dots = -(-m // blocks.chunk) / m_tiles
    step = (dots * _chunk_cycles(blocks, problem, chip) + STEP_BUNDLES) / _clock(chip)
    busy = repeats * m_tiles * n_tiles * (max(step, STEP_SECONDS) - STEP_SECONDS)
    busy += repeats * written_tiles * STEP_SECONDS
    busy += (written - m * n) * math.prod(p.batch) / 2048 / _clock(chip)

    # A block is fetched again unless consecutive steps share it.
    a_stays = k_tiles == 1 and (blocks.order == "mn" or m_tiles == 1)
    b_stays = k_tiles == 1 and (blocks.order == "nm" or n_tiles == 1)
    a_reads = math.prod(problem.a_batch) if a_stays and m_tiles == 1 else matrices
    b_reads = math.prod(problem.b_batch) if b_stays and n_tiles == 1 else matrices
    read = rows * depth * a_reads * (1 if a_stays else n_tiles)
    read += depth * columns * b_reads * (1 if b_stays else m_tiles)
    size, out_size = problem.dtype.itemsize, p.out_dtype.itemsize
    traffic = read * size + written * math.prod(p.batch) * out_size
    fill = blocks.batch * ((blocks.m + blocks.n) * blocks.k * size + blocks.m * blocks.n * out_size)
    compute = busy + fill / chip.mem_bw_bytes_per_second
    memory = traffic / chip.mem_bw_bytes_per_second
    # The two never overlap perfectly, which also settles ties.
    seconds = max(compute, memory) + 0.02 * min(compute, memory)
    outer_tiles = m_tiles if blocks.order == "mn" else n_tiles
    return seconds * imbalance(outer_tiles * -(-math.prod(p.batch) // blocks.batch), chip)


def _macs_per_cycle(chip: pltpu.TpuInfo) -> int:
    return 4 * chip.mxu_column_size**2


def _clock(chip: pltpu.TpuInfo) -> float:
    return chip.bf16_ops_per_second / 2 / _macs_per_cycle(chip)


def _mxu_cycles(blocks: Blocks, problem: Problem, chip: pltpu.TpuInfo) -> float:
    side = chip.mxu_column_size
    # With few rows, loading the weights takes longer than streaming the rows past them.
    macs = max(blocks.chunk, side // 2) * round_up(blocks.k, side) * round_up(blocks.n, side)
    return blocks.batch * macs * problem.passes / _macs_per_cycle(chip)


def _chunk_cycles(blocks: Blocks, problem: Problem, chip: pltpu.TpuInfo) -> float:
    mxu = _mxu_cycles(blocks, problem, chip)
    # A 128-wide MXU is fed in fewer bundles than cycles, which hides the rest. A wider one isn't.
    bundles = mxu * (0.82 if chip.mxu_column_size == LANES else 1) + DOT_BUNDLES
    if problem.product.transpose_a:
        bundles += DOT_BUNDLES
    return max(mxu, bundles)


def _edges(size: int, register: int = LANES) -> list[int]:
    """Block lengths that cut an axis into nearly equal parts."""
    if size < sublanes(np.int8):  # Mosaic lacks some broadcasts on less than a whole register.
        return [round_up(size, register)]
    parts = {-(-size // (LANES << doubling)) for doubling in range(7)}
    return sorted({size if count == 1 else round_up(-(-size // count), LANES) for count in parts})


def _candidates(problem: Problem) -> Iterator[Blocks]:
    p = problem.product
    # Matrices can share a step along the last batch axis, unless that axis is summed.
    together = p.batch[-1] if p.batch else 1
    chunk_edges = _edges(p.m, LANES if p.transpose_a else sublanes(problem.dtype))
    for chunk, k, n in itertools.product(chunk_edges, _edges(p.k), _edges(p.n)):
        for chunks, order in itertools.product((1, 2, 4, 8), ("mn", "nm")):
            if chunk * (chunks - 1) < p.m:
                yield Blocks(chunk * chunks, k, n, chunk, order)
        if chunk * 8 >= p.m:
            yield from (Blocks(chunk, k, n, chunk, batch=b) for b in (2, 4, 8, 16) if b <= together)


def _vmem_needed(blocks: Blocks, product: Product, dtype: np.dtype) -> int:
    a = vmem_bytes((blocks.k, blocks.m) if product.transpose_a else (blocks.m, blocks.k), dtype)
    b = vmem_bytes((blocks.n, blocks.k) if product.transpose_b else (blocks.k, blocks.n), dtype)
    out = vmem_bytes((blocks.m, blocks.n), product.out_dtype)
    total = vmem_bytes((blocks.m, blocks.n), accumulator(dtype))
    # Blocks are double-buffered, and a dot may spill a copy of its operands and its result.
    spills = b + (a + total) * blocks.chunk // blocks.m
    return blocks.batch * (2 * (a + b + out) + total * (blocks.k < product.k) + spills)
