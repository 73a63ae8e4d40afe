"""Whatever Python state a model reads or writes, a compiled call never acts on a stale copy."""

import random
import sys
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refimpl

X = torch.arange(1.0, 4)
GAIN = 2.0
THIS_MODULE = sys.modules[__name__]


class Settings:
    gain = 2.0


class ThroughCall:
    def __call__(self, x):
        return x * GAIN


class ThroughProperty(nn.Module):
    gain = property(lambda self: GAIN)

    def forward(self, x):
        return x * self.gain


class ThroughDecorator(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return x * GAIN


INNER = refimpl.compile(lambda x: x * GAIN)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * Settings.gain,
        lambda x: x * THIS_MODULE.Settings.gain,
        ThroughCall(),
        ThroughProperty(),
        ThroughDecorator(),
        lambda x: INNER(x),
    ],
)
def test_a_setting_is_followed_however_it_is_reached(model, monkeypatch):
    fast = refimpl.compile(model)
    assert_close(fast(X), X * 2)
    monkeypatch.setattr(THIS_MODULE, "GAIN", 3.0)
    monkeypatch.setattr(Settings, "gain", 3.0)
    assert_close(fast(X), X * 3)


def test_containers_are_followed():
    recent, table = deque([1.0]), {"a": 1.0}
    fast = refimpl.compile(lambda x: x * recent[-1] + table.get("a", 0))
    fast(X)
    recent.append(2.0)
    assert_close(fast(X), X * 2 + 1)
    table["b"] = table.pop("a")
    assert_close(fast(X), X * 2)


def test_a_global_hook_takes_effect():
    model = nn.Sequential(nn.Tanh())
    fast = refimpl.compile(lambda x: model[0](x))
    fast(X)
    with nn.modules.module.register_module_forward_hook(lambda *io: -io[2]):
        assert_close(fast(X), -X.tanh())


def test_no_grad_holds_for_a_tensor_that_later_needs_gradients():
    t = X.clone()

    def model(x):
        with torch.no_grad():
            scale = t.norm()
        return (x * t / scale).sum()

    fast = refimpl.compile(model)
    fast(X)
    t.requires_grad_()
    assert_close(*(torch.autograd.grad(run(X), t) for run in (fast, model)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("rebound", torch.zeros(3))
        self.register_buffer("written", torch.zeros(3))

    def forward(self, x):
        self.rebound = (self.rebound * self.weight + x * self.weight).tanh()
        return self.rebound + self.written.add_(x * self.weight)


def test_gradients_flow_through_state_from_call_to_call():
    model, twin = Recurrent(), Recurrent()
    first_state = twin.rebound
    for run in (model, refimpl.compile(twin)):
        run(X)
        run(X).sum().backward()
    assert_close(twin.weight.grad, model.weight.grad)
    assert not first_state.any()


@pytest.mark.parametrize(
    "model", [lambda x: x if random.random() < 0.5 else -x, lambda x: x * np.random.beta(1, 1)]
)
def test_pythons_random_numbers_are_refused(model):
    with pytest.raises(refimpl.TraceError, match=r"(?s)same on every call.*test_watch.py"):
        refimpl.compile(model)(X)


def test_a_lazy_module_is_refused_until_it_has_run():
    model = nn.LazyLinear(2)
    fast = refimpl.compile(model)
    with pytest.raises(refimpl.TraceError):
        fast(X)
    expected = model(X)
    assert_close(fast(X), expected)
