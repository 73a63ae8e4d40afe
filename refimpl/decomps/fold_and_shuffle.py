"""Ops that cut an image into patches, put it together again, or shuffle its channels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import Size, check_nonempty, per_dimension, positions
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten
Ints = Sequence[int]


def _patch_indices(like: Tensor, image: Sequence[Size], *settings: Ints) -> list[Tensor]:
    """Rows and columns in the padded image, which broadcast to (*kernel, *grid of patches)."""
    tables = []
    for size, width, gap, pad, step in zip(
        image, *(per_dimension(each, 2) for each in settings), strict=True
    ):
        check(
            min(width, gap, step) > 0, "fold, unfold: kernel, dilation and stride must be positive"
        )
        check(pad >= 0, "fold, unfold: the padding can't be negative")
        slack = size + 2 * pad - gap * (width - 1) - 1
        check(slack >= 0, "fold, unfold: the kernel is larger than the padded image")
        starts = positions(slack // step + 1, like) * step
        tables.append(positions(width, like).unsqueeze(1) * gap + starts)
    rows, columns = tables
    return [rows.unsqueeze(1).unsqueeze(3), columns.unsqueeze(0).unsqueeze(2)]


@transcribes(aten.im2col)
def im2col(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    check(x.ndim in (3, 4), "unfold: expected 3 or 4 dimensions")
    check_nonempty(x.shape[-3:], "unfold: only the batch dimension may be empty")
    indices = _patch_indices(x, x.shape[-2:], kernel, dilation, padding, stride)
    top, left = per_dimension(padding, 2)
    padded = aten.constant_pad_nd(x, [left, left, top, top])
    patches = aten.index(padded, [None] * (x.ndim - 2) + indices)
    *batch, channels, height, width, rows, columns = patches.shape
    return patches.reshape(*batch, channels * height * width, rows * columns)


@transcribes(aten.col2im)
def col2im(
    x: Tensor, image: Sequence[Size], kernel: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Tensor:
    check(x.ndim in (2, 3), "fold: expected 2 or 3 dimensions")
    check_nonempty(x.shape[-2:], "fold: only the batch dimension may be empty")
    rows, columns = _patch_indices(x, image, kernel, dilation, padding, stride)
    height, width = per_dimension(kernel, 2)
    grid = [rows.shape[2], columns.shape[3]]
    check(x.shape[-2] % (height * width) == 0, "fold: the kernel doesn't divide the channels")
    check(x.shape[-1] == grid[0] * grid[1], "fold: the number of patches doesn't fit the output")
    leading = [*x.shape[:-2], x.shape[-2] // (height * width)]
    top, left = per_dimension(padding, 2)
    padded = aten.index_put(
        x.new_zeros([*leading, image[0] + 2 * top, image[1] + 2 * left]),
        [None] * len(leading) + [rows, columns],
        x.reshape([*leading, height, width, *grid]),
        True,
    )
    return aten.constant_pad_nd(padded, [-left, -left, -top, -top])


def _permute_last(x: Tensor, split: list[Size], order: Ints, merged: list[Size]) -> Tensor:
    """Splits the last three dimensions, reorders the pieces, and merges them into a new tensor."""
    batch = list(x.shape[:-3])
    pieces = x.reshape(batch + split).permute(*range(len(batch)), *(len(batch) + d for d in order))
    return pieces.clone(memory_format=torch.contiguous_format).reshape(batch + merged)


@transcribes(aten.pixel_shuffle)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    check(x.ndim >= 3 and factor > 0, "pixel_shuffle: expected an image and a positive factor")
    check(
        x.shape[-3] % factor**2 == 0, "pixel_shuffle: the factor squared must divide the channels"
    )
    channels, height, width = x.shape[-3] // factor**2, x.shape[-2], x.shape[-1]
    split = [channels, factor, factor, height, width]
    return _permute_last(x, split, [0, 3, 1, 4, 2], [channels, height * factor, width * factor])


@transcribes(aten.pixel_unshuffle)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    check(x.ndim >= 3 and factor > 0, "pixel_unshuffle: expected an image and a positive factor")
    for size in x.shape[-2:]:
        check(size % factor == 0, "pixel_unshuffle: the factor must divide the height and width")
    channels, height, width = x.shape[-3], x.shape[-2] // factor, x.shape[-1] // factor
    split = [channels, height, factor, width, factor]
    return _permute_last(x, split, [0, 2, 4, 1, 3], [channels * factor**2, height, width])


@transcribes(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """Has no shortcut for an empty input."""
    check(x.ndim > 2 and groups > 0, "channel_shuffle: expected an image and positive groups")
    channels = x.shape[1]
    check(channels % groups == 0, "channel_shuffle: groups must divide the channels")
    channel = positions(channels, x)
    return x.index_select(1, channel % groups * (channels // groups) + channel // groups)
