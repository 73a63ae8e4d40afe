"""torchvision's detectors with random weights, and images and targets for them."""

from collections import OrderedDict

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

CLASSES = 3
MOST_DETECTIONS = 10
HEIGHT, WIDTH = 60, 70
_SIZES = {"min_size": 64, "max_size": 96}


class Backbone(nn.Module):
    """Two levels, with strides of 8 and 16."""

    out_channels = 64

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 64, 8, 8), nn.Conv2d(64, 64, 2, 2)

    def forward(self, images):
        fine = self.fine(images)
        return OrderedDict([("0", fine), ("1", self.coarse(fine.relu()))])


def _anchors(ratios=(0.5, 1.0, 2.0)):
    return AnchorGenerator(((16,), (32,)), (ratios,) * 2)


def _pool(size):
    return MultiScaleRoIAlign(["0", "1"], size, 2)


def _two_stage(kind, **options):
    return kind(
        Backbone(),
        CLASSES,
        rpn_anchor_generator=_anchors(),
        rpn_post_nms_top_n_test=30,
        rpn_post_nms_top_n_train=30,
        box_roi_pool=_pool(3),
        box_detections_per_img=MOST_DETECTIONS,
        **_SIZES,
        **options,
    )


def _one_stage(kind, anchors):
    return kind(
        Backbone(), CLASSES, anchor_generator=anchors, detections_per_img=MOST_DETECTIONS, **_SIZES
    )


SMALL = {
    "faster_rcnn": lambda: _two_stage(detection.FasterRCNN),
    "mask_rcnn": lambda: _two_stage(
        detection.MaskRCNN, mask_roi_pool=_pool(4), mask_head=nn.Conv2d(64, 256, 1)
    ),
    "keypoint_rcnn": lambda: _two_stage(
        detection.KeypointRCNN, keypoint_roi_pool=_pool(4), keypoint_head=nn.Conv2d(64, 512, 1)
    ),
    "retinanet": lambda: _one_stage(detection.RetinaNet, _anchors()),
    "fcos": lambda: _one_stage(detection.FCOS, _anchors((1.0,))),
    "ssd": lambda: detection.ssd.SSD(
        Backbone(),
        DefaultBoxGenerator([[2], [2]]),
        (64, 64),
        CLASSES,
        head=detection.ssd.SSDHead([64, 64], [4, 4], CLASSES),
        detections_per_img=MOST_DETECTIONS,
    ),
}


def published(name):
    """A model of `torchvision.models.detection`, at the least size that it takes."""
    options = {"num_classes": CLASSES, "weights_backbone": None}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 30, "rpn_post_nms_top_n_train": 30}
    limit = "box_detections_per_img" if "rcnn" in name else "detections_per_img"
    sizes = {} if name.startswith("ssd") else _SIZES
    return getattr(detection, name)(**options, **sizes, **{limit: MOST_DETECTIONS})


@torch.no_grad()
def with_distinct_scores(model):
    """The initial weights are so small that the order of the scores is down to rounding."""
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight, a=1.2)
    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum, norm.eps = 1.0, 0.1
    if norms:
        model(images(4))
    for name, layer in model.train().named_modules():
        if name.endswith("cls_logits") and isinstance(layer, nn.Conv2d):
            layer.bias.zero_()
    return model


def without_sampling(model):
    """Every proposal is in the sample, so nothing is left to chance."""
    for part in model.modules():
        if hasattr(part, "fg_bg_sampler"):
            part.fg_bg_sampler.batch_size_per_image = 10_000
    return model


@torch.no_grad()
def shift_scores(model, amount):
    """Changes a bias, so that the same program finds more or less."""
    if hasattr(model, "roi_heads"):
        model.roi_heads.box_predictor.cls_score.bias[1:] += amount
    elif hasattr(model.head.classification_head, "cls_logits"):
        model.head.classification_head.cls_logits.bias += amount
    else:
        for level in model.head.classification_head.module_list:
            *_, last = level.modules()
            last.bias.view(-1, CLASSES)[:, 1:] += amount


def images(count):
    return [torch.rand(3, HEIGHT, WIDTH) for _ in range(count)]


def target(boxes):
    corners = torch.rand(boxes, 2) * 30
    points = corners[:, None] + torch.rand(boxes, 17, 2) * 10
    return {
        "boxes": torch.cat([corners, corners + 10 + torch.rand(boxes, 2) * 20], 1),
        "labels": torch.randint(1, CLASSES, (boxes,)),
        "masks": (torch.rand(boxes, HEIGHT, WIDTH) > 0.5).byte(),
        "keypoints": torch.cat([points, torch.ones(boxes, 17, 1)], 2),
    }
