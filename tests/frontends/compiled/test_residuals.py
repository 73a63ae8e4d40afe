"""A call holds at most 1.25 times what eager saves for its backward pass at full size."""

import jax
import numpy as np
import pytest
import torch

import refimpl
from bench.held import LARGER, SMALL, held_over_eager
from refimpl.runtime.recomputing import worth_saving


@pytest.mark.parametrize(
    "name", [*SMALL, *(pytest.param(x, marks=pytest.mark.sweep) for x in LARGER)]
)
def test_a_call_holds_little_more_than_eager_saves(name):
    assert 0 < held_over_eager(name) <= 1.25


def test_an_input_may_be_overwritten_before_the_backward_pass():
    x, weight = torch.randn(64, 64), torch.randn(64, requires_grad=True)
    (expected,) = torch.autograd.grad((x.sin() * weight).exp().sum(), weight)
    loss = refimpl.compile(lambda x, weight: (x.sin() * weight).exp().sum())(x, weight)
    x.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected)


def test_what_is_compared_is_not_rounded_a_second_time():
    def saved(residual):
        jaxpr = jax.make_jaxpr(lambda a, b: residual(a[:, None] * b))(*np.ones((2, 9), "f")).jaxpr
        return [x.aval.str_short() for x in worth_saving(jaxpr, jaxpr.outvars, [])]

    assert all(size.count("9") == 1 for size in saved(lambda x: x - x.max(0)))
    assert saved(lambda x: x == x.max(0)) == ["bool[9,9]"]
