"""The shapes of torchvision's ops, and what its kernels check. They stay whole in a graph."""

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.registry import shape_rule_by_name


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
    _check_dtypes("pooling over boxes", (torch.float16, torch.float32, torch.float64), x, rois)
    return x.new_empty(rois.shape[0], x.shape[1], height, width)


def _check_dtypes(
    name: str, allowed: tuple[torch.dtype, ...], first: Tensor, *rest: Tensor
) -> None:
    check(first.dtype in allowed, f"{name} is not implemented for {first.dtype}")
    for x in rest:
        check(x.dtype == first.dtype, f"{name} needs one dtype, not {first.dtype} and {x.dtype}")
