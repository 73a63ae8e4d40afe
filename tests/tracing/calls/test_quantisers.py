"""Quantisation-aware training: outputs, gradients and observers are eager's after every call."""

import copy
from functools import partial

import jax
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import refimpl
from tests.harness import assert_close, scattered, to_jax_args, torch_gradients
from tests.lowerings.poison import poisoned_padding

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

BY_CHANNEL = {"dtype": torch.qint8, "quant_min": -128, "quant_max": 127}
BY_CHANNEL |= {"qscheme": torch.per_channel_symmetric}
MOVING, MOVING_BY_CHANNEL = tq.MovingAverageMinMaxObserver, tq.MovingAveragePerChannelMinMaxObserver


class Network(nn.Module):
    def __init__(self, activation, weight):
        super().__init__()
        self.before, self.after, self.of_weight = activation(), activation(), weight()
        self.weight = nn.Parameter(torch.randn(3, 4))

    def forward(self, x, keep):
        return self.after(self.before(x[keep]) @ self.of_weight(self.weight).T).relu_()


def learnable(**options):
    return lambda: _LearnableFakeQuantize(**options)


KINDS = {
    "plain": (tq.default_fake_quant, tq.default_per_channel_weight_fake_quant),
    "fused": (tq.default_fused_act_fake_quant, tq.default_fused_per_channel_wt_fake_quant),
    "symmetric": (tq.default_weight_fake_quant, tq.default_fused_wt_fake_quant),
    "extremes": (
        tq.FakeQuantize.with_args(observer=tq.MinMaxObserver),
        tq.FakeQuantize.with_args(observer=tq.PerChannelMinMaxObserver, **BY_CHANNEL),
    ),
    "fixed": (tq.default_fixed_qparams_range_neg1to1_fake_quant, tq.default_embedding_fake_quant),
    "observers": (MOVING, tq.PerChannelMinMaxObserver),
    "learnable": (
        learnable(observer=MOVING),
        learnable(observer=MOVING_BY_CHANNEL, channel_len=3, **BY_CHANNEL),
    ),
}


def kinds(quick):
    marks = {True: (), False: pytest.mark.sweep}
    return pytest.mark.parametrize(
        "kind", [pytest.param(x, marks=marks[x in quick]) for x in KINDS]
    )


def batch(live, step):
    return torch.randn(8, 4) * (1 + step), scattered(live, of=8)


def assert_same_step(fast, twin, model, args, gradients=True):
    with poisoned_padding():
        found = torch_gradients(fast, args, list(twin.parameters()))
    expected = torch_gradients(model, args, list(model.parameters()))
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
    for ours, eager in zip(found[1], expected[1], strict=True) if gradients else ():
        eager = torch.zeros_like(ours) if eager is None and ours is not None else eager
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@kinds(quick=["plain"])
def test_compile_follows_eager_through_empty_batches_and_switches(kind):
    model = Network(*KINDS[kind])
    fast = refimpl.compile(twin := copy.deepcopy(model))
    switches = {4: tq.disable_observer, 5: tq.disable_fake_quant, 6: tq.enable_observer}
    for step, live in enumerate([0, 5, 1, 0, 8, 6, 7]):
        for each in (model, twin) if step in switches else ():
            each.apply(switches[step])
        # With no rows, eager's learnable op gives the scale itself as the scale's gradient.
        assert_same_step(fast, twin, model, batch(live, step), bool(live) or kind != "learnable")
    assert fast.compilations <= 2


@kinds(quick=["fused"])
def test_to_jax_takes_a_new_model_and_leaves_it_new(kind):
    model = Network(*KINDS[kind])
    before = copy.deepcopy(model.state_dict())
    net = refimpl.to_jax(model, batch(3, 0))
    torch.testing.assert_close(model.state_dict(), before)

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def gradient(params, buffers, *args):
        y, effects = net.apply(params, buffers, *args)
        return y.data.sum(), (y, effects)

    params, buffers = net.params, net.buffers
    for step, live in enumerate([0, 5, 1, 0, 8]):
        args = batch(live, step)
        found, (y, effects) = gradient(params, buffers, *to_jax_args(args))
        effects.check()
        params, buffers = params | effects.params, effects.buffers
        model.zero_grad()
        (expected := model(*args)).sum().backward()
        assert_close(y, expected.detach())
        assert_close(found["weight"], model.weight.grad)
        state = params | buffers
        assert_close(list(state.values()), [model.state_dict()[name] for name in state])


@pytest.mark.sweep
@pytest.mark.parametrize("scaled", [False, True])
def test_scales_and_zero_points_are_learnt(scaled):
    narrow = {"quant_min": -4, "quant_max": 3, "dtype": torch.qint8, "use_grad_scaling": scaled}
    by_channel = {"channel_len": 3, "qscheme": torch.per_channel_affine}
    model = Network(
        learnable(observer=MOVING, **narrow),
        learnable(observer=MOVING_BY_CHANNEL, **narrow, **by_channel),
    )
    model(*batch(8, 0))
    for quantiser in model.children():
        quantiser.enable_param_learning()
    fast = refimpl.compile(twin := copy.deepcopy(model))
    for step, live in enumerate([5, 1, 8]):
        assert_same_step(fast, twin, model, batch(live, step))
        for ours, eager in zip(twin.parameters(), model.parameters(), strict=True):
            ours.data.copy_(eager.data.add_(torch.rand_like(eager) / 3))
    assert fast.compilations == 1


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantise = tq.QuantStub()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU())
        self.head = nn.Linear(3, 2)

    def forward(self, x, keep):
        return self.head(self.body(self.quantise(x[keep])).mean((2, 3)))


@pytest.mark.sweep
@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("backend", ["x86", "qnnpack"])
def test_a_prepared_model_trains(backend, version):
    model = Images()
    model.qconfig = tq.get_default_qat_qconfig(backend, version)
    model = tq.prepare_qat(tq.fuse_modules_qat(model, [["body.0", "body.1", "body.2"]]))
    fast = refimpl.compile(twin := copy.deepcopy(model))
    for live in (5, 1, 0, 8):
        assert_same_step(fast, twin, model, (torch.randn(8, 2, 5, 5), scattered(live, of=8)))
    assert fast.compilations <= 2


@pytest.mark.sweep
def test_a_quantiser_that_is_off_returns_its_own_input():
    quantiser = tq.FakeQuantize()

    def function(x):
        y = 2 * x
        return quantiser(y).relu_(), y

    fast, x = refimpl.compile(function), torch.randn(5)
    for on in (True, False):
        quantiser.enable_fake_quant(on)
        torch.testing.assert_close(fast(x), function(x))


@pytest.mark.sweep
def test_an_observer_of_ones_own_runs_as_written():
    class Halving(tq.MinMaxObserver):
        def forward(self, x):
            return super().forward(x / 2)

    model = Network(tq.FakeQuantize.with_args(observer=Halving), nn.Identity)
    fast = refimpl.compile(twin := copy.deepcopy(model))
    for step, live in enumerate([0, 5, 8]):
        assert_same_step(fast, twin, model, batch(live, step))


def test_a_buffer_that_is_read_before_it_is_resized_is_refused():
    quantiser = tq.default_per_channel_weight_fake_quant()
    with pytest.raises(refimpl.TraceError, match="Call the model once"):
        refimpl.trace(lambda x: quantiser(x * quantiser.scale), (torch.randn(3, 3),))
    assert quantiser.activation_post_process.min_val.shape == (0,)


@pytest.mark.sweep
def test_to_jax_needs_sized_buffers_where_the_model_branches():
    quantiser = tq.default_per_channel_weight_fake_quant()

    def function(x):
        return quantiser(x) if x.sum() > 0 else quantiser(3 * x)

    x = torch.rand(3, 4)
    with pytest.raises(refimpl.TraceError, match="Call the model eagerly"):
        refimpl.to_jax(function, (x,))
    function(x)
    net = refimpl.to_jax(function, (x,))
    buffers = net.buffers
    for each in (-x, 2 * x):
        y, effects = net.apply(net.params, buffers, each.numpy())
        buffers = effects.buffers
        assert_close([y, buffers["scale"]], [function(each), quantiser.scale])


@pytest.mark.sweep
def test_a_histogram_is_refused_until_its_observer_is_off():
    quantiser, x = tq.default_histogram_fake_quant(), torch.randn(20)
    with pytest.raises(refimpl.TraceError, match="HistogramObserver"):
        refimpl.compile(quantiser)(x)
    quantiser(x)
    quantiser.disable_observer()
    torch.testing.assert_close(refimpl.compile(quantiser)(x), quantiser(x))
