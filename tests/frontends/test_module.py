"""A compiled module is its model in everything but the call."""

import abc
import copy
import gc
import inspect
import pickle
import types
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import refimpl
from refimpl.frontends.module import CompiledModule

pytestmark = pytest.mark.filterwarnings("error:.*refimpl.compile")
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(4, width)

    def forward(self, x: torch.Tensor, *, how: str = "plain") -> torch.Tensor:
        """Scores the rows that start with a positive number."""
        y = self.linear(x[x[:, 0] > 0])
        if how == "numpy":
            print("ran")
            return torch.from_numpy(y.detach().numpy() * 2)
        return Rounded.apply(y) if how == "rounded" else y.max(0).values if how == "max" else y

    @torch.no_grad()
    def predict(self, x, **options):
        return self(x, **options) + 1

    def step(self, x, **options):
        return self.forward(x, **options).square().sum()

    def under(self, transform):
        return transform(self)

    def penalty(self, x):
        return slope(self(x).square().sum(), x).square().sum()


def slope(y, x):
    return torch.autograd.grad(y, x, create_graph=True)[0]


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: torch.from_numpy(gradient.numpy()))


class Adapter(nn.Module):
    def __init__(self, net=None):
        super().__init__()
        self.net = net or Net()

    def forward(self, x):
        return self.net(x)

    def predict(self, x, **options):
        self.last = self.net
        return self.net.predict(x, **options)

    def __getattr__(self, name):
        return self.net.step if name == "step" else super().__getattr__(name)


def pair(build=Net):
    model = build()
    return model, refimpl.compile(model)


def double(module, inputs, output):
    return output * 2


def test_it_has_the_class_and_the_signature_of_its_model():
    model, fast = pair()
    assert isinstance(fast, Net) and fast.__class__ is Net and type(fast).__name__ == "Net"
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(fast).forward) == inspect.signature(Net.forward)
    assert fast.forward.__doc__ == Net.forward.__doc__ and repr(fast) == repr(model)
    assert type(type(fast)(width=2)) is Net


def test_its_methods_reach_the_compiled_forward_and_the_models_do_not():
    model = Net()
    before, fast = dict(vars(model)), refimpl.compile(model)
    expected = model.predict(X), model.step(X)
    assert fast.compilations == 0
    assert_close((fast.predict(X), fast.step(X), fast(X).square().sum()), (*expected, expected[1]))
    assert fast.compilations == 2
    assert type(model) is Net and vars(model) == before


def test_a_method_that_is_handed_on_to_a_part_reaches_its_compiled_forward():
    model, fast = pair(Adapter)
    assert_close(fast.predict(X), model.net.predict(X))
    assert fast.compilations == 1 and fast.net is model.net is model.last
    assert_close(fast.step(X), model.step(X))
    assert fast.compilations == 2


@pytest.mark.parametrize("around", [lambda net: net, Adapter, refimpl.compile])
def test_a_method_that_is_refused_runs_eagerly_with_one_warning(around, capsys):
    net = Net()
    fast, expected = refimpl.compile(around(net)), net.predict(X, how="numpy")
    with pytest.warns(UserWarning, match=r"(?s)\.predict runs the model eagerly.*numpy") as caught:
        assert_close(fast.predict(X, how="numpy"), expected)
        capsys.readouterr()
        assert_close(fast.predict(X, how="numpy"), expected)
    assert [each.filename for each in caught] == [__file__]
    assert capsys.readouterr().out == "ran\n"
    fast.predict(X)
    assert fast.compilations == 1


def test_a_direct_call_is_refused_even_after_a_method_was():
    _, fast = pair()
    with pytest.warns(UserWarning, match="eagerly"):
        fast.step(X, how="numpy")
    for call in (fast, fast.forward):
        with pytest.raises(refimpl.TraceError, match="numpy"):
            call(X, how="numpy")


def test_a_failed_check_is_no_refusal():
    with pytest.raises(refimpl.CheckError):
        pair()[1].predict(-X.abs(), how="max")


def test_a_method_runs_eagerly_only_while_it_passes_a_bound():
    model = Net()
    fast, few = refimpl.compile(model, bounds={"index": 2}), -X.abs()
    with pytest.warns(UserWarning, match="BoundError"):
        assert_close(fast.predict(X.abs()), model.predict(X.abs()))
    model.linear.register_forward_hook(double)
    assert_close(fast.predict(few), model.predict(few))
    assert fast.compilations == 2


def test_a_method_whose_gradient_would_be_refused_runs_eagerly():
    model, fast = pair()
    with pytest.warns(UserWarning, match="Rounded"):
        found = torch.autograd.grad(fast.step(X, how="rounded"), model.linear.weight)
    assert_close(found, torch.autograd.grad(model.step(X, how="rounded"), model.linear.weight))


class Dense(Net):
    def forward(self, x):
        return self.linear(x).square()


def tangent(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(X, X))).tangent


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(X)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.func.vmap(model)(X),
        lambda model: model.penalty(X.clone().requires_grad_()),
        tangent,
    ],
)
def test_a_method_that_transforms_the_call_stays_compiled(transform):
    model, fast = pair(Dense)
    assert_close(fast.under(transform), model.under(transform))
    assert fast.compilations == 1


@pytest.mark.parametrize("transform", [lambda model: torch.jit.trace(model, X)(-X), flops])
def test_a_method_that_watches_each_op_runs_eagerly(transform):
    model, fast = pair(Dense)
    with pytest.warns(UserWarning, match="eagerly"):
        assert_close(fast.under(transform), model.under(transform))


def test_a_method_may_script_its_model():
    model, fast = pair(Dense)
    assert_close(fast.under(torch.jit.script)(X), model(X))


def test_the_models_hooks_run_in_a_call_and_not_in_forward():
    model, fast = pair()
    model.register_forward_hook(double)
    assert_close((fast(X), fast.forward(X)), (model(X), model.forward(X)))
    assert fast.compilations == 2


def test_its_own_hooks_get_real_tensors_and_leave_the_model_alone():
    (model, fast), seen = pair(), []
    plain = model(X)
    fast.register_forward_hook(lambda module, inputs, output: seen.append(output.detach().numpy()))
    with fast.register_forward_hook(double):
        assert_close((fast(X), fast.forward(X), model(X)), (plain * 2, plain, plain))
    assert_close(fast(X), plain)
    assert len(seen) == 2 and fast.compilations == 1


def test_a_global_hook_runs_once():
    model, fast = pair(lambda: nn.Linear(4, 4))
    with nn.modules.module.register_module_forward_hook(double):
        assert_close(fast(X), model(X))


def test_a_models_own_call_is_compiled_whole():
    class Shifted(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) + 1

    model, fast = pair(lambda: Shifted(4, 4))
    assert_close((fast(X), fast.forward(X)), (model(X), model.forward(X)))


def test_a_forward_that_is_set_wraps_the_compiled_one():
    model, fast = pair()
    plain, inner = model(X), fast.forward
    fast.forward = lambda x: inner(x) + 1
    assert_close((fast(X), model(X)), (plain + 1, plain))
    fast.forward = inner
    assert_close(pickle.loads(pickle.dumps(fast))(X), plain)
    del fast.forward
    assert_close(fast(X), plain)
    assert fast.compilations == 1


def test_conversions_modes_and_attributes_are_the_models():
    model, fast = pair()
    assert fast.half() is fast and model.linear.weight.dtype == torch.float16
    assert fast.to(torch.float64).eval() is fast and not model.training
    assert_close(fast(X.double()), model(X.double()))
    fast.scale, fast._model, kinds = nn.Parameter(torch.ones(1)), "mine", []
    assert "scale" in model.state_dict() and fast._model == model._model == "mine"
    del fast.scale
    assert not hasattr(model, "scale") and not hasattr(fast, "scale")
    assert fast.apply(lambda module: kinds.append(type(module))) is fast
    assert kinds == [nn.Linear, Net]


def test_a_container_keeps_its_protocol():
    model, fast = pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    assert len(fast) == 2 and list(fast) == list(model) and fast[0] is model[0]
    assert type(fast[:1]) is nn.Sequential
    fast.append(nn.ReLU())
    del fast[1]
    assert len(model) == 2
    assert_close(fast(X), model(X))
    with pytest.raises(TypeError):
        len(pair()[1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_stand_in_for_a_copy(clone):
    model, fast = pair()
    fast.register_forward_hook(double)
    fast.owner = types.SimpleNamespace(model=fast)
    twin, expected = clone(fast), model(X) * 2
    nn.init.zeros_(model.linear.weight)
    assert isinstance(twin, Net) and twin.owner.model is twin
    assert_close(twin(X), expected)
    assert (twin.compilations, fast.compilations) == (1, 0)


def test_a_shallow_copy_shares_weights_and_not_attributes():
    model, fast = pair()
    twin = copy.copy(fast)
    twin.note = 1
    assert twin.linear is model.linear and not hasattr(model, "note")


def test_the_state_that_the_first_release_pickled_opens():
    model, blank = Net(), CompiledModule.__new__(CompiledModule)
    state = {"_original": model, "_compiled": refimpl.compile(model.forward)}
    blank.__setstate__(vars(nn.Module()) | state | {"_forward_hooks": OrderedDict({0: double})})
    assert isinstance(blank, Net)
    assert_close(blank(X), model(X) * 2)


def test_a_model_keeps_its_own_explain_and_compilations():
    class Explainer(Net):
        compilations = "the model's"

        def explain(self, x=X):
            return self(x).sum()

        def report(self):
            return self.explain(), self.compilations

    model, fast = pair(Explainer)
    assert_close((fast.report()[0], fast.explain(X)), (model.explain(), model.explain()))
    assert fast.report()[1] == "the model's"
    assert fast.compilations == 1 and isinstance(fast.explain(), str)


def test_the_models_class_learns_of_no_subclass():
    registered = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args, **kwargs):
            registered.append(cls)

    class Base(nn.Identity, metaclass=Registering):
        __slots__ = ("size",)

        def __init_subclass__(cls, key):
            registered.append(key)

    model, fast = pair(Base)
    fast.size = 3
    assert registered == [Base] and fast.size == model.size == 3 and isinstance(fast, Base)


@pytest.mark.parametrize("when", ["before", "on the model", "on the stand-in"])
def test_a_parametrization_takes_effect(when):
    model = nn.Linear(4, 4)
    fast = None if when == "before" else refimpl.compile(model)
    parametrize.register_parametrization(fast if "stand-in" in when else model, "weight", nn.Tanh())
    fast = fast or refimpl.compile(model)
    assert_close((fast(X), fast.weight), (model(X), model.weight))
    assert_close(copy.deepcopy(fast).weight, model.weight)
    parametrize.remove_parametrizations(fast, "weight")
    assert type(model) is nn.Linear and fast.weight is model.weight


def test_a_stand_in_may_be_compiled_again_or_be_part_of_a_model():
    model, fast = pair()
    again, outer = refimpl.compile(fast), refimpl.compile(nn.Sequential(fast, nn.Tanh()))
    assert isinstance(again, Net)
    assert_close(outer(X), model(X).tanh())
    fast.register_forward_hook(double)
    assert_close((again(X), outer(X)), (model(X) * 2, (model(X) * 2).tanh()))
    assert fast.compilations == 0


def test_it_moves_to_the_device():
    model, fast = pair()
    expected = model.predict(X)
    assert refimpl.to_device(fast) is fast
    assert_close(fast.predict(X), expected)
    assert fast.compilations == 1


def test_it_does_not_outlive_its_last_reference():
    model, fast = pair()
    fast.predict(X)
    gone = weakref.ref(model)
    del model, fast
    gc.collect()
    assert gone() is None


class Driven(nn.Linear):
    def __init__(self, read):
        super().__init__(4, 4)
        self.read, self.outputs, self.phase = read, [], ""

    def forward(self, x):
        print("traced")
        return super().forward(x) * self.read(self)


def drive(read, steps):
    model, fast = pair(lambda: Driven(read))
    fast.trainer = types.SimpleNamespace(model=fast, phase="")
    for step in range(steps):
        fast.trainer.phase = fast.phase = "a" * step
        fast.outputs.append(fast(X))
        assert_close(fast.outputs[-1], nn.Linear.forward(model, X) * read(model))


def test_what_a_training_loop_leaves_on_the_model_stops_costing_traces(capsys):
    drive(lambda model: 1, steps=20)
    assert capsys.readouterr().out.count("traced") <= 4


@pytest.mark.parametrize(
    "read",
    [
        lambda model: len(model.trainer.phase),
        lambda model: len(model.phase),
        lambda model: len(vars(model)["phase"]),
        lambda model: len(copy.copy(model).phase),
    ],
)
def test_it_still_takes_effect_if_forward_reads_it(read):
    drive(read, steps=5)
