"""The flags and the hooks of the caller's own tensors."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import grad

import refimpl
from tests.tracing.autograd.checks import Net, call


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: SimpleNamespace(data=x)])
def test_an_input_that_the_model_differentiates_by_may_vary_in_size(wrap):
    def forces(m, given, _):
        positions = given if torch.is_tensor(given) else given.data
        positions.requires_grad_()
        return grad(m.a(positions).tanh().sum(), positions, create_graph=True)[0]

    model = Net(forces)
    fast = refimpl.compile(model)
    for rows in (5, 6, 9, 12):
        ours, theirs = (call(0, rows)[0] for _ in range(2))
        fast(wrap(ours), None).sum().backward()
        model(wrap(theirs), None).sum().backward()
        assert ours.requires_grad
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert fast.compilations == 2


def test_a_hook_on_an_input_sees_its_uses_outside_the_call():
    def function(h):
        limit = h.max()
        h.register_hook(lambda gradient: gradient.minimum(limit))
        return h * 3

    def gradient(run, value):
        h = (x := torch.full((2,), value, requires_grad=True)) * 1
        return grad((run(h) + h).sum(), x)

    fast = refimpl.compile(function)
    for value in (1.0, 3.5, 9.0):
        torch.testing.assert_close(gradient(fast, value), gradient(function, value))


def test_backward_inside_runs_the_hooks_that_the_weights_have_at_each_call():
    def trained(wrap):
        model, seen = Net(lambda m, x, keep: m.a(x[keep]).square().sum()), []
        step = wrap(lambda *args: model(*args).backward())
        step(*call(5))
        step(*call(5))
        handle = model.a.bias.register_hook(torch.neg)
        model.a.weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.sum()))
        step(*call(3))
        handle.remove()
        step(*call(4))
        return model.a.bias.grad, seen

    torch.testing.assert_close(trained(refimpl.compile), trained(lambda step: step))
