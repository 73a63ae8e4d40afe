from math import inf, nan

import torch

from tests.lowerings.selections import assert_selection_matches, assert_selection_trains, randn


def test_scans_train_along_and_across_a_selection():
    def scans(v):
        kinds = torch.cumsum, torch.cumprod, torch.logcumsumexp, torch.cummax, torch.cummin
        return [scan(v, dim) for scan in kinds for dim in (0, -1)]

    x = randn(6, 3)
    x[2, 1] = 0
    assert_selection_trains(scans, x)


def test_ties_nan_and_narrow_dtypes():
    def scans(v):
        small = (v > 0).to(torch.int8) * 100
        return v.cummax(0), v.cummin(0), v.logcumsumexp(0), small.cumsum(0), (v > 0).cummax(0)

    assert_selection_matches(scans, torch.tensor([-inf, -inf, 1, 1, 0, inf, inf, nan, 2, nan]))
