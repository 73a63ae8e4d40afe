"""Deformable convolution: each output pixel reads its own patch, which then meets the weight.

Patches exist for one tile of pixels at a time, forward and backward.
"""

from itertools import product as pairs

import jax
import jax.numpy as jnp
import numpy as np

from refimpl.lowerings.call import Call, Layout
from refimpl.lowerings.contractions import product
from refimpl.lowerings.dtypes import computation_dtype
from refimpl.lowerings.facts import Facts
from refimpl.lowerings.fusion import computed_once
from refimpl.lowerings.pixels import OfTile, by_tiles, pixels
from refimpl.lowerings.registry import lowers_by_name
from refimpl.padded import Padded, is_static, padded_dims, resized

# A tile's patches have about so many elements, and enough rows to repay reading the weight.
_TILE_ELEMENTS, _SMALLEST_TILE = 2**19, 128


@lowers_by_name("torchvision::deform_conv2d", "zero", Facts(work=0))
def deform_conv2d(
    call: Call,
    x: Padded,
    weight: Padded,
    offset: Padded,
    mask: Padded,
    bias: Padded,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> jax.Array:
    if padded_dims(weight) or not (is_static(x.sizes[1]) and is_static(offset.sizes[1])):
        call.refuse("its channels and its weight must have static sizes")
    images, outputs, height, width = call.shape
    if 0 in call.shape or 0 in x.shape:
        return jnp.zeros(call.shape, call.dtype) + bias.data[:, None, None]
    dtype, (_, channels, rows, columns) = computation_dtype(x.dtype), x.shape
    down, right = np.indices(weight.shape[2:], np.int32).reshape(2, -1, 1)
    taps, count = len(down), images * height * width

    def by_pixel(field: Padded, *last: int) -> jax.Array:
        """As (output pixel, tap, offset group, *last)."""
        data = resized(field.data, (images, field.shape[1], height, width)).astype(dtype)
        return data.transpose(0, 2, 3, 1).reshape(count, offset_groups, taps, *last).swapaxes(1, 2)

    shifts, scales = by_pixel(offset, 2), by_pixel(mask) if use_mask else None
    table = x.data.astype(dtype).transpose(0, 2, 3, 1).reshape(-1, channels // offset_groups)
    matrices = weight.data.reshape(groups, outputs // groups, -1, taps).mT
    matrices = matrices.reshape(groups, outputs // groups, -1)
    group = jnp.arange(offset_groups, dtype=jnp.int32)

    def outputs_of(of_tile: OfTile) -> jax.Array:
        number = of_tile(jnp.arange(count, dtype=jnp.int32))[:, None, None]
        image, row, column = number // (height * width), number // width % height, number % width
        is_live = (image < call.sizes[0]) & (row < call.sizes[2]) & (column < call.sizes[3])
        shift, scale = of_tile(shifts), 1 if scales is None else of_tile(scales)
        ys = _neighbours(row * stride_h - pad_h + down * dilation_h + shift[..., 0], rows)
        xs = _neighbours(column * stride_w - pad_w + right * dilation_w + shift[..., 1], columns)
        patches = jnp.zeros((), dtype)
        for (y, has_y, of_y), (x, has_x, of_x) in pairs(ys, xs):
            place = ((image * rows + y) * columns + x) * offset_groups + group
            read = pixels(table, place, has_y & has_x & is_live)
            patches += (of_y * of_x * scale)[..., None] * read
        patches = computed_once(patches.astype(call.dtype)).reshape(len(number), taps, groups, -1)
        patches = jnp.moveaxis(patches, 2, 0).reshape(groups, len(number), -1)
        found = product(call, Padded(patches), Padded(matrices), transpose_b=True).data
        return found.swapaxes(0, 1).reshape(-1, outputs) + bias.data

    result = Layout(call.dtype, (count, outputs), (call.sizes[0] * height * width, outputs))
    tile = max(_TILE_ELEMENTS // (taps * channels), _SMALLEST_TILE)
    found = by_tiles(call, result, tile, outputs_of)
    return found.reshape(images, height, width, outputs).transpose(0, 3, 1, 2)


def _neighbours(at: jax.Array, size: int) -> list[tuple[jax.Array, jax.Array, jax.Array]]:
    """The two pixels around each position, whether the image has them, and their weights."""
    at = jnp.clip(at, -2, size + 1)
    before, share = jnp.floor(at).astype(jnp.int32), at - jnp.floor(at)
    both = (before, 1 - share), (before + 1, share)
    return [(pixel, (pixel >= 0) & (pixel < size), weight) for pixel, weight in both]
