"""Sizes that are computed from other sizes, by torch's interpreter over arrays."""

import math

import pytest
import torch

from tests.harness import assert_matches_eager, first

SIZES = {
    "division": lambda a, b: a // (b + 1) + a % (b + 1),
    "power": lambda a, b: (a + b) ** 2 + abs(a - b),
    "extremes": lambda a, b: torch.sym_max(a, b) - torch.sym_min(a, b),
    "bits": lambda a, b: (a & b) + (a | b),
    "roundings": lambda a, b: math.ceil((a + b) / 4) + math.floor((a + b) * 0.75) + round(a / 2),
    "root": lambda a, b: torch.sym_int(torch.sym_sqrt(a + b + 0.5)),
    "choice": lambda a, b: torch.sym_ite((a != b) & (a > 1), a, b + 1),
}


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_a_computed_size_is_eagers(size):
    def function(x, one, other):
        return x.new_ones(size(x[one].shape[0], x[other].shape[0]))

    lives = [(5, 2), (0, 0), (1, 8), (8, 0), (8, 8)]
    calls = [(torch.randn(8), first(a, of=8), first(b, of=8)) for a, b in lives]
    assert_matches_eager(function, *calls)
