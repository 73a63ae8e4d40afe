"""Gradients that a model takes itself."""

import pytest
import torch
from torch import func
from torch.autograd import Variable, functional, grad
from torch.utils.checkpoint import checkpoint

import refimpl
from tests.harness import SEEDS, assert_matches_eager, assert_trains_like_eager, load_program
from tests.tracing.autograd.checks import Net, call, cases, compiled, in_jax, saved_and_loaded


def energy(m, rows):
    return m.b(m.a(rows).tanh()).square().sum()


class Models:
    def penalty(m, x, keep):
        v = x[keep].detach().requires_grad_()
        (slope,) = grad(energy(m, v), v, create_graph=True)
        return (slope.norm(dim=1) - 1).square().sum()

    def by_an_intermediate(m, x, keep):
        h = m.a(x[keep])
        y = m.b(h.sin())
        return y, grad(y, h, y.cos(), create_graph=True)[0]

    def by_weights_and_an_input(m, x, keep):
        y = energy(m, x[keep])
        return y, *grad(y, [x, m.a.weight, m.b.bias], retain_graph=True)

    def by_two_tensors_on_one_way(m, x, keep):
        h = m.a(x[keep])
        return grad(m.b(h.tanh()).exp().sum(), [h, x, h], create_graph=True)

    def laplacian(m, x, keep):
        v = x[keep]
        (slope,) = grad(energy(m, v), v, create_graph=True)
        return sum(grad(slope[:, i].sum(), v, create_graph=True)[0][:, i] for i in range(2))

    def curvature_leaves_the_last_bias_out(m, x, keep):
        (slope,) = grad(m.b(m.a(x[keep]).tanh()).sum(), x, create_graph=True)
        return grad(slope[:, 0].sum(), x, create_graph=True)

    def asks_for_leaves(m, x, keep):
        h, v = m.a(x[keep]), x.detach().requires_grad_()
        facts = [y.is_leaf for y in (h, v, v * 2, h.detach())] + [
            h.grad_fn is None,
            v.grad_fn is None,
        ]
        return h.sum() * torch.tensor(facts)

    def inner_step(m, x, keep):
        (step,) = grad(energy(m, x[keep]), m.a.weight, create_graph=True)
        return (x @ (m.a.weight - 0.1 * step)).tanh()

    def attack_in_place(m, x, keep):
        noise = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            (slope,) = grad(energy(m, (x + noise)[keep]), noise)
            with torch.no_grad():
                noise += 0.1 * slope
        return m.a(x + noise.detach())

    def backward_to_its_own_leaf(m, x, keep):
        v = x[keep].detach().requires_grad_()
        h = v.sin()
        h.retain_grad()
        h.square().sum().backward(retain_graph=True)
        h.sum().backward()
        return m.a(v.grad + h.grad)

    def leaves_from_factories(m, x, keep):
        v = x[keep].detach()
        noise, start = torch.zeros_like(v, requires_grad=True), Variable(v, requires_grad=True)
        for _ in range(2):
            h = (start + noise).sin()
            h.retain_grad()
            h.square().sum().backward(inputs=[noise, start])
            noise.data = (noise + noise.grad).clamp(-1, 1)
        return m.a(noise.grad + start.grad + h.grad)

    def unused(m, x, keep):
        y = m.a(x[keep]).sum()
        none, zeros = (
            grad(y, m.b.bias, allow_unused=True),
            grad(y, m.b.bias, materialize_grads=True),
        )
        return m.b(x) + zeros[0] + (none[0] is None)

    def batched(m, x, keep):
        y = m.b(x[keep].sin()).sum(0)
        return grad(y, x, torch.eye(3), create_graph=True, is_grads_batched=True)

    def complex_numbers(m, x, keep):
        z = torch.complex(x[keep], m.a(x[keep]))
        return torch.view_as_real(grad((z * z / 8).exp(), z, z.sin(), create_graph=True)[0])

    def checkpointed(m, x, keep):
        y = checkpoint(energy, m, x[keep], use_reentrant=False)
        return grad(y, x, create_graph=True)

    def functional_hessian(m, x, keep):
        return functional.hessian(lambda w: energy(m, x[keep] * w), x[0], create_graph=True)

    def func_grad(m, x, keep):
        return func.grad_and_value(energy, argnums=1)(m, x[keep])

    def func_grad_of_grad(m, x, keep):
        slope = func.grad(lambda t: energy(m, x[keep] * t))
        return func.grad(slope)(x[0, 0])

    def func_vjp(m, x, keep):
        y, pull, aux = func.vjp(lambda v: (m.b(v.tanh()), v * 2), x[keep], has_aux=True)
        return y, aux, pull(y)[0], pull(y.cos())[0]

    def func_jvp(m, x, keep):
        return func.jvp(lambda v: m.b(v[keep].tanh()), (x,), (x.cos(),))

    def func_jacrev(m, x, keep):
        return func.jacrev(lambda v: m.b(v[keep].tanh()).sum(0))(x)

    def func_jacrev_of_selected_rows(m, x, keep):
        return func.jacrev(lambda w: m.b((x[keep] * w).tanh()))(x[0])

    def func_hessian(m, x, keep):
        return func.hessian(lambda w: energy(m, (x * w)[(x * w)[:, 0] > 0]))(x[0])

    def jacobian_of_each_row(m, x, keep):
        return func.vmap(func.jacrev(lambda row: m.b(row.tanh())))(x)[keep]

    def forward_jacobian_of_each_row(m, x, keep):
        return func.vmap(func.jacfwd(lambda row: m.b(row.tanh())))(x)[keep]

    def gradient_of_each_example(m, x, keep):
        each = func.grad(lambda weight, row: (weight @ row).tanh().sum())
        return func.vmap(each, (None, 0))(m.a.weight, x)[keep]

    def gradient_of_each_selected_row(m, x, keep):
        each = func.grad(lambda weight, row: (weight @ row).tanh().sum())
        return func.vmap(each, (None, 0))(m.a.weight, x[keep]).square().sum(0)

    def example_in_a_closure(m, x, keep):
        return func.vmap(lambda row: func.grad(lambda w: (w @ row).tanh().sum())(m.a.weight))(x)


QUICK = ["by_an_intermediate", "laplacian", "attack_in_place", "func_jvp", "func_hessian"]
QUICK += ["backward_to_its_own_leaf", "gradient_of_each_example"]
NAMES = [pytest.param(x, marks=() if x in QUICK else pytest.mark.sweep) for x in cases(Models)]


@pytest.mark.parametrize("name", NAMES)
def test_compiled_values_and_gradients_are_eagers(name):
    compiled(Net(getattr(Models, name)))


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.sweep) for x in cases(Models)])
def test_jax_differentiates_it_again(name):
    in_jax(Net(getattr(Models, name)))


@pytest.mark.parametrize("name", ["penalty", "jacobian_of_each_row"])
def test_a_saved_program_takes_the_same_gradient(name):
    saved_and_loaded(Net(getattr(Models, name)))


def test_forces_need_no_compilation_for_each_size_and_train():
    program = load_program("reported", "forces_from_energy")
    model, calls = program.build(), list(map(program.inputs, SEEDS))
    fast = refimpl.compile(model)
    with torch.no_grad():
        for args in calls:
            torch.testing.assert_close(fast(*args), model(*args))
    assert fast.compilations == len({reach.dtype for _, reach in calls})
    assert_matches_eager(model, *((beads, reach.float()) for beads, reach in calls))
    assert_trains_like_eager(model.train(), *calls[:4])


def test_under_no_grad_an_earlier_use_of_a_weight_gives_it_no_gradient():
    def body(m, x, keep):
        h = m.a(x[keep])
        with torch.enable_grad():
            return grad(m.a(h).square().sum(), m.a.weight)

    model = Net(body)
    with torch.no_grad():
        torch.testing.assert_close(refimpl.compile(model)(*call(5)), model(*call(5)))


def test_dropout_has_one_mask_for_the_value_and_the_gradient():
    def function(x):
        y = torch.nn.functional.dropout(x.requires_grad_())
        return y.detach(), grad(y.sum(), x)[0]

    y, slope = refimpl.compile(function)(torch.ones(64))
    assert 0 < y.count_nonzero() < 64
    torch.testing.assert_close(slope, y)


def test_python_may_branch_on_a_gradient():
    def body(m, x, keep):
        (slope,) = grad(energy(m, x[keep]), x, create_graph=True)
        return slope if slope.abs().sum() > 0 else x * 2

    compiled(Net(body))


def test_a_gradient_inside_a_loop_body():
    def body(m, x, keep):
        def descend(count, v):
            return count + 1, v - 0.1 * func.grad(energy, 1)(m, v)

        start = torch.tensor(0), x.detach()
        return torch.while_loop(lambda count, v: count < keep.sum(), descend, start)[1]

    model = Net(body)
    with torch.no_grad():
        fast, (x, keep) = refimpl.compile(model), call(3)
        expected = x
        for _ in range(3):
            expected = expected - 0.1 * func.grad(energy, 1)(model, expected)
        torch.testing.assert_close(fast(x, keep), expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x, keep: grad(m.a(x).sum(), x), "does not require grad"),
        (lambda m, x, keep: grad(x.sum(), m.a.bias), "does not require grad"),
        (lambda m, x, keep: grad(m.a(x).sum(), m.b.bias), "allow_unused"),
        (lambda m, x, keep: grad(m.a(x), m.a.bias), "scalar outputs"),
        (lambda m, x, keep: grad(m.a(x), m.a.bias, x[0]), "shape"),
        (lambda m, x, keep: func.grad(m.a)(x), "scalar"),
    ],
)
def test_what_eager_rejects_is_rejected(body, message):
    model = Net(body)
    for run in (model, refimpl.compile(model)):
        with pytest.raises(RuntimeError, match=message):
            run(*call(5))


def test_forward_mode_is_refused_where_it_would_be_cut():
    def function(x):
        return func.jvp(torch.no_grad()(torch.sin), (x,), (x,))

    with pytest.raises(refimpl.TraceError, match=r"no_grad(.|\n)*test_engine.py(.|\n)*vjp"):
        refimpl.compile(function)(torch.ones(3))


def test_autograds_own_nodes_are_refused():
    model = Net(lambda m, x, keep: m.a(x).grad_fn.register_prehook(print))
    with pytest.raises(
        refimpl.TraceError, match=r"grad_fn.register_prehook(.|\n)*hook on the tensor"
    ):
        refimpl.compile(model)(*call(5))


def test_backward_refuses_to_stop_short_of_the_callers_graph():
    def step(h):
        h.square().sum().backward()

    with pytest.raises(refimpl.TraceError, match="computed outside the model"):
        refimpl.compile(step)(torch.ones(3, requires_grad=True) * 2)
