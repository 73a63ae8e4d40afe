"""Estimates work, and from it chooses the sizes of tiles and buckets."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node

from refimpl.runtime.regions.rows import is_random, op_name, tensors_of
from refimpl.runtime.sizes import SizeTable
from refimpl.runtime.symbols import expr_of


@dataclass(frozen=True)
class Tuning:
    """Work is counted in multiply-adds."""

    enabled: bool = True
    # A region with less work at full capacity would only be slowed by a loop.
    least_work: int = 2**25
    # A tile with less work costs little more than the loop's own step.
    least_tile_work: int = 2**20
    # In rows of a matrix product. The smallest fills a TPU's matrix unit, and the uneven steps
    # let one or two tiles cover any remainder closely.
    tiles: tuple[int, ...] = (512, 448, 256, 128)
    # Reading its weights costs each tile as much as this many rows do, on a CPU and on a TPU.
    overhead: int = 96
    # Room for this many rows' products, in all of a graph's loops, is cleared on every call.
    saved_rows: int = 1024
    # Buckets are multiples of this many rows.
    bucket_step: int = 64
    # Each bucket is compiled, so this limits a graph's bucketed nodes times their buckets.
    bucket_budget: int = 320


TUNING = Tuning()

_WORK_OF_AN_ELEMENT = 16
_OCTAVES_OF_BUCKETS = 5
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "linear": 0, "addmm": 1}


@contextmanager
def tuned(**changes: Any) -> Iterator[None]:
    """For tests, which make tiny programs loop, and benchmarks, which switch the passes off."""
    global TUNING
    before, TUNING = TUNING, replace(TUNING, **changes)
    try:
        yield
    finally:
        TUNING = before


def is_heavy(node: Node) -> bool:
    """Whether an op does many operations for each element that it writes."""
    return op_name(node) in (*_PRODUCTS, "convolution")


def is_costly(node: Node) -> bool:
    """Whether an op must run once only: it is heavy, or a second run would give other numbers."""
    return is_heavy(node) or is_random(node)


def _rooms(x: torch.Tensor, sizes: SizeTable) -> list[float]:
    found = (
        size if isinstance(size, int) else sizes.interval(expr_of(size)).high for size in x.shape
    )
    return [1 if math.isinf(room) else room for room in found]


def work_of(nodes: Sequence[Node], sizes: SizeTable) -> float:
    """The work of running `nodes` at full capacity."""
    total = 0.0
    for node in nodes:
        elements = sum(math.prod(_rooms(x, sizes)) for x in tensors_of(node))
        total += elements * (_WORK_OF_AN_ELEMENT + _depth(node, sizes))
    return total


def _depth(node: Node, sizes: SizeTable) -> float:
    if not is_heavy(node):
        return 0
    operand: Node = node.args[_PRODUCTS.get(op_name(node), 1)]  # type: ignore[assignment]
    rooms = _rooms(tensors_of(operand)[0], sizes)
    return math.prod(rooms[1:]) if op_name(node) == "convolution" else rooms[-1]


def rows_within_a_row(nodes: Sequence[Node], sizes: SizeTable, capacity: int) -> int:
    """How many rows of a matrix product one row makes: an image, say, makes one for each pixel."""
    found = []
    for node in filter(is_heavy, nodes):
        rooms = _rooms(tensors_of(node)[0], sizes) or [1]
        features = rooms[1 if op_name(node) == "convolution" else -1]
        found.append(math.prod(rooms) / max(features, 1) / capacity)
    return 2 ** round(math.log2(max(min(found, default=1), 1)))


def tile_sizes(work: float, capacity: int, within: int, peers: int) -> list[int]:
    """Largest first, or none if a loop wouldn't pay.

    Each size is compiled, so there are fewer where the graph has many such regions, or `peers`.
    """
    wanted = TUNING.tiles[:: 1 if peers <= 8 else 3]
    least = 2 ** math.ceil(math.log2(max(TUNING.least_tile_work * capacity / max(work, 1), 1)))
    tiles = {max(tile // within, least) for tile in wanted}
    tiles = {tile for tile in tiles if tile <= capacity}
    return sorted(tiles, reverse=True) if tiles and 2 * min(tiles) <= capacity else []


def _cheapest_mixes(tiles: Sequence[int], within: int) -> np.ndarray:
    """The counts that cover each multiple of the tiles' common divisor, up to the largest."""
    unit = math.gcd(*tiles)
    best = np.zeros((tiles[0] // unit + 1, len(tiles)), np.int32)
    costs = np.array(tiles) + TUNING.overhead / within
    for units in range(1, len(best)):
        options = [best[max(units - tile // unit, 0)] + np.equal(tiles, tile) for tile in tiles]
        best[units] = min(options, key=costs.dot)
    return best


def tile_counts(tiles: Sequence[int], within: int, live: jax.Array) -> jax.Array:
    """How many tiles of each size cover `live` rows at the least cost."""
    unit, (whole, rest) = math.gcd(*tiles), jnp.divmod(live, tiles[0])
    counts = jnp.asarray(_cheapest_mixes(tiles, within))[(rest + unit - 1) // unit]
    return counts + whole * (np.arange(len(tiles)) == 0)


def saving_tiles(tiles: Sequence[int], within: int, peers: int) -> list[int]:
    """Which sizes save their products: the smallest of those that run at most once."""
    most, budget, chosen = _cheapest_mixes(tiles, within).max(0), TUNING.saved_rows / peers, []
    for size in range(len(tiles) - 1, 0, -1):
        budget -= tiles[size] * within
        if most[size] == 1 and budget >= 0:
            chosen.append(size)
    return chosen


def bucket_sizes(nodes: int, capacity: int, within: int, peers: int) -> list[int]:
    """A geometric series up to the capacity, as fine as the budget allows, or none."""
    per_octave = min(TUNING.bucket_budget // (nodes * peers * _OCTAVES_OF_BUCKETS), 3) or 0.5
    step = max(TUNING.bucket_step // within, 1)
    below = range(math.ceil(per_octave * _OCTAVES_OF_BUCKETS) + 1)
    shares = (2 ** (-each / per_octave) for each in below)
    buckets = {min(math.ceil(capacity * share / step) * step, capacity) for share in shares}
    return sorted(buckets) if 2 * min(buckets) <= capacity else []


def bucket_counts(buckets: Sequence[int], live: jax.Array) -> jax.Array:
    """1 for the smallest bucket that holds `live` rows, and 0 for the others."""
    edges = np.array([-1, *buckets], np.int32)
    return ((live > edges[:-1]) & (live <= edges[1:])).astype(jnp.int32)
