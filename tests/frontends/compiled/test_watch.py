"""Whatever Python state a model reads or writes, a compiled call never acts on a stale copy."""

import array
import contextvars
import dataclasses
import gc
import os
import random
import sys
import threading
import types
import weakref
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


def inherited_slot():
    base = dataclasses.make_dataclass("Base", [("gain", float, 2.0)], slots=True)
    settings = dataclasses.make_dataclass(
        "Settings", ["other"], bases=(base,), slots=True, kw_only=True
    )(other=1)
    return lambda x: x * settings.gain, lambda: setattr(settings, "gain", 3.0)


def attribute_of(make):
    def case():
        settings = make()
        settings.gain = 2.0
        return lambda x: x * settings.gain, lambda: setattr(settings, "gain", 3.0)

    return case


def last_item_of(make):
    def case():
        items = make()
        return lambda x: x * items[-1], lambda: items.__setitem__(-1, 3.0)

    return case


def keyword_default():
    def model(x, *, gain=2.0):
        return x * gain

    return model, lambda: model.__kwdefaults__.update(gain=3.0)


def context_variable():
    gain = contextvars.ContextVar("gain", default=2.0)
    return lambda x: x * gain.get(), lambda: gain.set(3.0)


def bound_method_of_a_dict():
    table = {"gain": 2.0}
    get = table.get
    return lambda x: x * get("gain"), lambda: table.update(gain=3.0)


def far_down():
    chain = last = types.SimpleNamespace(gain=2.0, inner=None)
    for _ in range(50):
        chain = types.SimpleNamespace(inner=chain)

    def model(x):
        link = chain
        while link.inner:
            link = link.inner
        return x * link.gain

    return model, lambda: setattr(last, "gain", 3.0)


def gradient():
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.full((3,), 2.0)
    return lambda x: x * weight.grad, lambda: setattr(weight, "grad", torch.full((3,), 3.0))


@pytest.mark.parametrize(
    "case",
    [
        *(inherited_slot, keyword_default, context_variable, bound_method_of_a_dict),
        *(far_down, gradient),
        attribute_of(lambda: lambda: None),
        attribute_of(lambda: types.ModuleType("settings")),
        attribute_of(lambda: torch.ones(1)),
        attribute_of(threading.local),
        last_item_of(lambda: array.array("d", [2.0])),
        last_item_of(lambda: [2.0] * 5000),
    ],
)
def test_a_setting_is_followed_wherever_it_is_kept(case):
    model, change = case()
    fast = refimpl.compile(model)
    assert_close(fast(X), X * 2)
    change()
    assert_close(fast(X), X * 3)


def test_the_environment_is_followed(monkeypatch):
    fast = refimpl.compile(lambda x: x * int(os.environ.get("REFIMPL_TEST_GAIN", 2)))
    assert_close(fast(X), X * 2)
    monkeypatch.setenv("REFIMPL_TEST_GAIN", "3")
    assert_close(fast(X), X * 3)


def test_a_module_that_is_imported_inside_the_model_is_followed(monkeypatch):
    def model(x):
        from tests.frontends.compiled.test_watch import ThroughCall

        return ThroughCall()(x)

    fast = refimpl.compile(model)
    assert_close(fast(X), X * 2)
    monkeypatch.setattr(THIS_MODULE, "GAIN", 3.0)
    assert_close(fast(X), X * 3)


def test_inference_mode_is_followed():
    def model(x):
        return x * 2 if torch.is_inference_mode_enabled() else x

    fast = refimpl.compile(model)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(fast(X), model(X))


def test_which_tensors_are_the_same_object_is_followed():
    own = X + 2

    def model(a, b):
        return a * 2 if a is b else -a if b is own else a + 10 * b

    fast = refimpl.compile(model)
    for b in (X + 1, X, own, X + 1):
        assert_close(fast(X, b), model(X, b))


def test_the_attributes_of_a_tensor_argument_are_read_and_written():
    def model(x):
        x.seen = True
        return x * getattr(x, "gain", 1) + (0 if x.grad is None else x.grad)

    fast, inputs = refimpl.compile(model), [X.clone() for _ in range(3)]
    inputs[1].gain, inputs[2].grad = 3, X * 5
    for x in inputs:
        found = fast(x)
        assert x.seen
        assert_close(found, model(x))


def test_a_model_may_name_the_plain_classes_of_its_arguments():
    kinds = torch.Tensor, nn.Parameter

    def model(x):
        return x * sum(isinstance(x, kind) for kind in kinds)

    fast = refimpl.compile(model)
    for x in (X, nn.Parameter(X), refimpl.to_device(X)):
        assert_close(fast(x), model(x))


def test_a_subclass_that_redefines_ops_is_refused():
    class Negating(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, kinds, args=(), kwargs=None):
            func = torch.Tensor.neg if func is torch.Tensor.relu else func
            return super().__torch_function__(func, kinds, args, kwargs)

    fast = refimpl.compile(lambda x: x.relu())
    fast(X)
    with pytest.raises(refimpl.TraceError, match="Negating"):
        fast(X.as_subclass(Negating))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused(layout):
    with pytest.raises(refimpl.TraceError, match="nested"):
        refimpl.compile(lambda x: x * 2)(torch.nested.nested_tensor([X, X[:2]], layout=layout))


def test_batches_that_differ_in_an_unread_field_share_a_compilation_and_are_freed():
    fast, references = refimpl.compile(lambda batch: batch.x.sum()), []
    for i in range(4):
        batch = types.SimpleNamespace(x=X + i, name=f"batch {i}")
        references.append(weakref.ref(batch.x))
        assert_close(fast(batch), batch.x.sum())
    gc.collect()
    assert [each() is not None for each in references] == [False, False, False, True]
    assert fast.compilations == 1


def test_a_deleted_model_is_freed():
    layer = nn.Linear(3, 3)
    reference, fast = weakref.ref(layer.weight), refimpl.compile(layer)
    fast(X).sum().backward()
    del layer, fast
    gc.collect()
    assert reference() is None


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


@pytest.mark.parametrize("library", [random, np.random])
def test_numbers_that_follow_from_the_models_own_seed_are_eagers(library):
    def model(x, seed):
        library.seed(seed)
        return x * library.random() + library.uniform(1, 2)

    fast = refimpl.compile(model)
    for seed in (1, 1, 2, 3, 1):
        assert_close(fast(X, seed), model(X, seed))


@pytest.mark.parametrize("seed", [np.random.seed, lambda: random.seed(0)])
def test_no_seed_or_another_librarys_fixes_no_number(seed):
    with pytest.raises(refimpl.TraceError, match="same on every call"):
        refimpl.compile(lambda x: (seed(), x * np.random.rand()))(X)


def seeds_in_a_branch(x):
    if x.sum() > 0:
        np.random.seed(0)
    return x * np.random.rand()


def draws_in_a_branch(x):
    np.random.seed(0)
    if x.sum() > 0:
        x = x * np.random.rand()
    return x * np.random.rand()


def test_a_seed_that_a_call_may_skip_fixes_no_number():
    fast = refimpl.compile(seeds_in_a_branch)
    with pytest.raises(refimpl.TraceError, match="same on every call"):
        for x in (X.abs(), -X.abs()):
            fast(x)


def test_a_draw_that_a_call_skips_leaves_its_number_to_the_next_draw():
    fast = refimpl.compile(draws_in_a_branch)
    for x in (X.abs(), -X.abs(), X.abs()):
        assert_close(fast(x), draws_in_a_branch(x))


def test_a_lazy_module_is_refused_until_it_has_run():
    model = nn.LazyLinear(2)
    fast = refimpl.compile(model)
    with pytest.raises(refimpl.TraceError):
        fast(X)
    expected = model(X)
    assert_close(fast(X), expected)
