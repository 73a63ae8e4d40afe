"""torchvision's `batched_nms`, as one path for any number of boxes and of classes.

With few boxes, eager moves each class far from the others and suppresses once. With many, it
suppresses each class where it is. The two round differently, so both are kept, chosen by a `where`.
"""

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.detection import nms_shape
from refimpl.decomps.registry import shape_rule, transcribes

# Up to so many coordinates, eager moves the classes apart.
_FEW_ON_A_CPU, _FEW_ELSEWHERE = 4_000, 100_000

_LIBRARY = torch.library.Library("refimpl", "FRAGMENT")
_LIBRARY.define(
    "nms_by_class(Tensor boxes, Tensor scores, Tensor classes, float iou_threshold) -> Tensor"
)
nms_by_class = torch.ops.refimpl.nms_by_class.default


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    if known(boxes.numel() == 0):
        return torch.empty(0, dtype=torch.int64, device=boxes.device)
    check(idxs.ndim == 1, f"batched_nms: idxs must have 1 dimension, and has {idxs.ndim}")
    check(idxs.shape[0] == boxes.shape[0], "batched_nms: the numbers of boxes and of idxs differ")
    most = _FEW_ON_A_CPU if boxes.device.type == "cpu" else _FEW_ELSEWHERE
    are_few = idxs.new_full((), boxes.numel(), dtype=torch.int32) <= most
    largest = torch.cat([boxes.detach().amax(1), boxes.new_full([1], -torch.inf)]).amax()
    offsets = torch.where(are_few, idxs.to(boxes.dtype) * (largest + 1), 0)
    # This changes no value. It keeps a compiler from fusing the product with the sum.
    offsets = torch.where(offsets.isnan(), torch.nan, offsets)
    boxes = boxes + offsets[:, None]
    if known(boxes.numel() <= most):
        return torch.ops.torchvision.nms(boxes, scores, iou_threshold)
    if torch.is_autocast_enabled(boxes.device.type):
        boxes, scores = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (boxes, scores))
    return nms_by_class(boxes, scores, idxs.masked_fill(are_few, 0), iou_threshold)


@shape_rule(nms_by_class)
def nms_by_class_shape(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float
) -> Tensor:
    return nms_shape(boxes, scores, iou_threshold)


@transcribes(nms_by_class)
def class_after_class(
    boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float
) -> Tensor:
    """Loops inside the graph, so it never asks how many classes there are."""

    def goes_on(pending: Tensor, kept: Tensor, *operands: Tensor) -> Tensor:
        return pending.any()

    def step(
        pending: Tensor, kept: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_member = classes == classes[pending.int().argmax(0, keepdim=True)]
        members = is_member.nonzero()[:, 0]
        chosen = torch.ops.torchvision.nms(boxes[members], scores[members], iou_threshold)
        return pending & ~is_member, kept.index_fill(0, members[chosen], True)

    pending, operands = classes == classes, (boxes.detach(), scores.detach(), classes)
    start = pending, torch.zeros_like(pending)
    _, kept = torch.ops.higher_order.while_loop(goes_on, step, start, operands)
    places = kept.nonzero()[:, 0]
    return places[scores[places].argsort(descending=True, stable=True)]


_LIBRARY.impl("nms_by_class", class_after_class, "CompositeExplicitAutograd")
