"""Chooses the sizes of a region's tiles or buckets, for one machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from refimpl.planning import work
from refimpl.planning.machines import Machine
from refimpl.planning.nodes import tensor_operands
from refimpl.planning.rows import Rows

# With more regions than this in a graph, each gets fewer sizes of tile to compile.
_MANY_REGIONS = 8
_FEWEST_TILES = 64
# The smallest tile of rows that are this wide stays in a core's cache.
_CACHED_ROW = 1024
# A buffer that fits its input is over half full, so a loop of fewer tiles would skip too little.
_FEWEST_FITTED_TILES = 8


class Schedule(NamedTuple):
    """`tile_sizes` are the sizes of tiles or buckets, largest first."""

    tile_sizes: tuple[int, ...]
    # For tiles: the counts that cover each multiple of their common divisor, up to the largest.
    mixes: np.ndarray | None = None
    # The sizes of tile that save their products for the backward pass.
    saving: tuple[int, ...] = ()


@dataclass
class Workload:
    """`region_count` is the number of such regions in the graph. They share its time to compile.

    With `is_fitted` over half the capacity is live. With `is_nested` the members have a second
    run-time size, which is cut up by a loop that `is_inner`.
    """

    members: Sequence[Node]
    rows: Rows
    capacity: int
    region_count: int
    is_fitted: bool
    is_nested: bool
    is_inner: bool

    @cached_property
    def within(self) -> int:
        """How many rows of a matrix product one row makes: an image makes one for each pixel."""
        heavy = list(filter(work.is_heavy, self.members))
        # Attention among the rows reads no weight, so its work says nothing of that.
        heavy = [node for node in heavy if not all(map(self.rows.shape, tensor_operands(node)))]
        weights = [x for node in heavy for x in tensor_operands(node) if not self.rows.shape(x)]
        if weights:
            found = sum(map(work.products, heavy)) / max(sum(map(work.elements, weights)), 1)
        else:
            found = max(map(work.elements, self.members)) / _CACHED_ROW
        return 2 ** round(math.log2(max(found / self.capacity, 1)))

    def in_tiles(self, machine: Machine) -> Schedule | None:
        within, capacity = 1 if self.is_nested else self.within, self.capacity
        row_work = max(work.work_of(self.members, machine), 1) / capacity
        least = 2 ** math.ceil(math.log2(max(machine.step / row_work, 1)))
        if self.is_nested or self.is_inner:
            wanted = machine.tiles[::3]
        elif not any(map(work.is_heavy, self.members)):
            # Without a product, only a larger tile keeps several cores busy.
            least = max(least, min(16 * least, 2 ** (capacity // _FEWEST_TILES).bit_length() // 2))
            wanted = machine.tiles[-1:]
        elif self.is_fitted:
            wanted = machine.tiles[:1]
        else:
            wanted = machine.tiles[:: 3 if self.region_count > _MANY_REGIONS else 1]
        sizes = {max(tile // within, least) for tile in wanted}
        tile_sizes = tuple(sorted((size for size in sizes if size <= capacity), reverse=True))
        if (
            not tile_sizes
            or tile_sizes[-1] * (_FEWEST_FITTED_TILES if self.is_fitted else 2) > capacity
        ):
            return None
        mixes = _cheapest_mixes(tile_sizes, machine.overhead / within)
        if self.is_fitted and len(tile_sizes) == 1:
            # To compute the products again would cost more than the dead rows do.
            return Schedule(tile_sizes, mixes, tile_sizes)
        budget, saving = machine.saved_rows / self.region_count, []
        for tile_size, most in reversed(list(zip(tile_sizes, mixes.max(0), strict=True))[1:]):
            budget -= tile_size * within
            saving += [tile_size] if most == 1 and budget >= 0 else []
        return Schedule(tile_sizes, mixes, tuple(saving))

    def in_buckets(self, machine: Machine) -> Schedule | None:
        """A geometric series down from the capacity, as fine as the budget allows."""
        affordable = machine.bucket_budget // (
            len(self.members) * self.region_count * machine.octaves
        )
        per_octave = min(affordable, machine.buckets_per_octave) or 0.5
        step, capacity = max(machine.bucket_step // self.within, 1), self.capacity
        count = per_octave if self.is_fitted else per_octave * machine.octaves + 1
        shares = (2 ** (-each / per_octave) for each in range(math.ceil(count)))
        sizes = {min(math.ceil(capacity * share / step) * step, capacity) for share in shares}
        tile_sizes = tuple(sorted(sizes, reverse=True))
        return (
            Schedule(tile_sizes)
            if tile_sizes[-1] * (1.5 if self.is_fitted else 2) <= capacity
            else None
        )

    def beside(self, own: Schedule, machine: Machine, most_elements: int) -> Schedule:
        """For a second machine, with at most one size that `own` lacks, since each is traced."""
        if own.mixes is None:
            wanted = self.in_buckets(machine) or Schedule((self.capacity,))
            fitting = {
                min(x for x in own.tile_sizes if x >= tile_size) for tile_size in wanted.tile_sizes
            }
            return Schedule(tuple(sorted(fitting, reverse=True)))
        tiles = self.in_tiles(machine)
        if self.is_nested or self.is_inner or (tiles and tiles.tile_sizes == own.tile_sizes):
            return own
        tile_size = tiles.tile_sizes[0] if tiles else self.capacity
        if tile_size * max(map(work.elements, self.members)) > most_elements * self.capacity:
            tile_size = own.tile_sizes[0]
        return Schedule((tile_size,), _cheapest_mixes([tile_size], 0))


def _cheapest_mixes(tiles: Sequence[int], overhead: float) -> np.ndarray:
    unit = math.gcd(*tiles)
    best = np.zeros((tiles[0] // unit + 1, len(tiles)), np.int32)
    costs = np.array(tiles) + overhead
    for units in range(1, len(best)):
        options = [best[max(units - tile // unit, 0)] + np.equal(tiles, tile) for tile in tiles]
        best[units] = min(options, key=costs.dot)
    return best
