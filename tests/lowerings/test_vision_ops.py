"""torchvision's ops on run-time numbers of boxes: the real ones if installed, or else loops."""

import importlib.util
import io
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import torch

import refimpl
from tests.harness import (
    assert_close,
    assert_matches_eager,
    assert_trains_like_eager,
    first,
    scattered,
    to_jax_args,
)
from tests.lowerings.poison import poisoned_padding
from tests.lowerings.vision_references import standing_in

tv = torch.ops.torchvision
IS_INSTALLED = importlib.util.find_spec("torchvision") is not None
# `make test` has no time for these, and `make test-vision` has.
sweep = pytest.mark.sweep if not IS_INSTALLED else pytest.mark.usefixtures("box_ops")


@pytest.fixture(scope="module", autouse=True)
def box_ops():
    if IS_INSTALLED:
        yield importlib.import_module("torchvision.ops.boxes")
    else:
        with standing_in() as module:
            yield module


def random_boxes(count, extent=100.0):
    corner = torch.rand(count, 2) * extent
    return torch.cat([corner, corner + torch.rand(count, 2) * extent / 2], 1)


def awkward_boxes(count):
    """Tied and NaN scores. Boxes that repeat, are empty, inside out, infinite or NaN."""
    boxes, scores = random_boxes(count), torch.rand(count).round(decimals=1)
    boxes[::7], boxes[1::23, 2], boxes[2::29] = boxes[::7].round(), 0, 5
    boxes[3::31, 1], boxes[4::37, 3], boxes[5::11] = math.nan, math.inf, boxes[5].clone()
    scores[::41], scores[1::43], scores[2::47] = math.nan, -math.inf, -0.0
    return boxes, scores


def awkward_rois():
    """For 2 images of 7 x 9 pixels at a scale of a half: inside, across, outside, empty, halves."""
    rows = [[1, 1.3, 2.1, 12.4, 9.7], [0, -5, -4, 22, 17], [1, 30, 30, 34, 35], [0, 4, 4, 4, 4]]
    return torch.tensor([*rows, [0, 1, 5, 17, 13], [1, -3, -1, 2, 3]])


POOLS = {
    "roi_align": lambda x, rois: tv.roi_align(x, rois, 0.5, 2, 3, 2, False),
    "roi_align_adaptive": lambda x, rois: tv.roi_align(x, rois, 0.5, 2, 3, -1, True),
    "roi_pool": lambda x, rois: tv.roi_pool(x, rois, 0.5, 2, 3)[0],
    "ps_roi_align": lambda x, rois: tv.ps_roi_align(x, rois, 0.5, 2, 3, 1)[0],
    "ps_roi_pool": lambda x, rois: tv.ps_roi_pool(x, rois, 0.5, 2, 3)[0],
}


def deform(x, weight, offset, mask, bias):
    return tv.deform_conv2d(x, weight, offset, mask, bias, 2, 1, 1, 0, 1, 2, 2, 3, True)


def deform_operands():
    """Half the offsets are whole, where the slope has two sides."""
    offset = torch.randn(3, 24, 2, 2)
    offset[..., 0] = offset[..., 0].round()
    x, weight = torch.randn(3, 6, 3, 4), torch.randn(4, 3, 2, 2)
    return x, weight, offset, torch.rand(3, 12, 2, 2), torch.randn(4)


def kept_images(x, weight, offset, mask, bias, keep):
    return deform(x[keep], weight, offset[keep], mask[keep], bias)


def suppress(boxes, scores, keep):
    return tv.nms(boxes[keep], scores[keep], 0.3)


def test_nms_keeps_eagers_boxes_in_eagers_order():
    calls = [(*awkward_boxes(300), scattered(live, 300)) for live in (200, 0, 1, 128, 300)]
    with poisoned_padding():
        assert_matches_eager(suppress, *calls)


@sweep
def test_nms_of_a_chain_in_which_each_box_frees_the_next_but_one():
    left = torch.arange(300.0)
    boxes = torch.stack([left, 0 * left, left + 2, 0 * left + 1], 1)
    assert_matches_eager(suppress, (boxes, -left, first(299, of=300)))


@sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_rounds_as_eager_does_at_the_threshold(dtype):
    """Each pair overlaps by a third, give or take a rounding. A float32's third is too large."""
    width, height = torch.rand(2, 128, dtype=dtype) + 0.5
    top = 2 * torch.arange(128, dtype=dtype)
    pairs = [torch.stack([i * width, top, (i + 2) * width, top + height], 1) for i in range(2)]
    boxes, scores = torch.cat(pairs), torch.rand(256, dtype=dtype)
    expected = tv.nms(boxes, scores, 1 / 3)
    assert 128 < len(expected) < 256
    # The tests' XLA doesn't optimise, and so would never fuse a product with a sum.
    with jax.enable_x64(dtype == torch.float64):
        net = refimpl.to_jax(lambda *both: tv.nms(*both, 1 / 3), (boxes, scores))
        run = jax.jit(net.apply, compiler_options={"xla_backend_optimization_level": 3})
        found, _ = run(net.params, net.buffers, *to_jax_args((boxes, scores)))
    assert found.unpad().tolist() == expected.tolist()


def test_batched_nms_takes_one_path_for_any_boxes_and_classes(box_ops):
    batched_nms = box_ops.batched_nms

    def detect(boxes, scores, classes, keep):
        return batched_nms(boxes[keep], scores[keep], classes[keep], iou_threshold=0.3)

    # Moved apart, boxes this far below zero meet those of other classes.
    boxes, scores = random_boxes(1100) - 140, torch.randperm(1100).float()
    cases = (1001, 5), (1000, 5), (0, 5), (1, 1), (1100, 1), (1100, 300)
    calls = [(boxes, scores, torch.randint(n, [1100]), scattered(live, 1100)) for live, n in cases]
    # With more boxes, eager leaves the order of equal scores to an unstable sort.
    calls.append((boxes, scores // 50, *calls[1][2:]))
    with poisoned_padding():
        assert_matches_eager(detect, *calls)


def test_batched_nms_is_its_own_on_other_threads_and_after_a_trace(box_ops):
    args = random_boxes(9), torch.rand(9), torch.arange(9) % 2, 0.1
    code, expected = box_ops.batched_nms.__code__, box_ops.batched_nms(*args).tolist()

    def fails(x):
        with ThreadPoolExecutor() as pool:
            raise KeyError(pool.submit(lambda: box_ops.batched_nms(*args).tolist()).result())

    with pytest.raises(KeyError) as raised:
        refimpl.trace(fails, (args[1],))
    assert raised.value.args == (expected,)
    assert box_ops.batched_nms.__code__ is code


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_pooling_over_boxes_trains_like_eager(pool):
    x, rois = torch.randn(2, 12, 7, 9).relu(), awkward_rois()
    calls = [(x, rois, first(live, of=6)) for live in (6, 0, 1)]
    with poisoned_padding():
        assert_trains_like_eager(lambda x, rois, keep: pool(x, rois[keep].detach()), *calls)


@sweep
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_pooling_over_images_of_run_time_size(pool):
    def cropped(x, rois, images, rows, columns):
        return pool(x[images][:, :, rows][..., columns], rois.detach())

    masks = scattered(2, 3), scattered(5, 7), scattered(6, 9)
    with poisoned_padding():
        assert_trains_like_eager(cropped, (torch.randn(3, 12, 7, 9), awkward_rois(), *masks))


def test_deform_conv2d_trains_like_eager():
    calls = [(*deform_operands(), scattered(live, 3)) for live in (2, 1)]
    with poisoned_padding():
        assert_trains_like_eager(kept_images, *calls)


@sweep
def test_a_box_that_is_inside_out_along_one_axis_has_no_adaptive_grid():
    """Eager fails to allocate a negative number of samples."""
    rois = awkward_rois()
    rois[3, 3:] = torch.tensor([-9.0, 20])
    with pytest.raises(refimpl.CheckError, match="negative width or height"):
        refimpl.compile(POOLS["roi_align_adaptive"])(torch.randn(2, 3, 7, 9), rois)


@sweep
@pytest.mark.parametrize("image", [-1.0, 2.0, math.nan])
def test_a_box_in_no_image_is_an_error(image):
    rois = awkward_rois()
    rois[3, 0] = image
    with pytest.raises(refimpl.CheckError, match="index of one of the 2 images"):
        refimpl.compile(POOLS["roi_align"])(torch.randn(2, 3, 7, 9), rois)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tv.nms(x[0, 0], x[0, 0, 0], 0.5), "4 coordinates"),
        (lambda x: tv.nms(x[0, 0, :, :4], x[0, 0, 0], 0.5), "boxes and of scores differ"),
        (lambda x: tv.nms(x[0, 0, :, :4], x[0, 0, :, 0].double(), 0.5), "one dtype"),
        (lambda x: POOLS["roi_pool"](x, x[0, 0]), "an image's index and 4 coordinates"),
        (lambda x: POOLS["ps_roi_pool"](x, x[0, 0, :, :5]), "multiple of the number of bins"),
        (lambda x: deform(x, x, x, x, x), "input channels don't fit"),
    ],
)
def test_bad_operands_are_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        refimpl.trace(call, (torch.randn(2, 4, 7, 9),))


def detector(box_ops):
    def detect(x, boxes, scores, classes):
        likely = scores > 0.5
        boxes, scores = boxes[likely], scores[likely]
        chosen = box_ops.batched_nms(boxes, scores, classes[likely], 0.3)
        rois = torch.nn.functional.pad(boxes[chosen[:2]], (1, 0))
        return chosen, POOLS["roi_align_adaptive"](x, rois)

    x, boxes, classes = torch.randn(1, 2, 7, 9), random_boxes(1010, 12), torch.arange(1010) % 3
    return detect, [
        (x, boxes, torch.rand(1010) / 2 + scattered(n, 1010), classes) for n in (9, 0, 1005)
    ]


@sweep
def test_a_traced_program_saves_and_loads(box_ops):
    detect, calls = detector(box_ops)
    torch.export.save(refimpl.trace(detect, calls[0]), file := io.BytesIO())
    program = torch.export.load(file)
    graphs = [x.graph for x in program.graph_module.modules()]
    assert "refimpl" not in {getattr(x.target, "namespace", "") for y in graphs for x in y.nodes}
    for args in calls:
        torch.testing.assert_close(program.module()(*args), detect(*args))


@sweep
def test_a_loaded_program_runs_through_to_jax(box_ops):
    detect, calls = detector(box_ops)
    torch.export.save(refimpl.trace(detect, calls[0]), file := io.BytesIO())
    net = refimpl.to_jax(torch.export.load(file))
    for args in calls:
        found, effects = jax.jit(net.apply)(net.params, net.buffers, *to_jax_args(args))
        effects.check()
        assert_close(found, detect(*args))


def exported_for_a_tpu(function, args, differentiate):
    net = refimpl.to_jax(function, args)

    def total(*args):
        return net.apply(net.params, net.buffers, *args)[0].data.sum()

    run = jax.jit(jax.grad(total) if differentiate else total)
    return jax.export.export(run, platforms=["tpu"])(*to_jax_args(args)).mlir_module()


@sweep
def test_nms_lowers_for_a_tpu_with_no_buffer_of_the_capacity_squared(box_ops):
    def detect(boxes, scores, classes):
        keep = scores > 0.5
        return box_ops.batched_nms(boxes[keep], scores[keep], classes[keep], 0.5)

    args = random_boxes(100_000), torch.rand(100_000), torch.arange(100_000) % 90
    text = exported_for_a_tpu(detect, args, differentiate=False)
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < 6 * 100_000


@sweep
@pytest.mark.parametrize("name", [*POOLS, "deform_conv2d"])
def test_gradients_lower_for_a_tpu(name):
    function, args = kept_images, (*deform_operands(), first(2, of=3))
    if name in POOLS:
        args = torch.randn(2, 12, 7, 9), awkward_rois(), first(3, of=6)
        function = lambda x, rois, keep: POOLS[name](x, rois[keep])  # noqa: E731
    assert "stablehlo.scatter" in exported_for_a_tpu(function, args, differentiate=True)
