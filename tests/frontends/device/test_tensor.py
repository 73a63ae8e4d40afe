"""A device tensor is a torch.Tensor for every purpose."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

import refimpl
from refimpl.frontends.device.memory import memory_of
from refimpl.frontends.device.tensor import DeviceTensor

X = torch.arange(24.0).view(4, 6).sin()


def on_device(x):
    """State whose values the host has never held."""
    return refimpl.to_device(nn.Parameter(x, requires_grad=False))


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "numpy": lambda x: torch.tensor(x.numpy()),
    "asarray": lambda x: torch.tensor(np.asarray(x.T)),
    "tolist": lambda x: x[1:3, ::2].tolist(),
    "item": lambda x: (x[1, 2].item(), float(x[0, 1]), bool(x[0, 0]), f"{x[2, 2]:.3f}"),
    "list of scalars": lambda x: (
        torch.tensor([x.sum(), x[0, 1]]),
        torch.tensor([x.argmax(), x.argmin()]),
        x.new_tensor([x.max()]),
        x.new([1, 2]),
    ),
    "foreach": lambda x: (
        torch._foreach_norm([x, x[0]], 1, dtype=torch.float64),
        torch._foreach_pow(2.0, [x]),
        torch._foreach_addcmul([x], [x], [x], torch.tensor([0.5])),
        torch._foreach_maximum([x, x], [0.5, -1]),
        torch._foreach_max([x]),
    ),
    "repr": lambda x: [ord(letter) for letter in repr(x) + str(x[0])],
    "dlpack": lambda x: (torch.from_dlpack(x), torch.tensor(np.from_dlpack(x))),
    "pointer": lambda x: list(ctypes.string_at(x[1].data_ptr(), 8)),
    "storage": lambda x: x.untyped_storage().tolist(),
    "set_": lambda x: torch.empty(0).set_(x),
    "save": saved_and_loaded,
    "pickle": lambda x: pickle.loads(pickle.dumps(x[1:])),
    "deepcopy": lambda x: copy.deepcopy([x, x[1]]),
    "copy": copy.copy,
    "into plain": lambda x: torch.zeros(4, 6).copy_(x).add_(x),
    "views": lambda x: (x.T + 1, x[1:, 2] * 2, x[0].expand(3, 6) - 1, x.unfold(1, 3, 2).sum(2)),
    "other dtype": lambda x: (
        x.view(torch.int32) + 1,
        torch.view_as_complex(x.view(4, 3, 2)).conj() * 2,
    ),
    "data-dependent": lambda x: (x[x > 0], x.nonzero(), x.round().unique()),
    "several results": lambda x: (*x.max(0), *torch.linalg.svdvals(x), *x.split(3)),
    "numbers": lambda x: (x * 2, x * 2.5, x**2, x.long() * 2**40, x.double() * 0.1, x > 0.5),
    "exact numbers": lambda x: (
        (torch.full_like(x, 0.1, dtype=torch.float64) - 0.1) * 1e9,
        [(x.abs() * zero).signbit() for zero in (0.0, -0.0)],
        x.masked_fill(x > 0, -torch.inf),
    ),
    "random": lambda x: (torch.manual_seed(0) and torch.randn_like(x), x.clone().uniform_()),
    "sparse": lambda x: x.to_sparse().to_dense(),
    "inference": torch.inference_mode()(lambda x: x.T.reshape(-1).to(torch.float64)[1:] + 1),
    "autocast": torch.autocast("cpu")(lambda x: x.round() @ x.round().T),
}


@pytest.mark.parametrize("name", READS)
def test_reading_gives_the_current_values(name):
    found, expected = (READS[name](x.add_(1).detach()) for x in (on_device(X), X.clone()))
    if name == "item":
        assert found == expected
    else:
        assert_close(found, expected)


WRITES = {
    "in place": lambda w: w.detach().mul_(2),
    "one element": lambda w: w.data[1, 2].add_(1),
    "transposed": lambda w: w.data.T.copy_(X.T),
    "mask": lambda w: w.data.__setitem__(w > 0, 0),
    "out": lambda w: torch.add(w.data, 1, out=w.data),
    "init": lambda w: torch.manual_seed(0) and nn.init.orthogonal_(w),
    "numpy": lambda w: w.detach().numpy().__setitem__((1, 2), 7),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).zero_(),
    "pointer": lambda w: ctypes.memset(w.data_ptr(), 0, 4),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "data": lambda w: setattr(w, "data", w.data * 3),
    "plain data": lambda w: setattr(w, "data", X.T.contiguous().T * 3),
    "set_": torch.no_grad()(lambda w: w.set_(X * 3)),
    "apply_": lambda w: w.data.apply_(abs),
    "vector": lambda w: nn.utils.vector_to_parameters(X.flatten() * 2, [w]),
    "shared": lambda w: w.share_memory_().data.add_(1),
}


@pytest.fixture(scope="module")
def forward():
    return refimpl.compile(lambda layer, x: layer(x))


@pytest.mark.parametrize("name", WRITES)
def test_a_write_by_any_route_shows_on_the_next_call(name, forward):
    eager = nn.Linear(6, 4)
    layer = refimpl.to_device(copy.deepcopy(eager))
    forward(layer, X)
    for each in (layer, eager):
        WRITES[name](each.weight)
    assert_close(forward(layer, X), eager(X))
    with refimpl.count_transfers() as moved:
        layer.weight.data.add_(1)
        forward(layer, X)
    assert (moved.to_host == 0) == (name != "shared")


@pytest.mark.parametrize("route", ["numpy", "data"])
def test_an_alias_that_is_kept_stays_in_step_both_ways(route, forward):
    layer = refimpl.to_device(nn.Linear(6, 4, bias=True))
    if route == "numpy":
        alias = torch.from_numpy(layer.weight.detach().numpy())
    else:
        layer.weight.data = alias = X.clone()
    for _ in range(2):
        before = alias.clone()
        layer.weight.data.add_(1)
        assert_close(alias, before + 1)
        alias[0, 0] = 5
        assert_close(forward(layer, X), X @ alias.T + layer.bias)


def test_reading_weights_through_numpy_uploads_nothing_again(forward):
    layer = refimpl.to_device(nn.Linear(6, 4))
    with refimpl.count_transfers() as moved:
        layer.weight.detach().numpy().sum()
        forward(layer, X)
    assert (moved.to_host, moved.to_device) == (layer.weight.nbytes, X.nbytes)


def test_a_small_part_of_a_large_tensor_is_all_that_is_downloaded():
    x = refimpl.to_device(torch.ones(512, 512))
    with refimpl.count_transfers() as moved:
        assert x[7, :4].tolist() == [1] * 4 and (x * 2).sum().item() == 2 * 512**2
    assert moved.to_host == 20


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: x + torch.ones(5),
        lambda x: x[torch.tensor([9])],
        lambda x: x.long().add_(0.5),
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x[0].expand(4, 6).add_(1),
        lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    ],
)
def test_eagers_errors_are_raised_and_nothing_changes(bad):
    x = on_device(X)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        bad(X.clone())
    with pytest.raises(expected.type) as found:
        bad(x)
    assert str(found.value) == str(expected.value)
    assert_close(x.detach(), X)


def test_a_plain_tensor_that_takes_its_data_raises_until_it_is_moved():
    layer = nn.Linear(6, 4)
    layer.weight.data = on_device(X).data
    with pytest.raises(NotImplementedError):
        layer(X)
    with pytest.raises(refimpl.RefimplError, match=r"\.data.*to_device"):
        refimpl.compile(layer)(X)
    assert_close(refimpl.to_device(layer).weight.detach(), X)


@pytest.mark.parametrize("reload", [saved_and_loaded, lambda state: load(save(state))])
def test_such_a_tensor_is_saved_with_the_current_values(reload):
    layer = nn.Linear(6, 4)
    layer.weight.data = on_device(X) * 2
    assert_close(reload(layer.state_dict())["weight"], X * 2)


def test_a_write_to_a_list_of_tensors_invalidates_a_graph_that_saved_one():
    x = on_device(X)
    loss = (x * torch.ones(6, requires_grad=True)).sum()
    torch._foreach_mul_([x], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_an_eager_encoder_takes_its_way_through_nested_tensors():
    eager = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 4, batch_first=True), 1).eval()
    model, padding = refimpl.to_device(copy.deepcopy(eager)), torch.arange(4)[None] > 2
    assert_close(*(each(X[None], src_key_padding_mask=padding) for each in (model, eager)))


@pytest.mark.sweep
def test_torch_compile_takes_a_model_that_is_on_the_device():
    eager = nn.Linear(6, 4)
    model = refimpl.to_device(copy.deepcopy(eager))
    for run in (torch.compile(model, backend="refimpl"), eager):
        run(X).square().sum().backward()
    assert type(model.weight.grad) is DeviceTensor
    assert_close(model.weight.grad, eager.weight.grad)


def test_the_eager_model_still_trains():
    eager = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.GELU())
    model = refimpl.to_device(copy.deepcopy(eager))
    for each in (model, eager):
        (each(X) * X[:, :4]).sum().backward()
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(model[0].weight.grad, eager[0].weight.grad, rtol=1e-4, atol=1e-4)


def test_a_trace_reads_no_value_of_a_device_tensor():
    scales = on_device(torch.tensor([2.0, 3.0]))
    fast = refimpl.compile(lambda x: x * scales.tolist()[1] if scales.sum() > 0 else x)
    for factor in (1, 2, -1):
        scales.mul_(factor)
        assert_close(fast(X), X * max(scales[1].item(), 1))


def test_saved_files_open_without_refimpl(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=4)
    eager = transformers.GPT2LMHeadModel(config)
    model = refimpl.to_device(copy.deepcopy(eager))
    for each in (model, eager):
        for weight in each.parameters():
            weight.data.add_(1)
    model.save_pretrained(tmp_path)
    torch.save([model.state_dict(), dict(model.named_parameters())], tmp_path / "state.pt")
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    state, parameters = torch.load(tmp_path / "state.pt")
    assert_close([loaded.state_dict(), state], [eager.state_dict()] * 2)
    assert state["lm_head.weight"].is_set_to(state["transformer.wte.weight"])
    assert {type(each) for each in parameters.values()} == {nn.Parameter}
    assert b"refimpl" not in pickle.dumps(model) + (tmp_path / "state.pt").read_bytes()


def test_a_deep_copy_stays_on_the_device_and_is_its_own():
    layer = refimpl.to_device(nn.Linear(6, 4))
    with refimpl.count_transfers() as moved:
        twin = copy.deepcopy(layer)
    twin.weight.data.add_(1)
    assert moved.to_host == 0 and type(twin.weight) is DeviceTensor
    assert isinstance(twin.weight, nn.Parameter) and twin.weight.requires_grad
    assert_close(twin.weight, layer.weight + 1)
    assert memory_of(twin.weight).is_state
