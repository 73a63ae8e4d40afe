import random

import jax
import pytest
import torch
from torchvision.models import detection, list_models

import refimpl
from tests.harness import assert_close, to_jax_args
from tests.vision import detectors
from tests.vision.detectors import MOST_DETECTIONS, SMALL, images, shift_scores, target

PUBLISHED = [pytest.param(name, marks=pytest.mark.sweep) for name in list_models(detection)]
# With random weights, float32's rounding moves these models' boxes by 0.01 of a pixel or more, and
# changes which are kept. Eager with oneDNN and eager without it differ by more than the tolerance.
ILL_CONDITIONED = [name for name in list_models(detection) if "rcnn_resnet50" in name]


def build(name):
    torch.manual_seed(0)
    model = SMALL[name]() if name in SMALL else detectors.published(name)
    return detectors.with_distinct_scores(model)


@pytest.mark.parametrize("name", [*SMALL, *PUBLISHED])
def test_inference_matches_eager_whatever_is_found(name):
    dtype = torch.float64 if name in ILL_CONDITIONED else torch.float32
    model = build(name).eval().to(dtype)
    fast, counts = refimpl.compile(model), set()
    for shift in (0, -40, 37, -1, -1, 5):
        shift_scores(model, shift)
        batch = [x.to(dtype) for x in images(2)]
        with torch.no_grad():
            found, expected = fast(batch), model(batch)
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-4)
        counts |= {len(each["boxes"]) for each in expected}
    assert {0, MOST_DETECTIONS} <= counts
    assert fast.compilations <= 3


@pytest.mark.sweep
@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_a_deep_backbone_is_as_accurate_as_eagers_in_float32(name):
    backbone, batch = build(name).eval().backbone, torch.rand(2, 3, 64, 96)
    with torch.no_grad():
        found, eagers = refimpl.compile(backbone)(batch), backbone(batch)
        for level, exact in backbone.double()(batch.double()).items():
            assert (found[level] - exact).norm() <= 2 * (eagers[level] - exact).norm()


@pytest.mark.parametrize("name", [*SMALL, *PUBLISHED])
def test_training_matches_eager_on_any_number_of_boxes(name):
    # In a deep backbone some ReLU's input rounds across zero, and a MobileNet has biases that the
    # next batch norm cancels, whose gradients are all rounding.
    dtype = torch.float32 if name in SMALL else torch.float64
    model = detectors.without_sampling(build(name)).to(dtype)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    fast, draw = refimpl.compile(model), random.Random(0)
    counts = [[draw.randrange(8) for _ in range(3)] for _ in range(17)]
    for boxes in [*counts, (0, 0, 0), (1, 20, 0), (24, 2, 1)]:
        batch = jax.tree.map(
            lambda x: x.to(dtype) if x.is_floating_point() else x,
            (images(3), list(map(target, boxes))),
        )
        losses = fast(*batch), model(*batch)
        torch.testing.assert_close(*losses, atol=1e-5, rtol=1e-4)
        found, expected = (
            torch.autograd.grad(sum(each.values()), weights, allow_unused=True) for each in losses
        )
        assert [x is None for x in found] == [x is None for x in expected]
        for mine, eagers in zip(found, expected, strict=True):
            if eagers is not None:
                assert (mine - eagers).norm() <= 1e-2 * eagers.norm() + 1e-6
    assert fast.compilations <= 5


@pytest.mark.parametrize("name", ["retinanet", "faster_rcnn", "mask_rcnn"])
def test_it_runs_from_jax_and_lowers_for_a_tpu(name):
    model, batch = build(name).eval(), images(1)
    net = refimpl.to_jax(model, (batch,))
    operands = net.params, net.buffers, *to_jax_args((batch,))
    found, effects = jax.jit(net.apply)(*operands)
    effects.check()
    with torch.no_grad():
        expected = [sorted(each.items()) for each in model(batch)]
    assert_close(found, [x for each in expected for _, x in each], tolerance=2e-3)
    assert jax.export.export(jax.jit(net.apply), platforms=["tpu"])(*operands).platforms == ("tpu",)


def test_a_degenerate_box_gives_the_models_own_error():
    model, bad = build("retinanet"), target(2)
    bad["boxes"][1, 2] = 0
    with pytest.raises(AssertionError, match="positive height and width"):
        refimpl.compile(model)(images(1), [bad])
