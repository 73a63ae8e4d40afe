from math import inf, nan

import torch

from tests.lowerings.selections import assert_selection_matches, assert_selection_trains, randn

AWKWARD = torch.tensor([1.0, nan, -inf, 0.0, inf, -0.0, 1.0, -nan, -inf, inf])


def test_padding_sorts_after_nan_and_infinities_and_ties_keep_their_order():
    def sorts(v):
        integers = torch.where(v > 0, 2**31 - 1, -(2**31)).int()
        return [
            each.sort(stable=True, descending=descending)
            for each in (v, integers, v > 0)
            for descending in (False, True)
        ]

    assert_selection_matches(sorts, AWKWARD)


def test_topk_counts_nan_as_greatest_and_needs_enough_elements():
    assert_selection_matches(lambda v: [v.topk(3)[0], v.topk(3, largest=False)[0]], AWKWARD)


def test_sorts_train_and_take_a_run_time_k():
    def ranks(v):
        k = v.shape[0] // 2
        return v.sort(0), v.sort(1, True), v.topk(k, 0), v.topk(k, 0, False), v.topk(2, 1)

    assert_selection_trains(ranks, randn(6, 3))


def test_searches_see_live_boundaries_alone():
    def searches(v):
        ordered, order = v.sort(stable=True)
        return (
            torch.searchsorted(ordered, AWKWARD),
            torch.searchsorted(v, AWKWARD, right=True, sorter=order),
            torch.searchsorted(ordered.repeat(2, 1), v.repeat(2, 1), side="right"),
            torch.bucketize(v, torch.tensor([0, 1]), out_int32=True),
            torch.searchsorted(ordered, 0.5),
        )

    assert_selection_matches(searches, AWKWARD)
