import copy
from functools import partial

import jax
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn, optim
from torch.testing import assert_close

import refimpl
from refimpl.frontends.device import views
from tests.frontends.device.loops import (
    ALLOWANCE,
    Classifier,
    assert_trains_on_device,
    batch,
    train,
)
from tests.harness import first

# Adam's step divides rounding errors by `eps` where a gradient is near zero.
ADAM = {"lr": 0.01, "eps": 1e-4}
QUICK = {
    "AdamW": partial(optim.AdamW, **ADAM),
    "fused AdamW": partial(optim.AdamW, **ADAM, fused=True),
    "foreach SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
}
OTHERS = {
    "fused Adam": partial(
        optim.Adam, **ADAM, weight_decay=0.1, amsgrad=True, maximize=True, fused=True
    ),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, fused=True),
    "fused Adagrad": partial(optim.Adagrad, **ADAM, lr_decay=0.1, weight_decay=0.1, fused=True),
    **{
        f"{name}, foreach={foreach}": partial(getattr(optim, name), **options, foreach=foreach)
        for name, options in {
            **dict.fromkeys(["Adam", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop"], ADAM),
            **{"Adadelta": {}, "ASGD": {}, "Adafactor": {}},
        }.items()
        for foreach in (False, True)
    },
}


@pytest.fixture(scope="module")
def compiled():
    return refimpl.compile(lambda model, *args: model(*args))


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.sweep) for name in OTHERS)]
)
def test_a_loop_matches_eager_and_moves_only_its_batch(name, compiled):
    assert_trains_on_device((QUICK | OTHERS)[name], compiled=compiled)


def test_without_to_device_the_same_count_sees_the_weights_move(compiled):
    model = Classifier()
    _, extra = train(partial(compiled, model), model, optim.SGD(model.parameters(), 0.1), steps=2)
    assert extra > 3 * sum(weight.nbytes for weight in model.parameters()) > ALLOWANCE


def test_many_small_parameters_stay_on_the_device():
    weights = refimpl.to_device(nn.ParameterList(torch.randn(8) for _ in range(600)))
    optimiser = optim.AdamW(weights.parameters())
    for _ in range(2):
        with refimpl.count_transfers() as moved:
            for weight in weights:
                weight.grad = weight.detach() * 2
            optimiser.step()
    assert moved.to_host == 0 and moved.to_device < 100


def test_a_loss_outside_the_model_stays_on_the_device_whatever_the_live_size():
    def step(model, live):
        x, labels = torch.ones(64, 4).cumsum(0).sin(), torch.arange(live)
        logits = model(x, first(live, of=64))
        (F.cross_entropy(logits, labels) + logits.square().mean()).backward()

    layer, twin = (copy.deepcopy(each) for each in [nn.Linear(4, 512)] * 2)
    fast = refimpl.compile(lambda x, keep: layer(x[keep]))
    refimpl.to_device(layer)
    for live in range(33, 41):
        programs = len(jax.devices()[0].client.live_executables())
        with refimpl.count_transfers() as moved:
            step(fast, live)
        step(lambda x, keep: twin(x[keep]), live)
        assert moved.to_device + moved.to_host < 4096
    assert len(jax.devices()[0].client.live_executables()) <= programs
    assert_close(layer.weight.grad, twin.weight.grad)


@pytest.mark.parametrize("select", [lambda y: y[:, 0], lambda y: y.gather(1, y.argmax(1, True))])
def test_the_gradient_of_a_small_selection_is_made_on_the_device(select):
    eager, x = nn.Linear(4, 4096), torch.randn(4, 4)
    layer = refimpl.to_device(copy.deepcopy(eager))
    with refimpl.count_transfers() as moved:
        for run in (refimpl.compile(layer), eager):
            select(run(x)).square().sum().backward()
    assert moved.to_device + moved.to_host < 1024
    assert_close(layer.weight.grad, eager.weight.grad)


@pytest.mark.parametrize("is_told", [True, False])
def test_state_that_an_optimiser_has_already_follows_its_model(is_told, compiled):
    model = Classifier()
    optimiser = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    train(model, model, optimiser, steps=1)
    twin, twins = copy.deepcopy((model, optimiser))
    refimpl.to_device(model)
    if is_told:
        assert refimpl.to_device(optimiser) is optimiser
    steps = 1 if is_told else 2
    losses, extra = train(partial(compiled, model), model, optimiser, steps)
    assert_close(losses, train(twin, twin, twins, steps)[0], rtol=1e-4, atol=1e-5)
    assert extra <= ALLOWANCE


@pytest.mark.parametrize(
    ("weights", "axis_type"),
    [
        (P("data"), AxisType.Explicit),
        pytest.param(P(), AxisType.Auto, marks=pytest.mark.sweep),
    ],
    ids=["fully sharded", "data-parallel"],
)
def test_a_mesh_trains_as_one_device_does(weights, axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))

    def where(name, tensor):
        return NamedSharding(mesh, weights if tensor.ndim else P())

    place = partial(refimpl.to_device, where=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        model, optimiser = assert_trains_on_device(QUICK["AdamW"], where, place=place)
    weight, rows = model.last.weight, 16 if weights == P("data") else 64
    model(*batch(0)).backward()
    for tensor in (weight, optimiser.state[weight]["exp_avg"], model.norm.running_var):
        shards = views.read(tensor).array().addressable_shards
        assert [len(shard.data) for shard in shards] == [rows] * 4


def test_an_update_reuses_its_buffers_unless_a_backward_pass_needs_them():
    layer = refimpl.to_device(nn.Linear(8, 8, bias=False))
    x, old = torch.ones(1, 8, requires_grad=True), layer.weight.detach().sum(0)
    loss = refimpl.compile(layer)(x).sum()
    for is_needed in (True, False):
        array = views.read(layer.weight).array()
        layer.weight.data.add_(1)
        views.read(layer.weight).array()
        assert array.is_deleted() != is_needed
    loss.backward()
    assert_close(x.grad[0], old)


def test_replaced_state_is_donated_and_survives_a_failed_check():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(4, 8))

        def forward(self, x, place):
            self.rows.mul_(2)
            self.rows[place] = x

    eager, model = Cache(), refimpl.to_device(Cache())
    fast = refimpl.compile(model)
    for place in (0, 1, 2):
        array, args = views.read(model.rows).array(), (torch.randn(1, 8), torch.tensor([place]))
        fast(*args), eager(*args)
    assert array.is_deleted()
    kept = model.rows.clone()
    for _ in range(2):
        with pytest.raises(refimpl.CheckError):
            fast(torch.ones(1, 8), torch.tensor([4]))
        assert_close((model.rows, kept), (eager.rows, eager.rows))
        kept = eager.rows


def test_running_out_of_memory_names_the_buffers_and_loses_nothing():
    norm = refimpl.to_device(nn.BatchNorm1d(1))
    fast = refimpl.compile(lambda x: norm(x) * x.T, memory_limit=2**50)
    eager, x = nn.BatchNorm1d(1), torch.randn(4, 1)
    for _ in range(2):
        assert_close(fast(x), eager(x) * x.T)
        with pytest.raises(refimpl.BoundError, match=r"4096 GiB .*mul") as raised:
            fast(torch.randn(2**20, 1))
        assert isinstance(raised.value, torch.OutOfMemoryError)
        assert_close(norm.state_dict(), eager.state_dict())
