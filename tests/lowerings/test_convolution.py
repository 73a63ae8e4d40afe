from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, sweep
from tests.lowerings.layer_checks import assert_layer_matches, randn


@pytest.mark.parametrize(
    ("convolve", "image", "weight", "channels"),
    [
        (partial(F.conv1d, stride=2, padding=2, dilation=2, groups=2), (4, 7), (6, 2, 3), 6),
        sweep(partial(F.conv2d, stride=(2, 1), padding=(1, 0)), (3, 7, 4), (2, 3, 1, 1), 2),
        sweep(partial(F.conv2d, padding=1, groups=3), (3, 7, 4), (3, 1, 3, 3), 3),
        sweep(partial(F.conv3d, stride=(3, 1, 2)), (2, 7, 3, 4), (2, 2, 2, 2, 1), 2),
        (
            partial(F.conv_transpose2d, stride=2, padding=(1, 0), output_padding=1, groups=2),
            (4, 7, 3),
            (4, 3, 3, 2),
            6,
        ),
        (
            partial(F.conv_transpose2d, stride=(2, 3), padding=(1, 0), output_padding=(0, 2)),
            (2, 7, 3),
            (2, 3, 5, 2),
            3,
        ),
        sweep(partial(F.conv_transpose1d, stride=3, padding=3, dilation=2), (2, 7), (2, 3, 2), 3),
    ],
)
def test_run_time_batch_and_length(convolve, image, weight, channels):
    operands = randn(3, *image), randn(*weight), randn(channels)
    lives = [(0, 4), (1, 1), (2, 0), (2, 4), (3, 7)]
    assert_layer_matches(convolve, operands, [[0, 2], [], []], lives)


@pytest.mark.sweep
def test_run_time_channels_in_groups():
    operands = randn(2, 6, 5), randn(6, 3, 2), randn(6)
    lives = [(2, 2, 1, 2), (4, 2, 2, 2), (4, 6, 2, 6), (6, 6, 3, 6), (4, 3, 2, 3)]
    assert_layer_matches(partial(F.conv1d, groups=2), operands, [[1], [0, 1], [0]], lives)


@pytest.mark.sweep
def test_run_time_number_of_groups():
    def depthwise(x, weight):
        return F.conv1d(x, weight, groups=x.shape[1])

    operands = randn(2, 4, 5), randn(4, 1, 2)
    assert_layer_matches(depthwise, operands, [[1], [0]], [(0, 0), (1, 1), (3, 3), (4, 4)])


@pytest.mark.sweep
@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_run_time_kernel_and_padding(convolve):
    def layer(x, weight):
        return convolve(x, weight, stride=2, padding=weight.shape[2] // 2)

    assert_layer_matches(layer, (randn(1, 2, 6), randn(2, 2, 5)), [[], [2]], [0, 1, 2, 5])


@pytest.mark.parametrize("dtype", [torch.bfloat16, sweep(torch.float16)])
def test_half_precision(dtype):
    operands = [randn(*shape, dtype=dtype) for shape in [(3, 4, 5), (2, 4, 3), (2,)]]
    assert_layer_matches(F.conv1d, operands, [[0], [], []], [0, 1, 3], tolerance=2e-2)


@pytest.mark.parametrize("settings", [{"stride": 2, "padding": 1}, sweep({"dilation": (2, 1)})])
def test_more_filters_than_pixels(settings):
    operands = randn(2, 3, 5, 4), randn(20, 3, 3, 2)
    assert_layer_matches(partial(F.conv2d, **settings), operands, [[2], []], [0, 1, 4, 5])


def test_integers():
    assert_matches_eager(F.conv1d, ((randn(1, 2, 5) * 9).long(), (randn(3, 2, 2) * 9).long()))
