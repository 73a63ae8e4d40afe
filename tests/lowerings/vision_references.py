"""torchvision's ops as short loops. tests/vision/test_ops.py holds them against the real ones."""

import math
import sys
from contextlib import contextmanager
from itertools import product
from types import ModuleType
from unittest import mock

import torch
from torch.library import _scoped_library

from refimpl.lowerings.registry import BUILT_IN, LOWERINGS


def nms(boxes, scores, threshold):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in scores.argsort(descending=True, stable=True).tolist():
        sides = boxes[kept, 2:].minimum(boxes[i, 2:]) - boxes[kept, :2].maximum(boxes[i, :2])
        shared = sides.clamp(min=0).prod(1)
        if not ((shared / (areas[kept] + areas[i] - shared)).double() > threshold).any():
            kept.append(i)
    return torch.tensor(kept, dtype=torch.int64)


def batched_nms(boxes, scores, idxs, iou_threshold):
    if boxes.numel() <= 4000:
        apart = boxes + (idxs * (boxes.max() + 1))[:, None] if len(boxes) else boxes
        return nms(apart, scores, iou_threshold)
    groups = [(idxs == each).nonzero()[:, 0] for each in idxs.unique()]
    kept = torch.cat([x[nms(boxes[x], scores[x], iou_threshold)] for x in groups]).sort().values
    return kept[scores[kept].argsort(descending=True, stable=True)]


def _sample(image, y, x):
    """Bilinear, with zeros all around the image."""
    rows, columns = (torch.arange(size) for size in image.shape[1:])
    return (image * _tent(y, rows)[:, None] * _tent(x, columns)).sum((1, 2))


def _tent(at, pixels):
    before = math.floor(at.item())
    return (pixels == before) * (1 - (at - before)) + (pixels == before + 1) * (at - before)


def _each_bin(x, rois, scale, height, width, pool, by_position):
    """`pool(image, low, high, place)` gives the channels of one bin. Corners are (y, x)."""
    kinds = height * width if by_position else 1
    result = x.new_zeros(len(rois), x.shape[1] // kinds, height, width) + x[:0].sum()
    for (k, roi), i, j in product(enumerate(rois.detach()), range(height), range(width)):
        image = x[int(roi[0]), (i * width + j) % kinds :: kinds]
        result[k, :, i, j] = pool(
            image, roi[[2, 1]] * scale, roi[[4, 3]] * scale, torch.tensor([i, j])
        )
    return result


def roi_align(x, rois, scale, height, width, ratio, aligned, by_position=False):
    def pool(image, low, high, place):
        low, high, size = low - 0.5 * aligned, high - 0.5 * aligned, torch.tensor(image.shape[1:])
        step = (high - low if aligned else (high - low).clamp(min=1)) / torch.tensor(
            [height, width]
        )
        grid, total = torch.full([2], ratio) if ratio > 0 else step.ceil().int(), 0 * image[:, 0, 0]
        for sample in product(*map(range, grid)):
            at = low + place * step + (torch.tensor(sample) + 0.5) * step / grid
            if ((at >= -1) & (at <= size)).all():
                total = total + _sample(image, *at.clamp(min=0).minimum(size - 1)) / grid.prod()
        return total + (math.nan if by_position and grid.prod() == 0 else 0)

    return _each_bin(x, rois, scale, height, width, pool, by_position)


def _pixels_of_bin(image, low, high, place, bins, inclusive):
    low, high = ((x.abs() + 0.5).floor() * x.sign() for x in (low, high))
    step = (high - low + inclusive).clamp(min=1) / torch.tensor(bins)
    top, left = ((place * step).floor() + low).clamp(min=0).int()
    bottom, right = (((place + 1) * step).ceil() + low).clamp(min=0).int()
    return image[:, top:bottom, left:right].flatten(1)


def roi_pool(x, rois, scale, height, width):
    def pool(*given):
        pixels = _pixels_of_bin(*given, (height, width), inclusive=True)
        return pixels.max(1).values if pixels.numel() else 0

    return _with_second(_each_bin(x, rois, scale, height, width, pool, by_position=False))


def ps_roi_align(x, rois, scale, height, width, ratio):
    return _with_second(roi_align(x, rois, scale, height, width, ratio, True, by_position=True))


def ps_roi_pool(x, rois, scale, height, width):
    def pool(*given):
        pixels = _pixels_of_bin(*given, (height, width), inclusive=False)
        return pixels.mean(1) if pixels.numel() else 0

    # The values leave out the last row and column, and the gradient doesn't.
    values, slopes = (
        _each_bin(each, rois, scale, height, width, pool, by_position=True)
        for each in (x.detach()[..., :-1, :-1], x)
    )
    return _with_second(values + (slopes - slopes.detach()))


def _with_second(pooled):
    """The second result serves torchvision's own backward pass, and its functions drop it."""
    return pooled, torch.zeros(pooled.shape, dtype=torch.int32)


def deform_conv2d(x, weight, offset, mask, bias, *settings):
    strides, pads, dilations = (torch.tensor(settings[i : i + 2]) for i in (0, 2, 4))
    groups, offset_groups, use_mask = settings[6:]
    size, kernel = offset.shape[2:], weight.shape[2:]
    patches = x.new_zeros(len(x), offset_groups, x.shape[1] // offset_groups, *kernel, *size)
    offset = offset.unflatten(1, (offset_groups, *kernel, 2))
    for n, g, i, j, y, z in product(*map(range, (len(x), offset_groups, *kernel, *size))):
        at = torch.tensor([y, z]) * strides - pads + torch.tensor([i, j]) * dilations
        image = x[n].chunk(offset_groups)[g]
        patches[n, g, :, i, j, y, z] = _sample(image, *(at + offset[n, g, i, j, :, y, z]))
    if use_mask:
        patches = patches * mask.unflatten(1, (offset_groups, 1, *kernel))
    patches = patches.flatten(1, 4).unflatten(1, (groups, -1))
    matrices = weight.flatten(1).unflatten(0, (groups, -1))
    return torch.einsum("ngkyx,gok->ngoyx", patches, matrices).flatten(1, 2) + bias[:, None, None]


_POOLING = (
    "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
)
SCHEMAS = {
    nms: "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    roi_align: f"({_POOLING}, int sampling_ratio, bool aligned) -> Tensor",
    roi_pool: f"({_POOLING}) -> (Tensor, Tensor)",
    ps_roi_align: f"({_POOLING}, int sampling_ratio) -> (Tensor, Tensor)",
    ps_roi_pool: f"({_POOLING}) -> (Tensor, Tensor)",
    deform_conv2d: "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, "
    "SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, "
    "SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor",
}


@contextmanager
def standing_in():
    """Defines the ops under torchvision's names, and gives its module of box functions."""
    module = ModuleType("torchvision.ops.boxes")
    module.batched_nms = batched_nms
    with (
        _scoped_library("torchvision", "FRAGMENT") as library,
        mock.patch.dict(LOWERINGS),
        mock.patch.dict(BUILT_IN),
        mock.patch.object(batched_nms, "__module__", module.__name__),
    ):
        for loop, schema in SCHEMAS.items():
            library.define(loop.__name__ + schema)
            for key in ("CPU", "AutogradCPU"):
                library.impl(loop.__name__, loop, key)
        sys.modules[module.__name__] = module
        try:
            yield module
        finally:
            del sys.modules[module.__name__]
