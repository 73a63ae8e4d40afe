"""Compares what a compiled call returns or raises with what eager does."""

import pytest
import torch

import refimpl


def assert_same_outcomes(function, calls):
    """Python's numbers must be equal to the last bit, and an error must be of eager's class."""
    fast = refimpl.compile(function)
    for args in calls:
        try:
            expected = function(*args)
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            with pytest.raises(type(error)):
                fast(*args)
            continue
        actual = fast(*args)
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(actual, expected, equal_nan=True)
        else:
            assert repr(actual) == repr(expected), args
    return fast


def mostly_swept(cases, quick):
    """The first `quick` cases run in every test run, and the others in the sweep."""
    return [*cases[:quick], *(pytest.param(x, marks=pytest.mark.sweep) for x in cases[quick:])]
