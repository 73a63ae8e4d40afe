"""Runs a function of selected rows against eager, with spoiled padding."""

import pytest
import torch

import refimpl
from tests import harness
from tests.lowerings.poison import poisoned_padding


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def _on_selection(function, x, lives):
    lives = lives or (len(x), len(x) // 2, 1, 0)
    calls = [(x, harness.scattered(live, of=len(x))) for live in lives]
    return lambda x, keep: function(x[keep]), *calls


def assert_selection_matches(function, x, lives=None, **options):
    """One compilation of `function(x[keep])`, for all, half, one and none of the rows."""
    with poisoned_padding():
        harness.assert_matches_eager(*_on_selection(function, x, lives), **options)


def assert_selection_trains(function, x, lives=None, **options):
    """The same through `compile`, with the gradient of `x` too."""
    with poisoned_padding():
        harness.assert_trains_like_eager(*_on_selection(function, x, lives), **options)


def assert_both_reject(function, *args, match):
    with pytest.raises((RuntimeError, IndexError)):
        function(*args)
    with pytest.raises(refimpl.CheckError, match=match):
        refimpl.compile(function)(*args)
