"""How batch_norm sees its input: in which order of axes, in which tiles, and how many it keeps."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from jax.experimental import pallas as pl

from refimpl.kernels._chip import (
    LANES,
    round_up,
    stored_order,
    sublanes,
    target_chips,
    vmem_capacity,
)
from refimpl.kernels._extents import LiveExtent

# Long enough to hide a grid step behind its DMA, and short enough to compile in a second.
TILE_BYTES = 2**20
# The budget for the double-buffered blocks, and for the float32 temporaries of their arithmetic.
WORKING_TILES = 24


@dataclass(frozen=True)
class Tiling:
    """Axes are numbered as in the view, `x.transpose(order)`."""

    order: tuple[int, ...]
    shape: tuple[int, ...]
    block: tuple[int, ...]
    row_axis: int
    channel_axis: int
    # How many of a channel block's tiles stay in VMEM between the two passes.
    kept: int
    vmem_bytes: int

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(pl.cdiv, self.shape, self.block))

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """All but the channels. Rows go first, so that the live tiles are a prefix."""
        rest = set(range(len(self.shape))) - {self.row_axis, self.channel_axis}
        return (self.row_axis, *sorted(rest))

    @property
    def tiles(self) -> int:
        """In one channel block."""
        return math.prod(self.counts[axis] for axis in self.summed_axes)


def choose_tiling(shape: tuple[int, ...], dtype: np.dtype, axis: int, inputs: int) -> Tiling:
    """`inputs` counts the arrays of this shape that both passes read."""
    order = stored_order(shape, dtype)
    view = tuple(shape[source] for source in order)
    row_axis, channel_axis = order.index(0), order.index(axis)
    units = (*[1] * (len(view) - 2), sublanes(dtype), LANES)
    vmem = vmem_capacity() * 7 // 8

    def stored_bytes(block: list[int]) -> int:
        return math.prod(map(round_up, block, units)) * dtype.itemsize

    # Channels are independent, so the fewer in a block, the likelier that all its tiles stay in
    # VMEM. Short blocks of rows let the traffic follow the live ones.
    block = list(view)
    # Only blocks of channels can go to different cores, since the rest of the grid adds up.
    cores = max(chip.num_cores for chip in target_chips())
    share = round_up(pl.cdiv(view[channel_axis], cores), units[channel_axis])
    block[channel_axis] = min(share, view[channel_axis])
    rest = [other for other in range(len(view)) if other not in (row_axis, channel_axis)]
    tile_bytes = min(TILE_BYTES, vmem // 32)
    budget = vmem - WORKING_TILES * tile_bytes
    for shrunk, limit in itertools.chain(
        [(channel_axis, budget // inputs), (row_axis, tile_bytes)],
        [(other, tile_bytes) for other in (*rest, channel_axis)],
    ):
        while stored_bytes(block) > limit and block[shrunk] > units[shrunk]:
            block[shrunk] = round_up(pl.cdiv(block[shrunk], 2), units[shrunk])

    tiles = math.prod(pl.cdiv(view[other], block[other]) for other in (row_axis, *rest))
    kept = min(tiles, budget // (inputs * stored_bytes(block)))
    needed = kept * inputs * stored_bytes(block) + WORKING_TILES * max(stored_bytes(block), 2**18)
    return Tiling(order, view, tuple(block), row_axis, channel_axis, kept, needed)


def beats_xla(rows: LiveExtent, training: bool) -> bool:
    """With nothing to skip, inference is one multiply-add, which XLA fuses with its neighbours."""
    return training or rows is not None
