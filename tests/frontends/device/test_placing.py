import copy
import dataclasses

import jax
import pytest
import torch
import transformers
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.testing import assert_close

import refimpl
from refimpl.frontends.device.tensor import DeviceTensor

X = torch.arange(24.0).view(4, 6).sin()


def by_rows():
    return NamedSharding(Mesh(jax.devices()[:4], "rows"), P("rows"))


def test_a_module_keeps_its_parameters_their_ties_gradients_and_hooks():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    weight = model[1].weight = model[0].weight
    weight.label, seen = "tied", []
    weight.register_hook(lambda gradient: gradient * 2)
    weight.register_post_accumulate_grad_hook(seen.append)
    fast = refimpl.compile(model)
    plain = fast(X)
    plain.sum().backward()
    plain, gradient = plain.detach(), weight.grad.clone()
    assert refimpl.to_device(fast) is fast
    assert model[0].weight is model[1].weight is weight and weight.label == "tied"
    (output := fast(X)).sum().backward()
    assert type(plain) is torch.Tensor and type(output) is type(weight.grad) is DeviceTensor
    assert_close((output, weight.grad), (plain, 2 * gradient))
    assert len(seen) == 2 and fast.compilations == 1


def test_views_of_one_storage_stay_tied():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 6))
    model[1].weight.data = model[0].weight.data.T
    model.register_buffer("row", model[0].weight.data[1])
    expected = model[0].weight.detach() + 1
    refimpl.to_device(model)[0].weight.data.add_(1)
    assert_close((model[1].weight.detach(), model.row), (expected.T, expected[1]))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "build", [lambda: nn.GRU(6, 2), lambda: nn.utils.weight_norm(nn.Linear(6, 2))]
)
def test_a_module_that_caches_its_weights_is_moved(build):
    model = build()
    expected = model(X)[0].detach()
    assert_close(refimpl.compile(refimpl.to_device(model))(X)[0], expected)
    assert {type(weight) for weight in model.parameters()} == {DeviceTensor}


def test_a_result_that_reads_no_operand_is_on_their_device():
    layer = refimpl.to_device(nn.Linear(6, 4), jax.devices()[2])
    assert_close(layer.bias + refimpl.compile(torch.zeros_like)(layer.bias), layer.bias)
    refimpl.compile(lambda: layer.bias.sum())().backward(torch.tensor(1.0))
    assert_close(layer.bias - layer.bias.grad, layer.bias - 1)


def test_a_dataclass_is_given_anew():
    batch = dataclasses.make_dataclass("Batch", ["x"], frozen=True)(X)
    assert type(refimpl.to_device([batch])[0].x) is DeviceTensor and batch.x is X


def test_a_pytree_is_given_anew_with_its_names():
    names = []
    batch = {"x": X, "rest": [X, 3, transformers.BatchEncoding({"ids": torch.arange(2)})]}
    moved = refimpl.to_device(batch, lambda name, tensor: names.append(name))
    assert type(X) is torch.Tensor and moved["x"] is moved["rest"][0] and moved["rest"][1] == 3
    assert type(moved["x"]) is type(moved["rest"][2].ids) is DeviceTensor
    assert names == ["['x']", "['ids']"]
    moved["x"].zero_()
    assert X.any()


def test_a_gradient_goes_back_through_a_move():
    x = X.clone().requires_grad_()
    refimpl.compile(torch.sin)(refimpl.to_device(x * 2)).sum().backward()
    assert_close(x.grad, 2 * (2 * X).cos())


def test_explain_names_the_devices():
    layer = nn.Linear(6, 4)
    fast = refimpl.compile(layer)
    for where, named in ((jax.devices()[2], "(cpu:2)"), (by_rows(), "4 x cpu (cpu:0, cpu:1,")):
        expected = layer(X).tolist()
        refimpl.to_device(layer, where)
        assert_close(fast(X).tolist(), expected, rtol=1e-5, atol=1e-5)
        assert named in fast.explain()


def test_a_sharding_that_does_not_divide_names_the_tensor_and_moves_nothing():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3))
    with pytest.raises(refimpl.RefimplError, match=r"1\.weight, of shape \(3, 4\)"):
        refimpl.to_device(model, by_rows())
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_a_weight_that_a_graph_holds_is_named_and_nothing_moves():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3))
    state, view = copy.deepcopy(model.state_dict()), model[1].bias[:2]
    with pytest.raises(refimpl.RefimplError, match=r"1\.bias can't be moved"):
        refimpl.to_device(model)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter} and len(view) == 2
    assert_close(model.state_dict(), state)


def test_tensors_on_two_devices_are_named():
    layer = refimpl.to_device(nn.Linear(6, 4))
    x = refimpl.to_device(X, jax.devices()[1])
    with pytest.raises(refimpl.RefimplError, match=r"input.* is on cpu:1, but weight is on cpu:0"):
        refimpl.compile(layer)(x)
    with pytest.raises(refimpl.RefimplError, match=r"weight is on cpu:0"):
        layer.weight + x


@pytest.mark.parametrize(
    ("value", "where", "error", "message"),
    [
        (3, None, TypeError, "not int"),
        (X, "cuda", TypeError, "the tensor must be a jax.Device"),
        (nn.LazyLinear(2), None, refimpl.UnsupportedError, "weight has no shape"),
        (nn.Linear(2, 2, device="meta"), None, refimpl.UnsupportedError, "weight is on the meta"),
        ({"a": X.to_sparse()}, None, refimpl.UnsupportedError, r"\['a'\] is sparse"),
    ],
)
def test_bad_input_is_named(value, where, error, message):
    with pytest.raises(error, match=message):
        refimpl.to_device(value, where)


def test_tracing_takes_a_model_that_is_on_the_device():
    layer = refimpl.to_device(nn.Linear(6, 4))
    net = refimpl.to_jax(layer, (X,))
    assert_close(torch.tensor(net.apply(net.params, {}, X.numpy())[0].tolist()), layer(X))
    assert_close(refimpl.trace(layer, (X,)).module()(X), layer(X))
