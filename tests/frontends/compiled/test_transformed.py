"""`torch.func` and forward mode, from outside a compiled call."""

import copy
from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import refimpl
from tests.frontends.compiled import models
from tests.frontends.compiled.models import inputs, pair
from tests.frontends.compiled.outcomes import mostly_swept

LOSSES = [
    *(models.mean_of_selected, models.dense, models.singular_at_padding, models.attention),
    *(models.cond, models.merged_block, models.unbounded, models.while_loop),
]


def batch(*lives, **sizes):
    return tuple(map(torch.stack, zip(*(inputs(live, **sizes) for live in lives), strict=True)))


def in_turn(function, *batches):
    """What `vmap` stands for. Eager's own can't select by a mask."""
    results = [function(*example) for example in zip(*batches, strict=True)]
    return torch.utils._pytree.tree_map(lambda *x: torch.stack(x), *results)


def weights(model):
    return {name: x.detach() for name, x in model.named_parameters()}


def gradients(model, x, keep):
    own = list(model.parameters())
    found = torch.autograd.grad(model(x, keep), own, materialize_grads=True)
    return dict(zip(weights(model), found, strict=True))


@pytest.mark.parametrize("loss", mostly_swept(LOSSES, 1))
def test_vmap_and_then_backward(loss):
    (model, fast), (x, keep) = pair(loss), batch(3, 0, 6, 1)
    x.requires_grad_()
    found, expected = func.vmap(fast, (1, 0))(x.transpose(0, 1), keep), in_turn(model, x, keep)
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found.sin().sum(), [x, *fast.parameters()]),
        torch.autograd.grad(expected.sin().sum(), [x, *model.parameters()]),
    )


@pytest.mark.parametrize("loss", mostly_swept(LOSSES, 1))
def test_per_sample_gradients(loss):
    model, fast = pair(loss)
    slope = func.grad(lambda w, *given: func.functional_call(fast, w, given))
    for lives in ((3, 0, 6), (1, 2, 5)):
        found = func.vmap(slope, (None, 0, 0))(weights(model), *batch(*lives))
        assert_close(found, in_turn(partial(gradients, model), *batch(*lives)))
    assert all(type(x) is nn.Parameter for x in fast.parameters())
    assert fast.compilations == 1 or loss is models.unbounded


@pytest.mark.sweep
def test_per_sample_gradients_in_loops_over_live_rows():
    model, fast = pair(models.mean_of_selected, width=128)
    x, keep = batch(300, 0, 2048, of=2048, width=128)
    x[~keep] = torch.nan
    slope = func.grad(lambda w, *given: func.functional_call(fast, w, given))
    found = func.vmap(slope, (None, 0, 0))(weights(model), x, keep)
    assert_close(found, in_turn(partial(gradients, model), x, keep))
    assert "tile" in fast.explain()


@pytest.mark.sweep
def test_an_ensemble_whose_results_have_one_run_time_size():
    members = [models.Net(models.selected).double() for _ in range(3)]
    fast, (stacked, _) = refimpl.compile(members[0]), func.stack_module_state(members)
    found = func.vmap(partial(func.functional_call, fast, args=inputs(4)))(stacked)
    assert_close(found, torch.stack([each(*inputs(4)) for each in members]))


def forward_mode(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


TRANSFORMS = [
    lambda f, x: func.hessian(f)(x),
    lambda f, x: func.grad(f)(x),
    lambda f, x: func.vjp(f, x)[1](x.sum()),
    lambda f, x: func.jacrev(f)(x),
    lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    lambda f, x: func.jacfwd(f)(x),
    lambda f, x: func.jacrev(func.jacfwd(f))(x),
    lambda f, x: func.jacrev(func.jacrev(f))(x),
    lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    lambda f, x: func.vmap(func.vmap(func.grad(f), 1))(torch.stack([x, -x], 1).expand(3, 6, 2, 4)),
    lambda f, x: torch.no_grad()(func.jacrev(f))(x),
    lambda f, x: torch.no_grad()(func.jacfwd(f))(x),
    lambda f, x: torch.inference_mode()(func.vmap(f))(torch.stack([x, -x])),
    forward_mode,
]


@pytest.mark.parametrize("transform", mostly_swept(TRANSFORMS, 1))
def test_a_transform(transform):
    x, keep = inputs(3)
    expected, found = (
        transform(lambda x, f=f: f(x, keep).square().sum(), x) for f in pair(models.selected)
    )
    assert_close(found, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("loss", [models.while_loop, models.python_branch, *LOSSES[2:4]])
def test_a_hessian_by_forward_over_reverse(loss):
    model, fast = pair(loss)
    for live in (3, 1):
        assert_close(func.hessian(fast)(*inputs(live)), func.hessian(model)(*inputs(live)))


def test_vmap_over_the_backward_pass_of_an_ordinary_call():
    x = torch.randn(3, requires_grad=True)
    y = refimpl.compile(torch.sin)(x)
    (found,) = func.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(3))
    assert_close(found, x.cos().diag())


@pytest.mark.sweep
def test_device_tensors():
    (model, fast), given = pair(models.mean_of_selected), batch(3, 0, 6)
    fast = refimpl.to_device(fast)
    slope = func.grad(lambda w, *given: func.functional_call(fast, w, given))
    found = func.vmap(slope, (None, 0, 0))(weights(fast), *refimpl.to_device(given))
    assert_close(found, in_turn(partial(gradients, model), *given))
    assert {type(x) for x in found.values()} == {type(fast.first.weight)}


def test_vmaps_modes_of_randomness():
    fast, x = refimpl.compile(nn.Dropout()), torch.ones(2, 64)
    assert torch.equal(*func.vmap(fast, randomness="same")(x))
    assert not torch.equal(*func.vmap(fast, randomness="different")(x))
    assert not torch.equal(*func.vmap(lambda _: fast(x[0]), randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(fast)(x)
    slope = func.grad(lambda x: ((y := fast(x)).sum(), y), has_aux=True)
    assert_close(*func.vmap(slope, randomness="different")(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, index):
        self.calls += 1
        return x[index] * self.calls


def test_a_check_that_fails_in_one_example_raises_and_loses_nothing():
    fast, x = refimpl.compile(Counting()), torch.randn(2, 3)
    assert_close(func.vmap(fast)(x, torch.tensor([[0], [2]])), x[[0, 1], [0, 2]][:, None])
    with pytest.raises(refimpl.CheckError, match="index 3 is out of bounds"):
        func.vmap(fast)(x, torch.tensor([[0], [3]]))
    assert fast.calls == 1


class Guarded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, gradient):
        torch._check(gradient.sum().item() > 0, lambda: "it must be positive")
        return gradient * 2


@pytest.mark.parametrize(
    "slope",
    mostly_swept(
        [
            lambda f, x, w: func.vmap(func.grad(f))(x, w),
            lambda f, x, w: func.grad(lambda x: func.vmap(f)(x, w).sum())(x),
        ],
        1,
    ),
)
def test_a_check_that_fails_in_one_examples_backward_pass_raises(slope):
    fast, x = refimpl.compile(lambda x, w: (Guarded.apply(x) * w).sum()), torch.ones(2, 3)
    assert_close(slope(fast, x, x), x * 2)
    with pytest.raises(refimpl.CheckError, match="must be positive"):
        slope(fast, x, x * torch.tensor([[1], [-1]]))


@pytest.mark.sweep
def test_batched_buffers_are_written_to():
    model, x, found = nn.BatchNorm1d(3), torch.randn(2, 5, 3), []
    for each in (model, refimpl.compile(copy.deepcopy(model))):
        state = func.stack_module_state([model, model])
        found.append((func.vmap(partial(func.functional_call, each))(state, x), state))
    assert_close(*found)


def test_examples_must_agree_on_a_size_and_on_a_path():
    with pytest.raises(refimpl.UnsupportedError, match=r"(?s)2 in one and 3 in.*models\.py"):
        func.vmap(pair(models.selected)[1])(*batch(2, 3))
    model, fast = pair(models.python_branch)
    for given in (batch(3, 4), batch(0, 1)):
        assert_close(func.vmap(fast)(*given), in_turn(model, *given))
    with pytest.raises(refimpl.UnsupportedError, match=r"(?s)different paths.*keep.sum\(\) > 2"):
        func.vmap(fast)(*batch(1, 4))


@pytest.mark.sweep
def test_wrappers_in_containers_and_closures_and_outputs_that_are_no_tensors():
    def outer(compile, x):
        held = x * 2, [x * 3]

        def inner(given, scale):
            total = given["x"].sin() + held[0] * held[1][0]
            return {"total": total * scale, "fixed": torch.ones(2), "n": len(total), "no": None}

        outputs = compile(inner)({"x": x}, scale=2.0)
        assert (outputs["n"], outputs["no"]) == (3, None)
        return outputs["total"] + held[1][0], outputs["fixed"]

    x = torch.randn(2, 3)
    found, expected = (
        func.vmap(partial(outer, each), out_dims=(0, None))(x)
        for each in (refimpl.compile, lambda function: function)
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    "transform", [lambda f, x: func.linearize(f, x), lambda f, x: func.functionalize(f)(x)]
)
def test_a_transform_that_records_ops_is_refused(transform):
    with pytest.raises(refimpl.UnsupportedError, match="need to see each op"):
        transform(refimpl.compile(torch.sin), torch.ones(2))
