"""A hand-written backward pass stays inside a loop wherever its tiles can't be told apart."""

import pytest
import torch

import refimpl
from tests.harness import assert_trains_like_eager
from tests.planning.cases import LOOP, calls, ops_that_run
from tests.tracing.autograd.test_backward_passes import function_of, saving, where_positive

sweep = pytest.mark.sweep


def elementwise(x, w, keep):
    def back(ctx, gradient):
        return gradient * ctx.saved_tensors[1].cos() / gradient.shape[0]

    return function_of(saving(torch.sin), back)(x[keep] @ w) @ w


def product(back):
    return lambda x, w, keep: function_of(saving(torch.mm), back)(x[keep] @ w, w) @ w


def with_a_sum(ctx, gradient):
    rows, w, _ = ctx.saved_tensors
    return gradient @ w, (gradient.T @ rows).T * (w > 0) - gradient.sum(0)


def with_a_clipped_sum(ctx, gradient):
    return gradient, (gradient.T @ ctx.saved_tensors[0]).clamp(-1, 1)


def with_a_decay(ctx, gradient):
    return gradient, gradient.T @ ctx.saved_tensors[0] + ctx.saved_tensors[1]


def centred(ctx, gradient):
    return gradient - gradient.mean(0), None


def loss(x, w, keep):
    def back(ctx, gradient):
        return gradient * ctx.saved_tensors[0].tanh() / ctx.saved_tensors[0].shape[0]

    return function_of(saving(lambda h: h.square().sum()), back)(x[keep] @ w) * 3


def hooked(x, w, keep):
    h = x[keep] @ w
    h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return (h @ w).sum(0)


def selecting(x, w, keep):
    return function_of(saving(torch.sin), where_positive)(x[keep] @ w) @ w


@pytest.mark.parametrize(
    ("function", "stays"),
    [
        (elementwise, True),
        (product(with_a_sum), True),
        (loss, True),
        (product(with_a_clipped_sum), False),
        pytest.param(hooked, True, marks=sweep),
        pytest.param(product(with_a_decay), False, marks=sweep),
        pytest.param(product(centred), False, marks=sweep),
        pytest.param(selecting, False, marks=sweep),
    ],
)
def test_gradients_are_eagers_in_a_loop_or_out_of_it(function, stays):
    x, w, keep = calls()[0]
    net = refimpl.to_jax(function, (x.requires_grad_(), w, keep))
    assert bool({"Handwritten", "register_hook"} & ops_that_run(LOOP, net)) == stays, net.explain()
    assert_trains_like_eager(function, *calls())
