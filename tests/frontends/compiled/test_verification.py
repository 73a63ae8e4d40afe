import copy
import pickle

import jax.numpy as jnp
import pytest
import torch
from torch import nn

import refimpl

X, KEEP = torch.linspace(-2, 2, 24).view(8, 3), torch.arange(8) % 3 > 0


def doubler(name, lowering):
    """An op that doubles in eager, and does what `lowering` says in JAX."""

    @torch.library.custom_op(f"verified::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    op.register_fake(torch.empty_like)
    # No trace holds this, so the compiled gradient is the lowering's.
    op.register_autograd(lambda ctx, upstream: torch.from_numpy(2 * upstream.numpy()))
    target = getattr(torch.ops.verified, name).default
    refimpl.lowers(target, padding="zero")(lambda call, x: lowering(x.data))
    return target


TRIPLES = doubler("triples", lambda x: 3 * x)
WRONG_SLOPE = doubler("wrong_slope", lambda x: x + jnp.round(x * 2**20) / 2**20)


class Stateful(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        self.activation, self.calls, self.log = activation, 0, []
        self.totals = (torch.zeros(4),)

    def forward(self, x, keep):
        y = self.layers(x.mul_(2)[keep])
        self.calls += 1
        self.log.append(y.sum())
        self.totals[0].add_(y.detach().abs().sum(0))
        return {"rows": len(y), "y": self.activation(y) * self.calls}


def state_of(model):
    gradients = [weight.grad for weight in model.parameters()]
    return model.state_dict(), model.calls, model.log, model.totals, gradients


@pytest.mark.parametrize("place", [lambda x: x, refimpl.to_device], ids=["plain", "device"])
def test_a_verified_call_has_its_effects_once(place):
    eager = Stateful()
    model = place(copy.deepcopy(eager))
    fast = refimpl.compile(model, verify=True)
    for keep in (KEEP, ~KEEP):
        inputs = X.clone(), X.clone()
        outputs = fast(inputs[0], keep=keep), eager(inputs[1], keep=keep)
        for output in outputs:
            output["y"].square().sum().backward()
        torch.testing.assert_close(*zip(inputs, outputs, strict=True))
        torch.testing.assert_close(state_of(model), state_of(eager), rtol=1e-4, atol=1e-4)
    assert fast.compilations == 1


def test_a_wrong_output_is_named_on_each_call_and_nothing_changes():
    model, x = Stateful(TRIPLES), X.clone()
    before, fast = copy.deepcopy(state_of(model)), refimpl.compile(model, verify=True)
    for _ in range(2):
        with pytest.raises(refimpl.RefimplError, match=r"output\['y'\] differs from eager's"):
            fast(x, KEEP)
    torch.testing.assert_close((x, state_of(model)), (X, before), rtol=0, atol=0)


def test_a_wrong_gradient_is_named():
    fast = refimpl.compile(lambda x: WRONG_SLOPE(x), verify=True)
    torch.testing.assert_close(fast(X), 2 * X)
    with pytest.raises(refimpl.RefimplError, match="the gradient of argument 0 differs"):
        fast(X.clone().requires_grad_())


def test_a_wrong_write_is_named():
    total = torch.zeros(8, 3)
    with pytest.raises(refimpl.RefimplError, match="total after the call differs"):
        refimpl.compile(lambda x: total.add_(TRIPLES(x)).ndim, verify=True)(X)
    assert not total.any()


def test_each_new_path_is_verified():
    fast = refimpl.compile(lambda x: TRIPLES(x) if x.sum() > 1 else x + 1, verify=True)
    torch.testing.assert_close(fast(X), X + 1)
    with pytest.raises(refimpl.RefimplError, match="the output differs"):
        fast(X + 1)


def test_eager_runs_only_when_a_call_compiles(capsys):
    def model(x):
        print("traced" if torch.compiler.is_compiling() else "eager")
        return x[x > 0]

    fast = refimpl.compile(model, verify=True)
    for x in (X, -X, X + 1, X[:4]):
        fast(x)
    assert capsys.readouterr().out.split().count("eager") == fast.compilations == 2


def test_an_error_that_only_eager_raises_is_reported():
    def model(x):
        return x + 1 if torch.compiler.is_compiling() else x[99]

    with pytest.raises(refimpl.RefimplError, match="eager raises IndexError"):
        refimpl.compile(model, verify=True)(X)


def test_random_numbers_get_a_warning():
    with pytest.warns(UserWarning, match="draws random numbers"):
        refimpl.compile(nn.Dropout(), verify=True)(X)


def test_a_copy_verifies_too():
    fast = pickle.loads(pickle.dumps(refimpl.compile(Stateful(), verify=True)))
    fast.activation = TRIPLES
    with pytest.raises(refimpl.RefimplError, match="verify=True"):
        fast(X.clone(), KEEP)


def test_verify_is_a_bool():
    with pytest.raises(TypeError, match="verify must be True or False"):
        refimpl.compile(torch.sin, verify="yes")
