"""The shapes of torchvision's ops, and what its kernels check. They stay whole in a graph."""

import torch
from torch import Tensor

from refimpl.decomps.checks import Condition, check
from refimpl.decomps.registry import shape_rule_by_name

_FLOATS = torch.float16, torch.float32, torch.float64


@shape_rule_by_name("torchvision::nms")
def nms_shape(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    check(boxes.ndim == 2, f"nms: boxes must have 2 dimensions, and has {boxes.ndim}")
    check(boxes.shape[1] == 4, "nms: each box must have 4 coordinates")
    check(scores.ndim == 1, f"nms: scores must have 1 dimension, and has {scores.ndim}")
    check(boxes.shape[0] == scores.shape[0], "nms: the numbers of boxes and of scores differ")
    _check_dtypes("nms", (torch.float32, torch.float64), boxes, scores)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@shape_rule_by_name("torchvision::roi_align")
def roi_align_shape(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, *sampling: int
) -> Tensor:
    check(x.ndim == 4, f"pooling over boxes needs an input of 4 dimensions, not {x.ndim}")
    check(rois.ndim == 2, f"rois must have 2 dimensions, and has {rois.ndim}")
    check(rois.shape[1] == 5, "each of the rois must be an image's index and 4 coordinates")
    _check_dtypes("pooling over boxes", _FLOATS, x, rois)
    return x.new_empty(rois.shape[0], x.shape[1], height, width)


@shape_rule_by_name("torchvision::roi_pool")
def roi_pool_shape(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int
) -> tuple[Tensor, Tensor]:
    pooled = roi_align_shape(x, rois, scale, height, width)
    return pooled, pooled.new_empty(pooled.shape, dtype=torch.int32)


@shape_rule_by_name("torchvision::ps_roi_align", "torchvision::ps_roi_pool")
def position_sensitive_shape(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, *sampling: int
) -> tuple[Tensor, Tensor]:
    count, channels, _, _ = roi_align_shape(x, rois, scale, height, width).shape
    check(channels % (height * width) == 0, "the channels must be a multiple of the number of bins")
    shape = count, channels // (height * width), height, width
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


@shape_rule_by_name("torchvision::deform_conv2d")
def deform_conv2d_shape(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    strides, pads, dilations = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, use_mask = settings[6:]

    def require(condition: Condition, what: str) -> None:
        check(condition, f"deform_conv2d: {what}")

    fields = {"offset": (offset, 2)} | ({"mask": (mask, 1)} if use_mask else {})
    tensors = x, weight, *(field for field, _ in fields.values())
    require(all(each.ndim == 4 for each in tensors), "each operand but the bias needs 4 dimensions")
    _check_dtypes("deform_conv2d", _FLOATS, *tensors)
    require(min(*strides, *dilations) > 0, "the stride and the dilation must be positive")
    require(min(pads) >= 0, "the padding must not be negative")
    outputs, inputs, *kernel = weight.shape
    require(inputs * groups == x.shape[1], "the weight's input channels don't fit the input's")
    require(outputs % groups == 0, "the groups must divide the output channels")
    require(x.shape[1] % offset_groups == 0, "the offset groups must divide the input channels")
    require(bias.numel() == outputs, "the bias needs an element for each output channel")
    each_side = zip(x.shape[2:], kernel, strides, pads, dilations, strict=True)
    sides = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in each_side]
    for side in sides:
        require(side > 0, "the kernel is larger than the padded input")
    for name, (field, each) in fields.items():
        wanted = x.shape[0], each * offset_groups * kernel[0] * kernel[1], *sides
        for dim, size in enumerate(wanted):
            require(field.shape[dim] == size, f"the {name} has the wrong size in dimension {dim}")
    return x.new_empty(x.shape[0], outputs, *offset.shape[2:])


def _check_dtypes(
    name: str, allowed: tuple[torch.dtype, ...], first: Tensor, *rest: Tensor
) -> None:
    check(first.dtype in allowed, f"{name} is not implemented for {first.dtype}")
    for x in rest:
        check(x.dtype == first.dtype, f"{name} needs one dtype, not {first.dtype} and {x.dtype}")
