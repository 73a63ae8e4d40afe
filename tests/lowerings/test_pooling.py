from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.harness import assert_matches_eager, assert_trains_like_eager, sweep
from tests.lowerings.layer_checks import assert_layer_matches, randn

LIVES = [(0, 4), (1, 1), (2, 0), (2, 4), (2, 5), (2, 7)]


@pytest.mark.parametrize(
    ("pool", "rank"),
    [
        (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), 2),
        sweep(lambda x: F.max_pool1d(x, 2, 1, 0, 2), 1),
        sweep(lambda x: F.max_pool3d(x, (2, 1, 2), ceil_mode=True, return_indices=True), 3),
        (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), 2),
        sweep(lambda x: F.avg_pool1d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), 1),
        sweep(lambda x: F.avg_pool3d(x, 2, divisor_override=3), 3),
        sweep(lambda x: F.adaptive_avg_pool2d(x, (2, 3)), 2),
        sweep(lambda x: F.adaptive_avg_pool3d(x, (3, 2, 5)), 3),
    ],
)
def test_run_time_batch_and_length(pool, rank):
    x = randn(2, 2, *[4] * (rank - 1), 7)
    assert_layer_matches(pool, [x], [[0, rank + 1]], LIVES)


@pytest.mark.sweep
def test_run_time_number_of_outputs():
    def pool(x):
        return F.adaptive_avg_pool2d(x, (1, x.shape[3] // 2 + 2))

    assert_layer_matches(pool, [randn(1, 2, 2, 7)], [[3]], [0, 1, 4, 7])


@pytest.mark.sweep
@pytest.mark.parametrize("pool", [F.max_pool1d, F.avg_pool1d])
def test_one_window_over_a_run_time_length(pool):
    assert_layer_matches(lambda x: pool(x, x.shape[2]), [randn(2, 2, 7)], [[2]], [0, 1, 4, 7])


@pytest.mark.sweep
def test_ties_infinities_and_nan_win_as_in_eager():
    x = randn(1, 2, 4, 12).round()
    x[0, 0, :2, :9], x[0, 1, 1:3, 2:4] = -torch.inf, torch.nan
    assert_trains_like_eager(lambda x: F.max_pool2d(x, (3, 9), 1, 1, return_indices=True), (x,))


def test_a_live_nan_stays_in_its_own_windows():
    x = randn(1, 1, 7)
    x[0, 0, 0] = torch.nan
    assert_layer_matches(partial(F.adaptive_avg_pool1d, output_size=3), [x], [[2]], [5, 7])


@pytest.mark.sweep
def test_half_precision():
    def pools(x):
        return F.avg_pool2d(x, 2), F.max_pool2d(x, 2)

    x = randn(1, 2, 6, 4, dtype=torch.bfloat16)
    assert_layer_matches(pools, [x], [[2]], [3, 6], tolerance=2e-2)


@pytest.mark.sweep
def test_integers_are_divided_towards_zero():
    x = (randn(1, 2, 4, 4) * 9).long()
    assert_matches_eager(lambda x: (F.avg_pool2d(x, 2), F.max_pool2d(x, 3, 1, 1)), (x,))
