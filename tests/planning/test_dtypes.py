"""Loops over bools and over half precision."""

import pytest
import torch
from torch import nn

import refimpl
from refimpl.planning.machines import tuned
from tests.harness import assert_matches_eager, first
from tests.planning.cases import LOOP, calls, ops_that_run


def assert_same_gradient(function, weight, *args, scale=1.0):
    with tuned(tiles=(512, 128)):
        assert ops_that_run(LOOP, refimpl.to_jax(function, args))
        found, expected = (
            torch.autograd.grad(run(*args) * scale, weight)[0]
            for run in (refimpl.compile(function), function)
        )
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01 * expected.abs().max().item())


def test_a_mean_divides_before_its_gradient_is_rounded():
    layer, x = nn.Linear(8, 8).half(), (torch.randn(8192, 8) + 3).half()

    def loss(x, keep):
        return (layer(x[keep]) - 5).square().mean()

    assert_same_gradient(loss, layer.weight, x, first(8000, of=8192))


def test_the_loss_scale_comes_before_the_gradient_is_rounded():
    layer = nn.Linear(8, 8)

    def loss(x, keep):
        with torch.autocast("cpu", torch.float16):
            return (layer(x[keep]).float().square() * 1e-8).sum()

    args = torch.randn(2048, 8), first(1500, of=2048)
    assert_same_gradient(loss, layer.weight, *args, scale=65536.0)


def test_half_rows_add_up_in_float32_across_tiles():
    def totals(x, w, keep, target):
        rows = target[keep]
        h, zeros = x[rows] @ w, x.new_zeros(2, 4)
        return zeros.index_add(0, rows, h), zeros.scatter_add(0, rows[:, None].expand_as(h), h)

    def results(function, dtype):
        x, w = (y.to(dtype).requires_grad_() for y in (torch.ones(2, 4), torch.eye(4)))
        outputs = function(x, w, *chosen)
        return *outputs, *torch.autograd.grad(sum(outputs).sum(), (x, w))

    chosen = first(2048, of=2400), torch.zeros(2400, dtype=torch.int64)
    net = refimpl.to_jax(totals, (torch.ones(2, 4), torch.eye(4), *chosen))
    assert {"index_add", "scatter_add"} <= ops_that_run(LOOP, net)
    expected = [x.bfloat16() for x in results(totals, torch.float32)]
    torch.testing.assert_close(results(refimpl.compile(totals), torch.bfloat16), expected)


@pytest.mark.parametrize("rows", [11, pytest.param(12, marks=pytest.mark.sweep)])
def test_a_loop_gives_bools(rows):
    def flags(x, w, keep):
        positive = (x[keep] @ w).sum(1) > 0
        written, bins = ~keep, (x[keep][:, 0] > 0).long()
        written[keep] = positive
        return positive, written, keep.new_zeros(2).index_put((bins,), positive, accumulate=True)

    inputs = calls(rows, lives=(7, 0, 1, rows))
    assert "matmul" in ops_that_run(LOOP, refimpl.to_jax(flags, inputs[0]))
    assert_matches_eager(flags, *inputs)
