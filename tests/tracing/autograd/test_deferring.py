"""Backward passes that branch on their gradients, or that change Python's state."""

import gc
import weakref

import jax
import pytest
import torch
import torchdiffeq
from torch import nn

import refimpl
from tests.harness import to_jax_args, weighted_sum
from tests.tracing.autograd.checks import Net, call, cases, compiled, in_jax
from tests.tracing.autograd.test_backward_passes import function_of, rounded, saving

sweep = pytest.mark.sweep


def clipped(ctx, gradient):
    norm = gradient.norm()
    return (gradient / norm if norm > 1 else gradient) * ctx.saved_tensors[1]


clipping = function_of(saving(torch.sin), clipped, "Clipping")


class Models:
    def logs_a_gradient(m, x, keep):
        h = m.a(x[keep])
        h.register_hook(m.log.append)
        h.register_hook(lambda gradient: m.log.append((gradient * h).sum().item()))
        return m.b(h.tanh())

    def branches(m, x, keep):
        h = rounded(m.a(x[keep]))
        return m.b(clipping(clipping(h) + h) + h)

    def changes_a_gradient_by_its_own_state(m, x, keep):
        def smooth(gradient):
            m.calls += 1
            return gradient / m.calls

        h = m.a(x[keep])
        h.register_hook(smooth)
        return m.b(h)

    def reads_a_later_selection(m, x, keep):
        h = m.a(x[keep])
        y = h[h > 0].sum() + 1
        h.register_hook(lambda gradient: gradient / y)
        return y

    def reads_what_is_set_later(m, x, keep):
        box = {"scale": 1.0}
        y = function_of(saving(torch.sin), lambda ctx, g: g * box["scale"])(m.a(x[keep]))
        box["scale"] = y.detach().sum()
        return y

    def gives_no_gradient(m, x, keep):
        def back(ctx, gradient):
            m.calls += 1
            return gradient, None

        return function_of(saving(torch.mul), back)(m.a(x[keep]), m.b.weight[0])

    def module_hook(m, x, keep):
        return m.b(m.watched(m.a(x[keep])))

    def logs_to_a_list_of_this_call(m, x, keep):
        m.log = seen = []
        h = m.a(x[keep])
        h.register_hook(lambda gradient: seen.append(gradient.sum(0)))
        return h.sin()

    def never_reached(m, x, keep):
        m.a(x).register_hook(m.log.append)
        return m.b(x[keep])


def stateful(name):
    model = Net(getattr(Models, name))
    model.log, model.calls, model.watched = [], 0, nn.Tanh()
    model.watched.register_full_backward_hook(lambda _, *found: model.log.append(found))
    return model


def state_of(model):
    return model.log, model.calls, [x.grad for x in model.parameters()]


QUICK = ["logs_a_gradient", "branches"]
NAMES = [pytest.param(x, marks=() if x in QUICK else sweep) for x in cases(Models)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_inside", [False, True], ids=["outside", "inside"])
def test_gradients_and_state_are_eagers(name, is_inside):
    ours, theirs = stateful(name), stateful(name)

    def stepping(run):
        return lambda *args: weighted_sum(run(*args)).backward()

    step = refimpl.compile(stepping(ours)) if is_inside else stepping(refimpl.compile(ours))
    for args in map(call, (5, 0, 3)):
        step(*args)
        stepping(theirs)(*args)
        torch.testing.assert_close(state_of(ours), state_of(theirs), rtol=1e-4, atol=1e-5)


def test_a_call_that_is_never_differentiated_is_freed():
    y = refimpl.compile(stateful("branches"))(*call(5))
    node = weakref.ref(y.grad_fn)
    del y
    gc.collect()
    assert node() is None


def test_a_host_call_is_refused_by_name_when_the_gradient_is_asked_for():
    on_host = function_of(saving(torch.sin), lambda ctx, g: torch.from_numpy(g.numpy()), "OnHost")
    model = Net(lambda m, x, keep: on_host(m.a(x[keep])))
    y = refimpl.compile(model)(*call(5))
    torch.testing.assert_close(y, model(*call(5)))
    with pytest.raises(refimpl.UnsupportedError, match=r"OnHost(.|\n)*test_deferring(.|\n)*numpy"):
        y.sum().backward()
    assert model.a.weight.grad is None


def test_what_differentiates_the_whole_program_refuses_a_branch():
    model = stateful("branches")
    loss = refimpl.compile(model)(*call(5)).sum()
    with pytest.raises(refimpl.UnsupportedError, match=r"create_graph(.|\n)*Clipping"):
        torch.autograd.grad(loss, model.a.weight, create_graph=True)
    net = refimpl.to_jax(model, call(5))
    with pytest.raises(refimpl.UnsupportedError, match=r"Clipping(.|\n)*branches on(.|\n)*where"):
        jax.grad(lambda p: net.apply(p, net.buffers, *to_jax_args(call(5)))[0].data.sum())(
            net.params
        )


class Field(nn.Linear):
    def forward(self, t, y):
        return super().forward(y).tanh() * t.cos()


@pytest.mark.parametrize(
    ("solve", "method"),
    [
        pytest.param(torchdiffeq.odeint, "rk4", marks=sweep),
        pytest.param(torchdiffeq.odeint, "euler"),
        pytest.param(torchdiffeq.odeint_adjoint, "euler", marks=sweep),
        pytest.param(torchdiffeq.odeint_adjoint, "rk4", marks=sweep),
        pytest.param(torchdiffeq.odeint, "dopri5", marks=sweep),
        pytest.param(torchdiffeq.odeint_adjoint, "dopri5", marks=sweep),
    ],
)
def test_torchdiffeq_gives_eagers_gradients(solve, method):
    def body(m, x, keep):
        times = torch.tensor([0, 0.5, 1])
        return solve(m.field, m.a(x[keep]), times, method=method, rtol=1e-2, atol=1e-2)

    model = Net(body)
    model.field = Field(4, 4)
    compiled(model, (5, 3))
    if method != "dopri5":
        in_jax(model, [3])
