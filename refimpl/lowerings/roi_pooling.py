"""Pooling over boxes: each box is cut into bins, and each bin reads as many pixels as it covers.

These ops loop over the live boxes by themselves, for two reasons. A box's work depends on its size.
And the pixels are laid out with their channels last, once, before the loop.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._dispatch import vary_together
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import computation_dtype
from refimpl.lowerings.facts import Facts
from refimpl.lowerings.fusion import computed_once
from refimpl.lowerings.pixels import OfTile, by_tiles, pixels
from refimpl.lowerings.registry import lowers_by_name
from refimpl.lowerings.rounding import quotient, rounded
from refimpl.padded import Extent, Padded, live_mask, positions, same_size, taken

Pair = tuple[jax.Array, jax.Array]

# The pixels that a tile reads stay in a core's cache.
_TILE_ELEMENTS, _LARGEST_TILE = 2**19, 256
# Along each axis, a step reads this many pixels of each bin.
_TAPS = 4
# No float32 is between two integers past this.
_FARTHEST = 2**24

# They mask the dead boxes themselves, and buckets would only copy their loops.
_lowers = partial(lowers_by_name, padding="carried", facts=Facts(work=0))


class _Boxes(NamedTuple):
    """The corners are in the input's pixels, as (y, x). A dead box is zeros."""

    image: jax.Array
    low: jax.Array
    high: jax.Array
    is_live: jax.Array


class _Samples(NamedTuple):
    """The pixels that bins read along one axis, as (box, bin, tap). The three broadcast."""

    pixel: jax.Array
    weight: jax.Array
    counts: jax.Array


# `(axis, box, block)` gives the taps of each box's block with that number.
_TapsOf = Callable[[int, jax.Array, jax.Array], _Samples]


@_lowers("torchvision::roi_align")
def roi_align(
    call: Call,
    x: Padded,
    rois: Padded,
    scale: float,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> jax.Array:
    boxes = _boxes(call, x, rois, scale)
    low, high = boxes.low - 0.5 * aligned, boxes.high - 0.5 * aligned
    sides = high - low if aligned else jnp.maximum(high - low, 1)
    if sampling_ratio <= 0:
        samples = jnp.ceil(_per_bin(call, sides)).prod(1)
        call.check(~jnp.any(samples < 0), "a box has a negative width or height")
    return _sampled(call, x, boxes, low, sides, sampling_ratio, by_position=False)


@_lowers("torchvision::ps_roi_align")
def ps_roi_align(
    call: Call, x: Padded, rois: Padded, scale: float, height: int, width: int, sampling_ratio: int
) -> Pair:
    boxes = _boxes(call, x, rois, scale)
    low, high = boxes.low - 0.5, boxes.high - 0.5
    means = _sampled(call, x, boxes, low, high - low, sampling_ratio, by_position=True)
    if sampling_ratio <= 0:
        # Unlike `roi_align`, this divides by a count of 0.
        grids = jnp.ceil(_per_bin(call, high - low))
        means = jnp.where((grids == 0).any(1)[:, None, None, None], jnp.nan, means)
    return means, _channels_read(call)


@_lowers("torchvision::ps_roi_pool")
def ps_roi_pool(call: Call, x: Padded, rois: Padded, scale: float, height: int, width: int) -> Pair:
    """Eager's forward pass never reads the last row or column, but its backward pass does."""
    boxes = _boxes(call, x, rois, scale)

    def means(data: jax.Array, boxes: _Boxes, limits: list[Extent]) -> jax.Array:
        spans = _spans(call, boxes, limits, inclusive=False)

        def taps(axis: int, box: jax.Array, block: jax.Array) -> _Samples:
            start, length = (taken(each, 0, box)[..., None] for each in spans[axis])
            step = block[:, None, None] * _TAPS + np.arange(_TAPS, dtype=np.int32)
            weight = 1 / jnp.maximum(length, 1).astype(boxes.low.dtype)
            return _Samples(start + step, weight, step < length)

        longest = jnp.stack([length.max(1, initial=0) for _, length in spans], 1)
        return _summed(call, data, boxes, -(-longest // _TAPS), _TAPS, taps, by_position=True)

    @jax.custom_jvp
    def pooled(data: jax.Array, boxes: _Boxes, sizes: list[Extent]) -> jax.Array:
        return means(data, boxes, [size - 1 for size in sizes])

    pooled.defjvp(lambda given, moved: (pooled(*given), means(moved[0], *given[1:])))
    sizes = [jnp.asarray(size, jnp.int32) for size in x.sizes[2:]]
    return pooled(x.data, boxes, sizes), _channels_read(call)


@_lowers("torchvision::roi_pool")
def roi_pool(call: Call, x: Padded, rois: Padded, scale: float, height: int, width: int) -> Pair:
    """Finds each bin's first maximum, and then reads it, which gives the gradient."""
    boxes = _boxes(call, x, rois, scale)
    if 0 in call.shape or 0 in x.shape:
        return jnp.zeros(call.shape, call.dtype), jnp.full(call.shape, -1, jnp.int32)
    (tops, heights), (lefts, widths) = _spans(call, boxes, list(x.sizes[2:]), inclusive=True)
    dtype, (images, channels, rows, columns) = boxes.low.dtype, x.shape
    table = _table(lax.stop_gradient(x.data).astype(dtype), 1)
    lowest, tile = jnp.finfo(jnp.float32).min, _tile_size(call, _TAPS**2)

    def places(of_tile: OfTile) -> jax.Array:
        top, left, tall, wide = map(of_tile, (tops, lefts, heights, widths))
        origin, across = of_tile(boxes.image)[:, None, None] * (rows * columns), wide.max(1)

        def read(number: jax.Array, best: Pair) -> Pair:
            down, right = (each[:, None] for each in jnp.divmod(number, jnp.maximum(across, 1)))
            place = (top + down)[:, :, None] * columns + (left + right)[:, None]
            is_in_bin = (down < tall)[:, :, None] & (right < wide)[:, None]
            value = taken(table, 0, origin + place)
            wins = is_in_bin[..., None] & (value > best[0])
            return jnp.where(wins, value, best[0]), jnp.where(wins, place[..., None], best[1])

        shape = len(top), height, width, channels
        none = jnp.full(shape, lowest, dtype), jnp.full(shape, -1, jnp.int32)
        none = vary_together((none, table, top))[0]
        _, found = lax.fori_loop(jnp.int32(0), (tall.max(1) * across).max(), read, none)
        return found.transpose(0, 3, 1, 2)

    winners = by_tiles(call, call.result(1), tile, places)
    planes = x.data.astype(dtype).reshape(images, channels, -1)

    def values(of_tile: OfTile) -> jax.Array:
        place = of_tile(winners)
        at = planes.at[of_tile(boxes.image)[:, None, None, None], positions(place.shape, 1), place]
        is_empty = (of_tile(heights) == 0)[:, :, None] | (of_tile(widths) == 0)[:, None]
        value = at.get(mode="fill", fill_value=lowest, wrap_negative_indices=False)
        return jnp.where(is_empty[:, None], 0, value)

    maxima = by_tiles(call, call.result(0), tile, values)
    if not same_size(columns, x.sizes[3]):
        winners = jnp.where(winners < 0, -1, winners // columns * x.sizes[3] + winners % columns)
    return maxima, winners


def _boxes(call: Call, x: Padded, rois: Padded, scale: float) -> _Boxes:
    is_live = jnp.broadcast_to(live_mask(rois, [0]), (len(rois.data), 1))
    rows = jnp.where(is_live, lax.stop_gradient(rois.data), 0).astype(computation_dtype(x.dtype))
    is_live, image = is_live[:, 0], rows[:, 0]
    has_image = (image > -1) & (image < x.sizes[0])
    message = "a box's first column must be the index of one of the {0} images"
    call.check(jnp.all(has_image | ~is_live), message, x.sizes[0])
    corners = rounded(rows[:, 1:5] * np.asarray(scale, rows.dtype))
    image = jnp.where(has_image, image, 0).astype(jnp.int32)
    return _Boxes(image, corners[:, 1::-1], corners[:, :1:-1], is_live)


def _per_bin(call: Call, sides: jax.Array) -> jax.Array:
    return quotient(sides, jnp.asarray(call.shape[2:], sides.dtype))


def _channels_read(call: Call) -> jax.Array:
    _, channels, height, width = call.shape
    own = jnp.arange(channels * height * width, dtype=jnp.int32).reshape(call.shape[1:])
    return jnp.broadcast_to(own, call.shape)


def _spans(call: Call, boxes: _Boxes, limits: list[Extent], inclusive: bool) -> list[Pair]:
    """For each axis, the first pixel and the number of pixels of each box's bins."""
    low, high = (lax.round(jnp.clip(x, -_FARTHEST, _FARTHEST)) for x in (boxes.low, boxes.high))
    sides = _per_bin(call, jnp.maximum(high - low + inclusive, 1))
    spans = []
    for axis, limit in enumerate(limits):
        edges = jnp.arange(call.shape[2 + axis] + 1, dtype=sides.dtype) * sides[:, axis, None]
        start, end = (
            jnp.clip(edge + low[:, axis, None], 0, limit).astype(jnp.int32)
            for edge in (jnp.floor(edges[:, :-1]), jnp.ceil(edges[:, 1:]))
        )
        spans.append((start, jnp.where(boxes.is_live[:, None], end - start, 0)))
    return spans


def _sampled(
    call: Call,
    x: Padded,
    boxes: _Boxes,
    low: jax.Array,
    sides: jax.Array,
    ratio: int,
    by_position: bool,
) -> jax.Array:
    """The mean of a grid of bilinear samples in each bin. With no ratio, one for each pixel."""
    steps, per_block = _per_bin(call, sides), 1 if ratio == 1 else _TAPS // 2
    grids = jnp.ceil(steps) if ratio <= 0 else jnp.full_like(steps, ratio)
    grids = jnp.where(boxes.is_live[:, None] & (grids > 0), grids, 0)
    is_countable = (grids.prod(1).sum() < 2**30) & jnp.all(grids < 2**30)
    call.check(is_countable, "the boxes are so large that their bins need over 2**30 samples")

    of_boxes = jnp.stack([low, steps, grids])
    # Two taps make a sample: the pixel before it, and the one after.
    within, is_after = np.divmod(np.arange(2 * per_block, dtype=np.int32), 2)

    def taps(axis: int, box: jax.Array, block: jax.Array) -> _Samples:
        start, step, grid = taken(of_boxes[..., axis, None, None], 1, box)
        size, bins = x.sizes[2 + axis], np.arange(call.shape[2 + axis], dtype=step.dtype)
        sample = (block[:, None, None] * per_block + within).astype(step.dtype)
        at = start + rounded(bins[:, None] * step) + quotient((sample + 0.5) * step, grid)
        counts = (sample < grid) & (at >= -1) & (at <= size)
        at = jnp.clip(jnp.where(counts, at, 0), 0, size - 1)
        share, pixel = at - jnp.floor(at), jnp.minimum(at.astype(jnp.int32) + is_after, size - 1)
        return _Samples(pixel, jnp.where(is_after, share, 1 - share) / jnp.maximum(grid, 1), counts)

    blocks = jnp.where(is_countable, jnp.ceil(grids / per_block), 0).astype(jnp.int32)
    return _summed(call, x.data, boxes, blocks, len(within), taps, by_position)


def _summed(
    call: Call,
    x: jax.Array,
    boxes: _Boxes,
    blocks: jax.Array,
    side: int,
    taps: _TapsOf,
    by_position: bool,
) -> jax.Array:
    """Each box has a grid of `blocks`, of `side` by `side` taps for each bin.

    A step takes a tile of blocks, whichever boxes they are in, so none waits for a larger box.
    """
    dtype, (count, _, height, width) = boxes.low.dtype, call.shape
    if 0 in call.shape or 0 in x.shape:
        return jnp.zeros(call.shape, dtype)
    kinds, (rows, columns) = height * width if by_position else 1, x.shape[2:]
    table, tile = _table(x.astype(dtype), kinds), _tile_size(call, side * side)
    kind = np.arange(kinds, dtype=np.int32).reshape(height, width, 1, 1) if by_position else 0
    own = blocks[:, 0] * blocks[:, 1]
    ends = jnp.cumsum(own, dtype=jnp.int32)

    def step(number: jax.Array) -> jax.Array:
        item = number * tile + jnp.arange(tile, dtype=jnp.int32)
        box = (ends <= item[:, None]).sum(1, dtype=jnp.int32)
        first, across, image = (taken(a, 0, box) for a in (ends - own, blocks[:, 1], boxes.image))
        row, column = jnp.divmod(item - first, jnp.maximum(across, 1))
        # As (block, bin's row, bin's column, tap's row, tap's column).
        down = _Samples(*(each[:, :, None, :, None] for each in taps(0, box, row)))
        right = _Samples(*(each[:, None, :, None, :] for each in taps(1, box, column)))
        image, is_live = (each.reshape(-1, 1, 1, 1, 1) for each in (image, box < count))
        place = ((image * kinds + kind) * rows + down.pixel) * columns + right.pixel
        read = pixels(table, place, down.counts & right.counts & is_live)
        total = ((down.weight * right.weight)[..., None] * read).sum((3, 4))
        # Fused with the transpose, the reads would go across the table's rows.
        total = computed_once(total).transpose(0, 3, 1, 2)
        return jnp.zeros(call.shape, dtype).at[box].add(total, mode="drop")

    return call.summed([step], -(-ends[-1:] // tile), jnp.zeros(call.shape, dtype))


def _tile_size(call: Call, per_bin: int) -> int:
    _, channels, height, width = call.shape
    return max(min(_TILE_ELEMENTS // (channels * height * width * per_bin), _LARGEST_TILE), 1)


def _table(x: jax.Array, kinds: int) -> jax.Array:
    """A row for each image, kind of bin and pixel, with the channels that such a bin reads."""
    images, channels, rows, columns = x.shape
    x = x[:, : channels // kinds * kinds].reshape(images, -1, kinds * rows * columns)
    return x.mT.reshape(-1, channels // kinds)
