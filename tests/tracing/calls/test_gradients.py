"""The graph's derivative is eager's gradient."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import refimpl
from refimpl.tracing import capture
from tests.tracing.checks import assert_same, aten, first, ops_of, program_of, rows

PROGRAMS = """
v * v.detach() + v.data
torch.set_grad_enabled(False); w = v.exp(); torch.set_grad_enabled(True); w * v
torch.set_grad_enabled(False); w = v[:, :1]; torch.set_grad_enabled(True); w * v
w = v * 2; torch.set_grad_enabled(False); w.clamp_(min=0); torch.set_grad_enabled(True); w * v
w = v * 2; w.data.mul_(3); w.detach()[:, 0] = 1; w * v
w = torch.zeros_like(v).detach(); w[:, 1:] += v[:, :3]; w.mul_(2); w * v
w = torch.zeros(8, 4); w[keep] = v; w.T[0] *= 2; w * x
y = torch.zeros_like(x); y[:] = x.sin(); y
y = torch.zeros_like(x); y.index_add_(0, keep.nonzero()[:, 0], v.sin()); y
y = (x * 2).detach(); y[:] = x.sin(); y
y = (x * 2).detach(); y.index_add_(0, keep.nonzero()[:, 0], v.sin()); y[1:] *= x[0]; y
w = (v * 2).detach_(); w * v
w = v * 2; w.data = v.exp(); w * v
w = v * 2; u = v.sin(); w.data = u; u.data.add_(1); w.add_(v); w + u
old = x.data; x.data = old.sign(); w = x * 3; x.data = old; w + x
y = x[0] * 2; w = y.expand(3, 4); w[1, 1:] = x[1, 1:] * 3; w * x[:3]
v * (2 if v.requires_grad else 3) * (5 if v.detach().requires_grad else 7)
"""


def gradient(function, live):
    x = rows(8, 4).requires_grad_()
    y = function(x, first(live))
    return y, torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("source", PROGRAMS.strip().splitlines())
def test_gradient_matches_eager(source):
    function = program_of(source)
    module = refimpl.trace(function, (rows(8, 4).requires_grad_(), first(3))).module()
    assert_same(gradient(module, 5), gradient(function, 5))


@pytest.mark.parametrize("outer", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("inner", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("table", [None, {}])
def test_a_no_grad_region_survives(outer, inner, table):
    def function(x, keep):
        with inner():
            scale = x[keep].sum()
        return x * scale.clone()

    with outer():
        program = refimpl.trace(function, (rows(8, 4), first(3)), decompositions=table)
    assert_same(gradient(program.module(), 5), gradient(function, 5))


def test_without_gradients_nothing_is_detached():
    program = capture(nn.Linear(4, 2), (rows(8, 4),), grad=False).program
    assert aten.detach.default not in ops_of(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradient(reentrant):
    def function(x, keep):
        return checkpoint(torch.sin, x[keep], use_reentrant=reentrant)

    module = refimpl.trace(function, (rows(8, 4), first(3))).module()
    assert_same(gradient(module, 5), gradient(program_of("v.sin()"), 5))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, row, dirty):
        table.data[0] = row
        if dirty:
            ctx.mark_dirty(table)
        return table

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient[0], None


reverse = Reverse.apply
hooked = nn.Sequential(nn.Tanh())
hooked[0].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))


def with_tensor_hook(x, keep):
    v = x[keep]
    y = v * 2
    if v.requires_grad:
        v.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, keep: reverse(x[keep]) * 2,
        lambda x, keep: Fill.apply(torch.zeros(8, 4), x[keep].sum(0), False) + x,
        lambda x, keep: Fill.apply(torch.zeros(8, 4), x[keep].sum(0), True) + x,
        with_tensor_hook,
        lambda x, keep: hooked(x[keep]),
    ],
)
def test_a_gradient_written_in_python_is_kept(function):
    module = refimpl.trace(function, (rows(8, 4).requires_grad_(), first(3))).module()
    assert_same(gradient(module, 5), gradient(function, 5))


def test_a_custom_function_returns_the_memory_that_it_was_given():
    def function(x, keep):
        table = x[keep] * 2
        same, filled = reverse(table), Fill.apply(table, x[0], False)
        filled.data[1] = 5
        return table, same, filled

    module = refimpl.trace(function, (rows(8, 4), first(3))).module()
    assert_same(module(rows(8, 4), first(5)), function(rows(8, 4), first(5)))


def test_a_custom_function_under_no_grad_is_no_obstacle():
    def function(x, keep):
        with torch.no_grad():
            scale = reverse(x[keep]).sum()
        return x * scale

    module = refimpl.trace(function, (rows(8, 4), first(3))).module()
    assert_same(gradient(module, 5), gradient(function, 5))


@pytest.mark.parametrize("table", [None, {}])
def test_autocast_takes_effect_outside_and_inside(table):
    layer = nn.Linear(4, 4)

    def function(x, keep):
        low = torch.einsum("ij,kj->ik", layer(x[keep]), x)
        with torch.autocast("cpu", enabled=False):
            return low, layer(x)

    with torch.autocast("cpu", torch.bfloat16):
        expected = function(rows(8, 4), first(5))
        program = refimpl.trace(function, (rows(8, 4), first(3)), decompositions=table)
        assert_same(function(rows(8, 4), first(5)), expected)
    assert_same(program.module()(rows(8, 4), first(5)), expected)


def test_a_custom_function_under_vmap_keeps_its_gradient():
    class Doubled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: gradient)

    x = torch.randn(3, 4, requires_grad=True)
    doubled = refimpl.trace(torch.vmap(Doubled.apply), (x,)).module()(x)
    torch.testing.assert_close(doubled, x * 2)
    expected = torch.vmap(Doubled.apply)(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (doubled, expected)))
