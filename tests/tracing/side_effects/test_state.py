"""Weights wherever the model keeps them, and what it changes about itself."""

import copy
import functools

import pytest
import torch
from torch import nn

import refimpl
from refimpl.tracing import capture
from refimpl.tracing.origin import origin_of
from tests.tracing.checks import assert_same, first, nodes_of, rows

GLOBAL_LAYER = nn.Linear(4, 4)


class Running(nn.Module):
    """Runs `step(self, x)` as its forward."""

    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.log = step, 0, []
        self.layer, self.scale = nn.Linear(4, 4), torch.ones(4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("scratch", torch.ones(4), persistent=False)

    def forward(self, x):
        return self.step(self, x)

    def encode(self, x):
        return self.layer(x)


def test_a_module_keeps_its_own_names():
    model = Running(lambda self, x: x * self.scale + self.scratch)
    model.tied = model.layer
    program = refimpl.trace(model, (rows(8, 4),))
    assert set(program.state_dict) == set(model.state_dict())
    assert set(program.graph_signature.buffers) == {"total", "scratch"}
    assert program.graph_signature.lifted_tensor_constants == ("scale",)


def test_weights_reached_from_a_function_are_the_live_ones():
    model, shift = Running(None), torch.ones(4, requires_grad=True)
    captured = capture(lambda x: GLOBAL_LAYER(model.encode(x)) + shift, (rows(8, 4),))
    states = {state.name: state for state in captured.state.values()}
    assert states["model.layer.weight"].tensor is model.layer.weight
    assert (states["GLOBAL_LAYER.bias"].owner, states["GLOBAL_LAYER.bias"].attribute) == (
        GLOBAL_LAYER,
        "bias",
    )
    assert states["shift"].tensor is shift
    assert {model.layer, GLOBAL_LAYER} <= set(captured.modules)


@pytest.mark.parametrize(
    "wrap", [lambda m: m.encode, lambda m: lambda x: m.encode(x), lambda m: functools.partial(m)]
)
def test_a_lone_module_needs_no_prefix(wrap):
    program = refimpl.trace(wrap(Running(Running.encode)), (rows(8, 4),))
    assert program.graph_signature.parameters == ("layer.weight", "layer.bias")


def test_nodes_name_the_module_the_op_and_the_line():
    def stretch(self, x):
        return x.repeat_interleave(x[:, 0].long().abs(), dim=0)

    model = nn.Sequential(nn.Identity(), nn.Sequential(Running(stretch)))
    origin = origin_of(nodes_of(refimpl.trace(model, (rows(8, 4),)))[-1])
    assert (origin.module, origin.op, origin.file) == ("1.0", "repeat_interleave", __file__)
    assert origin.code.startswith("return x.repeat_interleave")


def in_place(self, x):
    self.total += x.sum(0)
    self.scale.mul_(2)
    return self.total * self.scale


def rebound(self, x):
    old = self.total
    self.total, self.scratch = self.scratch + x.sum(0), self.total
    return old, self.total


def clipped(self, x):
    self.layer.weight.data.mul_(0.5)
    return self.layer(x)


def set_up_once(self, x):
    self.ready = True
    return x + 1


@pytest.mark.parametrize("step", [in_place, rebound, clipped, set_up_once])
def test_updates_repeat_on_each_call(step):
    torch.manual_seed(0)
    model = Running(step)
    eager = copy.deepcopy(model)
    before = model.total
    module = refimpl.trace(model, (rows(8, 4),)).module()
    assert model.total is before
    assert_same(model.state_dict(), eager.state_dict())
    with torch.no_grad():
        for _ in range(3):
            assert_same(module(rows(8, 4)), eager(rows(8, 4)))


def counts(self, x):
    self.count += 1
    return x


def first_call_differs(self, x):
    x = x if self.count else x * 2
    self.count = 1
    return x


def stores(self, x):
    self.aux = x.sum()
    return x


def appends(self, x):
    self.log.append(x.sum())
    return x


@pytest.mark.parametrize("step", [counts, first_call_differs, stores, appends])
def test_other_side_effects_are_refused_and_undone(step):
    model = Running(step)
    with pytest.raises(refimpl.TraceError, match=r"self\.(count|aux|log).*\n  test_state.py:\d+"):
        refimpl.trace(model, (rows(8, 4),))
    assert (model.count, model.log, hasattr(model, "aux")) == (0, [], False)


def test_a_tally_outside_the_model_counts_traces():
    calls = []
    refimpl.trace(Running(lambda self, x: calls.append(1) or x), (rows(8, 4),))
    assert calls == [1]


def test_a_counter_outside_the_model_is_refused_if_the_graph_depends_on_it():
    count = 0

    def model(x):
        nonlocal count
        count += 1
        return x * count

    with pytest.raises(refimpl.TraceError, match="changes count"):
        refimpl.trace(model, (rows(8, 4),))
    assert count == 0


def test_a_tensor_left_in_a_class_is_refused_and_undone():
    class Kept:
        last = None

    with pytest.raises(refimpl.TraceError, match=r"stores a tensor in Kept\.last"):
        refimpl.trace(lambda x: setattr(Kept, "last", x.sum()), (rows(8, 4),))
    assert Kept.last is None


def test_a_hook_that_collects_tensors_is_refused_and_undone():
    model, seen = nn.Sequential(nn.ReLU()), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    with pytest.raises(refimpl.TraceError, match="stores a tensor in seen"):
        refimpl.trace(model, (rows(8, 4),))
    assert seen == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: nn.LSTM(4, 2),
    ],
)
def test_layers_that_cache_weights(layer):
    model = layer()
    program = refimpl.trace(lambda x, keep: model(x[keep].T @ x[keep]), (rows(8, 4), first(3)))
    assert_same(program.module()(rows(8, 4), first(8)), model(rows(8, 4).T @ rows(8, 4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.BCEWithLogitsLoss(pos_weight=torch.tensor(5.0))(x, x.sigmoid()),
        lambda x: nn.CrossEntropyLoss(weight=x[0].abs())(x, x.argmin(1)),
        lambda x: nn.BatchNorm1d(4)(x),
        lambda x: nn.Sequential(nn.LayerNorm(4), nn.Softmax(1))(x),
    ],
)
def test_a_module_built_inside_the_model_is_no_state(function):
    program = refimpl.trace(function, (rows(8, 4),))
    assert not program.state_dict
    x = torch.randn(8, 4)
    assert_same(program.module()(x), function(x))


def test_a_first_call_may_set_the_model_up_with_ops_that_later_calls_use_too():
    class Scaled(torch.nn.Module):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = torch.tensor(float(len(x))).log2().item()
            return x.log2() * torch.tensor([self.scale])

    x = torch.arange(1.0, 9)
    torch.testing.assert_close(refimpl.trace(Scaled(), (x,)).module()(x), Scaled()(x))
