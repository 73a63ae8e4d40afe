"""A repeated layer is lowered once, and on a CPU its calls become one loop."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import refimpl
from refimpl.planning.machines import tuned
from refimpl.runtime import layer_loops, repeated_layers
from refimpl.runtime.frame import Frame
from tests.harness import assert_matches_eager, assert_trains_like_eager, first

X = torch.linspace(-1, 1, 32).view(8, 4).mul(7).sin()
CALLS = [(X, first(live, of=8)) for live in (5, 0, 1, 8)]


@pytest.fixture(autouse=True)
def loops(monkeypatch):
    """Shares and loops however little it saves. Lists the loops that are made."""
    monkeypatch.setattr(repeated_layers, "LEAST_SAVED", 2)
    monkeypatch.setattr(layer_loops, "LEAST_WORK", 0)
    make = layer_loops._LayerLoop.equation
    with mock.patch.object(
        layer_loops._LayerLoop, "equation", autospec=True, side_effect=make
    ) as made:
        yield made


class Stack(nn.Module):
    """`step(linear, h, depth)` is a layer. With `keeps`, each layer's output is returned."""

    def __init__(self, step, depth=6, keeps=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))
        self.step, self.keeps = step, keeps

    def forward(self, x, keep):
        outputs = [x[keep]]
        for depth, layer in enumerate(self.layers):
            outputs.append(self.step(layer, outputs[-1], depth))
        return outputs if self.keeps else outputs[-1]


def residual(linear, h, depth):
    return h + linear(h).tanh()


def centred(linear, h, depth):
    return linear(h - h.sum(0) / 8).tanh()


def assert_infers_like_eager(model, *calls):
    fast = refimpl.compile(model)
    with torch.no_grad():
        for args in calls:
            assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-5)


def nodes_lowered(model):
    with mock.patch.object(Frame, "_step", autospec=True, side_effect=Frame._step) as step:
        assert_infers_like_eager(model, CALLS[0])
    return sum(type(call.args[0]) is Frame for call in step.call_args_list)


def test_more_layers_take_no_more_lowering(monkeypatch):
    shared = nodes_lowered(Stack(residual, 6))
    assert nodes_lowered(Stack(residual, 12)) == shared
    monkeypatch.setattr(repeated_layers, "LEAST_SAVED", math.inf)
    assert nodes_lowered(Stack(residual, 6)) > shared


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("step", [residual, centred])
def test_a_loop_gives_each_layer_its_own_weights(step, keeps, loops):
    assert_infers_like_eager(Stack(step, keeps=keeps), *CALLS)
    assert loops.call_count == 1


def test_shared_layers_train():
    assert_trains_like_eager(Stack(centred, keeps=True), *CALLS)


@pytest.mark.sweep
def test_shared_layers_run_through_to_jax():
    assert_matches_eager(Stack(centred), *CALLS)


@pytest.mark.sweep
@pytest.mark.parametrize("step", [residual, centred])
def test_shared_layers_train_in_tiles(step, loops):
    with tuned(least_work=0, step=0, overhead=0, tiles=(4,), bucket_step=2):
        assert_trains_like_eager(Stack(step), *CALLS)
        assert_infers_like_eager(Stack(step), *CALLS)
    # A sum over the rows gives each layer a loop over tiles of its own.
    assert loops.called == (step is residual)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "step",
    [
        lambda linear, h, depth: linear(h).tanh() * (depth + 1),
        lambda linear, h, depth: (
            (linear(h) * (-0.0 if depth == 4 else 0.0)).reciprocal().atan() + h
        ),
        lambda linear, h, depth: torch.sub(*[linear(h).tanh(), h][:: -1 if depth == 4 else 1]),
        lambda linear, h, depth: linear(h).softmax(depth // 4),
    ],
    ids=["constant", "sign of zero", "order of operands", "dimension"],
)
def test_layers_that_differ_are_told_apart(step):
    assert_infers_like_eager(Stack(step), *CALLS)


@pytest.mark.sweep
def test_tied_weights_and_a_missing_bias():
    model = Stack(residual, 8)
    model.layers[3] = model.layers[2]
    model.layers[5].bias = None
    assert_infers_like_eager(model, *CALLS)


def test_each_layer_updates_its_own_statistics():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(6)))

    eager, fast = build(), refimpl.compile(build())
    with torch.no_grad():
        assert_close(fast(X), eager(X), rtol=1e-4, atol=1e-5)
    assert_close(fast.state_dict(), eager.state_dict())


@pytest.mark.sweep
def test_each_layer_draws_what_it_would_by_itself(monkeypatch):
    model = Stack(lambda linear, h, depth: h + F.dropout(linear(h)), keeps=True)

    def drawn():
        torch.manual_seed(0)
        with torch.no_grad():
            return refimpl.compile(model)(*CALLS[0])

    shared = drawn()
    monkeypatch.setattr(repeated_layers, "LEAST_SAVED", math.inf)
    assert_close(shared, drawn())


class Shuffle(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.order = nn.Linear(4, 4), nn.Buffer(torch.randperm(4))

    def forward(self, h):
        return self.linear(h).index_select(1, self.order)


def test_a_failed_check_names_the_first_layer_that_fails():
    model = nn.Sequential(*(Shuffle() for _ in range(6)))
    assert_infers_like_eager(model, (X,))
    model[3].order[0] = model[5].order[0] = 4
    with torch.no_grad(), pytest.raises(refimpl.CheckError, match="index_select in 3"):
        refimpl.compile(model)(X)


def test_integers_that_outgrow_32_bits_in_a_late_layer():
    def growing(x):
        n = (x > 0).long()
        for _ in range(6):
            n = n * 1000 + 1
        return n

    assert_infers_like_eager(growing, (X,))


@pytest.mark.sweep
def test_encoder_layers_train_over_kept_tokens(loops):
    model = Stack(lambda layer, h, depth: layer(h[:, None])[:, 0])
    model.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8, 0.0) for _ in range(6))
    assert_trains_like_eager(model, CALLS[0], CALLS[3])
    assert_infers_like_eager(model, CALLS[0], CALLS[3])
    assert loops.called
