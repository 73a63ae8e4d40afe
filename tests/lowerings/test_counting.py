from math import nan

import pytest
import torch

import refimpl
from tests import harness
from tests.lowerings.selections import (
    assert_both_reject,
    assert_selection_matches,
    assert_selection_trains,
    randn,
)

ROWS = torch.tensor([[2, 0, 2], [2, 0, 2], [1, 3, 1], [2, 1, 2], [1, 3, 1], [0, 0, 0]])
EVERYTHING = {"return_inverse": True, "return_counts": True}


@pytest.mark.parametrize("distinct", [torch.unique, torch.unique_consecutive])
def test_distinct_elements_and_rows(distinct):
    def forms(v):
        return distinct(v.T, **EVERYTHING), distinct(v, dim=0, **EVERYTHING), distinct(v > 1)

    assert_selection_matches(forms, ROWS)


def test_distinct_columns_of_a_selection_need_a_row():
    assert_selection_matches(lambda v: v.unique(dim=-1, **EVERYTHING), ROWS)


def test_each_nan_is_distinct():
    x = torch.tensor([nan, 1, 0, nan, 1, torch.inf])
    assert_selection_matches(lambda v: v.unique(return_counts=True), x)


def test_repeats_and_histograms_train():
    def counts(v):
        integers = (2 * v.detach().abs()).long()
        return (
            v.repeat_interleave(integers),
            integers.bincount(),
            # With no elements, eager's result is int64 whatever the weights are.
            integers.bincount(v.detach(), minlength=2).float(),
        )

    assert_selection_trains(counts, randn(8), bounds=32)


@pytest.mark.parametrize("count", [torch.bincount, torch.repeat_interleave])
def test_negative_counts_fail(count):
    assert_both_reject(count, torch.tensor([1, -1, 2]), match="negative")


def test_a_total_that_overflows_is_past_the_bound():
    net = refimpl.to_jax(torch.repeat_interleave, (torch.ones(5, dtype=torch.int64),), bounds=8)
    huge = harness.to_jax_args((torch.tensor([2**30] * 4 + [1]),))
    with pytest.raises(refimpl.BoundError):
        net.apply({}, {}, *huge)[1].check()
