"""Estimates work, and from it chooses the sizes of tiles and buckets."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.fx import Node

from refimpl.lowerings.facts import MOVE, PASS
from refimpl.planning.nodes import facts_of, stated, tensor_operands
from refimpl.planning.rows import Rows
from refimpl.planning.survey import at_capacity
from refimpl.planning.symbols import tensors_of


@dataclass(frozen=True)
class Tuning:
    """Work is counted in multiply-adds."""

    enabled: bool = True
    # A region that saves less at full capacity would only be slowed by a loop.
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
    # A region runs in buckets if tiles would leave more than this share of it at full capacity.
    mixing_share: float = 1 / 64


TUNING = Tuning()

# To clear one element of a fresh buffer.
FILL = 2 * PASS
_OCTAVES_OF_BUCKETS = 5
_FEWEST_TILES = 64
# A row of this many elements is gathered at the speed of a copy.
_WIDE_ROW = 64
# The smallest tile of rows that are this wide stays in a core's cache.
_CACHED_ROW = 1024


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
    """Whether an op's work outgrows its tensors, as a product's does."""
    return callable(facts_of(node).work)


def elements(node: Node) -> int:
    """In the largest result, at full capacity."""
    return max((at_capacity(x, node).numel() for x in tensors_of(node)), default=0)


def work_of(nodes: Iterable[Node]) -> float:
    """The work of running `nodes` at full capacity."""
    return sum(map(_work, nodes))


def _stated_work(node: Node) -> float:
    return stated(facts_of(node).work, node, lambda x: at_capacity(x, node))


def _work(node: Node) -> float:
    work = facts_of(node).work
    if callable(work):
        return _stated_work(node) + PASS * elements(node)
    if node.op != "call_function" or not hasattr(node.target, "namespace"):
        return 0
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    varying = [x for x in tensors if not isinstance(x.numel(), int)]
    return work * max((at_capacity(x, node).numel() for x in varying or tensors), default=0)


def is_worth_gathering(chain: Sequence[Node], capacity: int, writes: bool) -> bool:
    """Whether a loop over the selected rows would beat a mask over all of them.

    A write passes over the whole tensor either way, and a mask does a little more on the way.
    """
    widest = max(map(elements, chain), default=0)
    saved = work_of(chain) - writes * (2 * MOVE + FILL) * widest
    return widest >= _WIDE_ROW * capacity and saved >= TUNING.least_work


def rows_within_a_row(nodes: Sequence[Node], rows: Rows, capacity: int) -> int:
    """How many rows of a matrix product one row makes: an image, say, makes one for each pixel."""
    heavy = list(filter(is_heavy, nodes))
    weights = [x for node in heavy for x in tensor_operands(node) if not rows.shape(x)]
    if weights:
        found = sum(map(_stated_work, heavy)) / max(sum(map(elements, weights)), 1) / capacity
    else:
        found = max(map(elements, nodes)) / capacity / _CACHED_ROW
    return 2 ** round(math.log2(max(found, 1)))


def tile_sizes(work: float, capacity: int, within: int, kinds: int) -> list[int]:
    """Up to `kinds` of them, largest first, or none if a loop wouldn't pay."""
    wanted = TUNING.tiles[-1:] if kinds == 1 else TUNING.tiles[:: 1 if kinds > 2 else 3]
    least = 2 ** math.ceil(math.log2(max(TUNING.least_tile_work * capacity / max(work, 1), 1)))
    if kinds == 1:
        # Without a product, only a larger tile keeps several cores busy.
        least = max(least, min(16 * least, 2 ** (capacity // _FEWEST_TILES).bit_length() // 2))
    tiles = {max(tile // within, least) for tile in wanted}
    tiles = {tile for tile in tiles if tile <= capacity}
    return sorted(tiles, reverse=True) if tiles and 2 * min(tiles) <= capacity else []


def cheapest_mixes(tiles: Sequence[int], within: int) -> np.ndarray:
    """The counts that cover each multiple of the tiles' common divisor, up to the largest."""
    unit = math.gcd(*tiles)
    best = np.zeros((tiles[0] // unit + 1, len(tiles)), np.int32)
    costs = np.array(tiles) + TUNING.overhead / within
    for units in range(1, len(best)):
        options = [best[max(units - tile // unit, 0)] + np.equal(tiles, tile) for tile in tiles]
        best[units] = min(options, key=costs.dot)
    return best


def saving_tiles(tiles: Sequence[int], within: int, peers: int) -> list[int]:
    """Which sizes save their products: the smallest of those that run at most once."""
    most, budget, chosen = cheapest_mixes(tiles, within).max(0), TUNING.saved_rows / peers, []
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
