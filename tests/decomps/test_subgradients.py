"""Slopes at the very points where a formula has a corner, a pole or a limit."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_trains_like_eager

POINTS = torch.tensor([-3.0, -1.0, 0.0, 1.0, 3.0])
PAIRS = tuple(torch.cartesian_prod(POINTS, POINTS).T.contiguous())


def test_activations_on_their_limits():
    assert_trains_like_eager(lambda x: (F.hardswish(x), F.hardsigmoid(x), x.sinc()), (POINTS,))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "function",
    [
        torch.atan2,
        lambda x, y: x.clamp(y, torch.ones_like(y)),
        lambda x, y: (torch.xlogy(x, y + 0.5), torch.special.xlog1py(x, y + 0.5)),
        lambda x, y: (torch.xlogy(x, 2), torch.xlogy(0, y + 0.5), torch.xlogy(x.int(), y.int())),
        torch.polar,
        lambda x, y: x.index_fill(0, torch.tensor([1, 3, 1]), y[0]),
        lambda x, y: torch.stack([x + 0.5, y + y.detach().log()]).prod(0),
    ],
)
def test_functions_of_two_arguments(function):
    assert_trains_like_eager(function, PAIRS)


@pytest.mark.sweep
def test_a_saturated_probability():
    p, target = torch.cartesian_prod(torch.tensor([0, 1e-20, 0.3, 1]), torch.tensor([0, 0.3, 1])).T
    assert_trains_like_eager(lambda p: F.binary_cross_entropy(p, target), (p,))


@pytest.mark.sweep
@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_a_grid_on_the_border_of_its_image(padding):
    def sampled(image, grid):
        return F.grid_sample(image, grid, padding_mode=padding, align_corners=True)

    grid = torch.stack(PAIRS, -1).view(1, 5, 5, 2)
    assert_trains_like_eager(sampled, (torch.randn(1, 2, 4, 4), grid))
