"""A model may switch `requires_grad` as it runs, derive its weights, or replace them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import refimpl
from tests.frontends.compiled.outcomes import mostly_swept
from tests.harness import weighted_sum

SWITCHES = [
    "a = x @ w; w.requires_grad_(False); b = x @ w.T; w.requires_grad_(); y = a * b + w[0]",
    "a = x * v; v.requires_grad = True; y = a * v @ w",
    "w.requires_grad_(False); y = x @ w * u",
    "x.requires_grad_(); y = x @ w",
    "v.requires_grad_(); y = x * v @ w; v.requires_grad_(False)",
    "self.requires_grad_(False); a = w[0]; self.requires_grad_(); y = x * a * v",
    "v.mul_(2); v.requires_grad_(); y = x * v",
    "y = x @ w\nif x.sum() > 0: w.requires_grad_(False)\ny = y * u @ w",
]


class Switching(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source = source
        self.w, self.u = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.randn(3))
        self.v = nn.Parameter(torch.randn(3), requires_grad=False)
        scope = {}
        body = source.replace("\n", "\n ")
        exec(f"def run(self, x, w, u, v):\n {body}\n return y", scope)
        self.run = scope["run"]

    def forward(self, x):
        return self.run(self, x, self.w, self.u, self.v)


def after_a_step(run, model, x):
    x = x.clone()
    weighted_sum(y := run(x)).backward()
    tensors = [x, *model.parameters()]
    return y, [t.detach() for t in tensors], [(t.grad, t.requires_grad) for t in tensors]


@pytest.mark.parametrize("source", mostly_swept(SWITCHES, quick=4))
def test_requires_grad_counts_where_a_tensor_is_used_and_stays_as_it_was_left(source):
    model = Switching(source)
    twin = copy.deepcopy(model)
    fast = refimpl.compile(twin)
    for sign in (1, -1, 1):
        x = sign * torch.rand(2, 3)
        assert_close(after_a_step(fast, twin, x), after_a_step(model, model, x))
        for each in (model, twin):
            each.w.requires_grad_()
            each.v.requires_grad_(False)


def test_a_traced_program_has_no_gradient_from_a_frozen_use():
    model, x = Switching(SWITCHES[0]), torch.randn(2, 3)
    program = refimpl.trace(model, (x,)).module()
    assert_close(*(torch.autograd.grad(run(x).sum(), model.w) for run in (program, model)))


def test_a_refused_call_leaves_the_flags_alone():
    model = Switching("w.requires_grad_(False); v.requires_grad_(); y = x.numpy()")
    with pytest.raises(refimpl.TraceError):
        refimpl.compile(model)(torch.ones(3))
    assert (model.w.requires_grad, model.v.requires_grad) == (True, False)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "derive",
    mostly_swept(
        [
            lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5),
            lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
            lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        ],
        quick=1,
    ),
)
def test_a_weight_that_a_hook_derives_is_current_after_a_call(derive):
    def train(wrap):
        torch.manual_seed(0)
        run = wrap(layer := derive())
        optimiser = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            (run(torch.ones(2, 3)).sum() + layer.weight.square().sum()).backward()
            optimiser.step()
        assert getattr(run, "compilations", 1) == 1
        return layer.weight, layer.state_dict()

    assert_close(train(refimpl.compile), train(lambda layer: layer))


def test_a_parameter_that_is_replaced_on_each_call():
    model = Switching("y = x @ w; self.v = self.u = type(w)(u * 0.9 + y.mean(0))")
    twin = copy.deepcopy(model)
    fast = refimpl.compile(twin)
    for x in torch.randn(3, 2, 3):
        assert_close(after_a_step(fast, twin, x), after_a_step(model, model, x))
        assert type(twin.u) is nn.Parameter
        assert twin.u is twin.v


def test_a_new_parameter_that_would_need_a_gradient_is_refused():
    model = Switching("self.u = type(w)(u * 2); y = x * self.u")
    with pytest.raises(refimpl.TraceError, match="a new Parameter that it also uses"):
        refimpl.compile(model)(torch.ones(3))
