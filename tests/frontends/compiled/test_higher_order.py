"""`create_graph=True`, and batched cotangents, from outside a compiled call."""

import copy
import gc
import weakref
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.autograd import functional, grad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import refimpl
from tests.frontends.compiled import models
from tests.frontends.compiled.models import inputs, pair
from tests.frontends.compiled.outcomes import mostly_swept

LOSSES = [
    *(models.selected, models.singular_at_padding, models.dense, models.mean_of_selected),
    *(models.attention, models.cond, models.merged_block, models.python_branch),
    *(models.unbounded, models.while_loop),
]


def penalised(model, x, keep, order=2):
    """The gradients of a loss that holds the squares of the lower derivatives."""
    x = x.clone().requires_grad_()
    loss = term = model(x, keep).sin().sum()
    for _ in range(order - 1):
        term = grad(term, x, create_graph=True)[0].square().sum()
        loss = loss + term
    return loss.detach(), grad(loss, [x, *model.parameters()], allow_unused=True)


@pytest.mark.parametrize("loss", mostly_swept(LOSSES, 1))
def test_a_gradient_penalty(loss):
    model, fast = pair(loss)
    for live in (3, 0, 1, 6):
        assert_close(penalised(fast, *inputs(live)), penalised(model, *inputs(live)))


@pytest.mark.sweep
@pytest.mark.parametrize("loss", LOSSES)
def test_third_derivatives(loss):
    model, fast = pair(loss)
    for live in (3, 0):
        assert_close(penalised(fast, *inputs(live), 3), penalised(model, *inputs(live), 3))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("loss", "order"),
    [*product([*LOSSES[:2], models.mean_of_selected], [2, 3]), (models.attention, 2)],
)
def test_in_loops_over_live_rows(loss, order):
    model, fast = pair(loss, width=128)
    for live in (300, 0, 2048):
        x, keep = inputs(live, of=2048, width=128)
        x[~keep] = torch.nan
        assert_close(penalised(fast, x, keep, order), penalised(model, x, keep, order))
    assert "tile" in fast.explain() or "bucket" in fast.explain()


@pytest.mark.sweep
def test_a_loss_over_live_rows_is_curved_where_it_is_flat():
    def loss(w, x, keep):
        return (x[keep] @ w).square().sum()

    x, keep = inputs(300, of=2048, width=128)
    w, fast = x.new_zeros(128, 128), refimpl.compile(loss)
    found, expected = (
        functional.vhp(lambda w, f=f: f(w, x, keep), w, x[:128]) for f in (fast, loss)
    )
    assert_close(found, expected)
    assert "tile" in fast.explain()


@pytest.mark.sweep
def test_a_loop_of_more_steps_than_snapshots():
    model, fast = pair(models.while_loop)
    assert_close(penalised(fast, *inputs(37, of=40)), penalised(model, *inputs(37, of=40)))


@pytest.mark.sweep
@pytest.mark.parametrize("loss", LOSSES[:2])
def test_with_sizes_that_vary(loss):
    model, fast = pair(loss, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) * 2)
    for rows in (5, 1, 9):
        given = inputs(rows // 2 + 1, of=rows)
        assert_close(penalised(fast, *given), penalised(model, *given))
    assert fast.compilations == 1


def test_only_the_weights_that_a_slope_depends_on_get_a_gradient_from_it():
    found = []
    for model in pair(models.dense):
        x, keep = inputs(3)
        (slope,) = grad(model(x.requires_grad_(), keep), x, create_graph=True)
        slope.square().sum().backward()
        found.append([weight.grad for weight in model.parameters()])
    assert_close(*found)
    assert found[1][-1] is None


FUNCTIONALS = [
    lambda f, x: functional.hessian(f, x, vectorize=True),
    lambda f, x: functional.hvp(f, x, x.cos()),
    lambda f, x: functional.vhp(f, x, x.cos()),
    lambda f, x: functional.jvp(f, x, x.cos()),
    lambda f, x: functional.hessian(f, x),
    lambda f, x: functional.jacobian(f, x, vectorize=True),
    lambda f, x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    lambda f, x: functional.jacobian(
        lambda x: functional.jacobian(f, x, create_graph=True, vectorize=True), x, vectorize=True
    ),
]


@pytest.mark.parametrize("derivative", mostly_swept(FUNCTIONALS, 1))
def test_autograd_functional(derivative):
    x, keep = inputs(3)
    expected, found = (
        derivative(lambda x, f=f: f(x, keep).square().sum(), x) for f in pair(models.selected)
    )
    assert_close(found, expected)


@pytest.mark.sweep
def test_a_batched_hessian_by_forward_mode():
    """Eager can't batch this one over a selection."""
    x, keep = inputs(3)
    model, fast = (partial(each, keep=keep) for each in pair(models.mean_of_selected))
    found = functional.hessian(fast, x, vectorize=True, outer_jacobian_strategy="forward-mode")
    assert_close(found, functional.hessian(model, x))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_torchs_own_checks_of_derivatives(dtype):
    fast = refimpl.compile(lambda x, w, keep: ((x[keep] @ w).sin(), (x * x.conj()).sum().real))
    x, w = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 2), (2, 2)))
    given = x, w, torch.tensor([True, False, True])
    assert gradcheck(
        fast,
        given,
        check_batched_grad=True,
        check_forward_ad=True,
        check_batched_forward_grad=False,
    )
    assert gradgradcheck(fast, given, check_batched_grad=True, check_fwd_over_rev=True)


def test_each_derivative_drops_out_the_same_elements():
    x = (torch.rand(64) + 1).requires_grad_()
    y = refimpl.compile(lambda x: nn.functional.dropout(x[x > 1.2] ** 3, 0.5))(x)
    kept = torch.zeros(64).masked_scatter(x > 1.2, (y != 0) * 2.0)
    (slope,) = grad(y.sum(), x, create_graph=True)
    assert 0 < y.count_nonzero() < len(y)
    assert_close((slope, *grad(slope.sum(), x)), (3 * x**2 * kept, 6 * x * kept))


def critic():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).double()


@pytest.mark.sweep
@pytest.mark.parametrize("place", [lambda x: x, lambda x: refimpl.to_device(x)])
def test_a_critic_whose_buffers_change_before_the_penalty_is_taken(place):
    model, found = critic(), []
    for each in (refimpl.compile(place(copy.deepcopy(model))), model):
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        for step in range(3):
            x = inputs(step)[0].requires_grad_()
            first, second = each(x).sin().sum(), each(x * 2).sin().sum()
            optimiser.zero_grad()
            (second + grad(first, x, create_graph=True)[0].square().sum()).backward()
            optimiser.step()
        found.append(each.state_dict())
    assert_close(*found)


@pytest.mark.sweep
def test_device_tensors_get_device_gradients():
    model, fast = pair(models.selected)
    found = penalised(refimpl.to_device(fast), *refimpl.to_device(inputs(3)))
    assert_close(found, penalised(model, *inputs(3)))
    assert {type(x) for x in found[1]} == {type(fast.first.weight)}


@pytest.mark.sweep
def test_an_input_that_the_call_overwrites():
    def cubed(y):
        return y.copy_(y.clone() ** 3).sin().sum()

    x, found = inputs(3)[0].requires_grad_(), []
    for function in (refimpl.compile(cubed), cubed):
        y = x * 2
        (slope,) = grad(function(y) + y.sum(), x, create_graph=True)
        found.append((slope, *grad(slope.square().sum(), x)))
    assert_close(*found)


def test_a_write_to_an_input_spoils_only_what_runs_the_call_again():
    x = torch.randn(3, requires_grad=True)
    y = x.clone()
    loss = refimpl.compile(lambda hidden: hidden.sin().sum())(y)
    (slope,) = grad(loss, x, create_graph=True)
    y.zero_()
    assert_close(grad(loss, x, retain_graph=True)[0], x.cos())
    with pytest.raises(RuntimeError, match="hidden has been modified by an inplace operation"):
        grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(slope.sum(), x)


def test_a_call_lets_go_of_its_inputs():
    fast, x = refimpl.compile(torch.sin), torch.randn(3, requires_grad=True)
    fast(x * 1)
    gc.disable()
    try:
        for finish in (lambda y, z: z.sum().backward(), lambda y, z: y.add_(z)):
            y = x * 1
            z, memory = fast(y), weakref.ref(y.untyped_storage())
            finish(y, z)
            del y, z
            fast(x * 1)  # JAX lets go of the host's memory at its next call.
            assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("place", mostly_swept([lambda x: x, lambda x: refimpl.to_device(x)], 1))
def test_a_large_input_that_is_a_residual_is_not_held_twice(place):
    model, x = place(nn.Linear(256, 1).double()), inputs(1, 256, 256)[0].requires_grad_()
    fast, found = refimpl.compile(model), []
    for each in (model, fast):
        y = x * place(torch.ones(256).double())
        z, memory = each(y), weakref.ref(y.untyped_storage())
        del y
        gc.collect()
        (slope,) = grad(z.sin().sum(), model.weight, create_graph=True)
        assert each is model or memory() is None
        found.append(grad(slope.square().sum(), x))
    assert_close(*found)


@pytest.mark.sweep
def test_inside_a_checkpoint():
    x, keep = inputs(3)
    found = []
    for model in pair(models.selected):
        y = checkpoint(lambda x, f=model: f(x.sin(), keep), x.requires_grad_(), use_reentrant=False)
        (slope,) = grad(y.sum(), x, create_graph=True)
        found.append(grad(slope.square().sum(), [x, model.first.weight]))
    assert_close(*found)
