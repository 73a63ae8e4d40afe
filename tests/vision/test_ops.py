"""torchvision's own functions and modules, on run-time numbers of boxes."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch

import refimpl
from tests.harness import (
    assert_close,
    assert_matches_eager,
    assert_trains_like_eager,
    scattered,
    to_jax_args,
    torch_gradients,
)
from tests.lowerings import test_vision_ops as shared
from tests.lowerings import vision_references as loops
from tests.lowerings.poison import poisoned_padding

# The tests that `make test` runs against the loops run here against the real ops.
from tests.lowerings.test_vision_ops import *  # noqa: F403
from tests.lowerings.test_vision_ops import awkward_boxes, awkward_rois, random_boxes

ops = pytest.importorskip("torchvision.ops")


@pytest.mark.parametrize("name", [*shared.POOLS, "deform_conv2d"])
def test_the_reference_loops_are_torchvisions_ops(name, monkeypatch):
    function, args = shared.deform, shared.deform_operands()
    if name in shared.POOLS:
        function, args = shared.POOLS[name], (torch.randn(2, 12, 7, 9).relu(), awkward_rois())
    expected = torch_gradients(function, args)
    monkeypatch.setattr(shared, "tv", loops)
    torch.testing.assert_close(torch_gradients(function, args), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1000, 1001])
def test_the_reference_loops_suppress_as_torchvision_does(count):
    args = random_boxes(count) - 140, torch.randperm(count).float(), torch.arange(count) % 3, 0.3
    assert loops.batched_nms(*args).tolist() == ops.batched_nms(*args).tolist()
    args = *awkward_boxes(300), 0.3
    assert loops.nms(*args).tolist() == ops.nms(*args).tolist()


def test_batched_nms_compiles_once_at_a_large_capacity():
    def detect(boxes, scores, classes, keep):
        return ops.batched_nms(boxes[keep], scores[keep], classes[keep], 0.5)

    fast, count = refimpl.compile(detect), 40_000
    args = random_boxes(count, 800.0), torch.randperm(count).float(), torch.randint(90, [count])
    for live in (0, 625, 626, 1000, 1001, 5001, count):
        keep = scattered(live, count)
        assert torch.equal(fast(*args, keep), detect(*args, keep))
    assert fast.compilations == 1


@pytest.mark.parametrize("threshold", [-1.0, 0.0, 1.0, math.nan])
def test_nms_at_the_ends_of_the_thresholds(threshold):
    assert_matches_eager(lambda *both: ops.nms(*both, threshold), awkward_boxes(200))


def test_a_threshold_and_a_scale_may_change_between_calls():
    def detect(x, boxes, scores, threshold, scale):
        kept = ops.batched_nms(boxes, scores, scores > 0.5, threshold)
        return ops.roi_align(x, [boxes[kept]], 2, scale)

    fast, args = (
        refimpl.compile(detect),
        (torch.randn(1, 2, 9, 9), random_boxes(20), torch.rand(20)),
    )
    for numbers in ((0.1, 0.1), (0.3, 0.05), (0.05, 0.07)):
        torch.testing.assert_close(fast(*args, *numbers), detect(*args, *numbers))


def test_suppression_and_pooling_under_autocast():
    def detect(x, boxes, scores, keep):
        with torch.autocast("cpu"):
            kept = ops.batched_nms(boxes[keep], scores[keep], scores[keep] > 0.5, 0.3)
            return kept, ops.roi_align(x, [boxes[kept]], 2, 0.1)

    x, scores = torch.randn(1, 2, 9, 9).bfloat16(), torch.rand(50).bfloat16()
    args = x, random_boxes(50), scores, scattered(30, 50)
    torch.testing.assert_close(refimpl.compile(detect)(*args), detect(*args))


MODULES = {
    "align": lambda: ops.RoIAlign((3, 2), 0.3, 3),
    "align_adaptive": lambda: ops.RoIAlign((3, 2), 0.3, 0, aligned=True),
    "pool": lambda: ops.RoIPool((3, 2), 0.3),
    "ps_align_adaptive": lambda: ops.PSRoIAlign((3, 2), 0.3, 0),
    "ps_pool": lambda: ops.PSRoIPool((3, 2), 0.3),
}


@pytest.mark.parametrize("name", MODULES)
def test_lists_of_boxes_that_fill_several_tiles(name):
    """The boxes require a gradient, and get None. Some are empty, and some leave the image."""
    module, boxes = MODULES[name](), random_boxes(300) - 10
    boxes[::50, 2:] = boxes[::50, :2]
    x = torch.randn(2, 12, 30, 33, dtype=torch.float64)
    calls = [(x, boxes.double(), scattered(live, 300)) for live in (290, 0)]
    with poisoned_padding():
        assert_trains_like_eager(
            lambda x, boxes, keep: module(x, [boxes[keep], boxes[:2]]), *calls, tolerance=1e-6
        )


def test_roi_pool_passes_over_nan_and_gives_eagers_places():
    x = torch.randn(2, 3, 7, 9).round()
    x[:, 0, ::2], x[:, 1, :4], x[:, 2, 3] = math.nan, -math.inf, math.inf
    assert_matches_eager(lambda *both: shared.tv.roi_pool(*both, 0.5, 2, 3), (x, awkward_rois()))


@pytest.mark.parametrize(("groups", "offset_groups", "masked"), [(1, 1, False), (3, 2, True)])
def test_a_deformable_layer_trains_on_images_of_run_time_size(groups, offset_groups, masked):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fields = torch.nn.Conv2d(6, 27 * offset_groups, 3, padding=1)
            self.conv = ops.DeformConv2d(6, 9, 3, padding=1, groups=groups, bias=masked)

        def forward(self, x, images, rows):
            x = x[images][:, :, rows]
            offset, mask = (3 * self.fields(x)).split(18 * offset_groups, 1)
            return self.conv(x, offset, mask.sigmoid() if masked else None)

    x = torch.randn(3, 6, 60, 61, dtype=torch.float64)
    calls = [(x, scattered(live, 3), scattered(55, 60)) for live in (3, 1)]
    with poisoned_padding():
        assert_trains_like_eager(Layer().double(), *calls, tolerance=1e-6)


def test_multi_scale_pooling_has_eagers_gradients_under_to_jax():
    pooler = ops.MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=20, canonical_level=3)

    def loss(fine, coarse, boxes, keep):
        levels = {"fine": fine, "coarse": coarse}
        return pooler(levels, [boxes[keep], boxes[~keep][:3]], [(128, 128)] * 2).square().sum()

    maps, boxes = [torch.randn(2, 3, n, n, requires_grad=True) for n in (32, 16)], random_boxes(40)
    loss(*maps, boxes, scattered(9, 40))
    net = refimpl.to_jax(loss, (*maps, boxes, scattered(9, 40)))
    gradients = jax.jit(jax.grad(lambda *x: net.apply(net.params, net.buffers, *x)[0], (0, 1)))
    for live in (0, 25, 40):
        args = *maps, boxes, scattered(live, 40)
        assert_close(gradients(*to_jax_args(args)), torch.autograd.grad(loss(*args), maps))


def test_examples_take_turns_under_vmap():
    def detect(x, boxes, scores):
        return ops.roi_pool(x, [boxes[ops.nms(boxes, scores, 0.1)]], 2, 0.1).sum(0)

    examples = [(torch.randn(1, 2, 9, 9), random_boxes(20), torch.rand(20)) for _ in range(3)]
    net = refimpl.to_jax(detect, examples[0])
    batch = map(jnp.stack, zip(*to_jax_args(examples), strict=True))
    found = jax.vmap(lambda *args: net.apply(net.params, net.buffers, *args)[0])(*batch)
    assert_close(found, torch.stack([detect(*args) for args in examples]))


HELPERS = {
    **{
        name: getattr(ops, name)
        for name in ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")
    },
    **{
        name: lambda a, b, name=name: getattr(ops, name)(a, b, reduction="mean")
        for name in ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")
    },
    "box_area": lambda a, b: ops.box_area(a),
    "box_convert": lambda a, b: ops.box_convert(
        ops.box_convert(a, "xyxy", "cxcywh"), "cxcywh", "xywh"
    ),
    "clip_boxes_to_image": lambda a, b: ops.clip_boxes_to_image(a, (60, 70)),
    "remove_small_boxes": lambda a, b: a[ops.remove_small_boxes(a, 15)],
    "sigmoid_focal_loss": lambda a, b: ops.sigmoid_focal_loss(a / 50, b / 150, reduction="sum"),
}


@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_helpers_train_like_eager(helper):
    calls = [(random_boxes(8), random_boxes(8), scattered(live, 8)) for live in (5, 0, 1, 8)]
    with poisoned_padding():
        assert_trains_like_eager(lambda a, b, keep: helper(a[keep], b[keep]), *calls)


def test_masks_to_boxes():
    masks = torch.rand(5, 6, 7) < 0.2
    calls = [(masks, scattered(live, 5)) for live in (3, 0, 1, 5)]
    assert_trains_like_eager(lambda masks, keep: ops.masks_to_boxes(masks[keep]), *calls)


LATE_IMPORT = """
import sys, torch, refimpl
refimpl.compile(torch.neg)(torch.ones(1))
assert "torchvision" not in sys.modules

def detect(boxes, scores):
    from torchvision.ops import nms
    return nms(boxes[scores > 0], scores[scores > 0], 0.5)

args = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [7, 7, 9, 9]]), torch.tensor([1.0, 3, 2])
assert torch.equal(refimpl.compile(detect)(*args), detect(*args))
"""


def test_torchvision_may_be_imported_last_and_by_the_model_itself():
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True)
