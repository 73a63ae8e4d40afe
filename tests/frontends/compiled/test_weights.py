import numpy as np
import pytest
import torch
from torch import nn

import refimpl
from refimpl.frontends.compiled.weights import PlainWeights


def unaligned(*shape):
    """Memory that JAX can't share, as that of a NumPy array often is."""
    return torch.randn(1 + np.prod(shape))[1:].view(shape)


def assert_current(weights, tensor):
    np.testing.assert_array_equal(weights.array(tensor), tensor.numpy())


@pytest.mark.parametrize("make", [torch.randn, unaligned])
def test_an_unchanged_weight_does_not_move(make):
    weights, tensor = PlainWeights(), make(300, 300)
    assert weights.array(tensor) is weights.array(tensor)


@pytest.mark.parametrize("make", [torch.randn, unaligned, lambda *shape: torch.randn(shape).T])
def test_one_element_written_through_data(make):
    weights, tensor = PlainWeights(), make(600, 600)
    weights.array(tensor)
    tensor.data[17, 101] += 1
    assert_current(weights, tensor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: unaligned(1500, 96),
        lambda: unaligned(90, 1200),
        lambda: torch.randn(300, 400).t(),
        lambda: torch.randn(128, 96, 3, 3).contiguous(memory_format=torch.channels_last),
        lambda: torch.randn(300, 600)[:, ::2],
    ],
)
def test_any_row_or_column_written_through_data_in_a_copy(make):
    weights, tensor = PlainWeights(), make()
    for dim, size in enumerate(tensor.shape):
        for index in {*range(0, size, 1 + size // 20), size - 1}:
            weights.array(tensor)
            tensor.data.select(dim, index).add_(1)
            assert_current(weights, tensor)


def test_a_new_version_or_new_memory_moves_a_copy_again():
    weights, tensor = PlainWeights(), unaligned(600, 600)
    weights.array(tensor)
    tensor.data[17, 101] += 1
    torch.autograd.graph.increment_version(tensor)
    assert_current(weights, tensor)
    tensor.data = unaligned(600, 600)
    assert_current(weights, tensor)


def test_inference_tensors_have_no_version():
    with torch.inference_mode():
        weights, tensor = PlainWeights(), unaligned(300, 300)
        weights.array(tensor)
        assert_current(weights, tensor.mul_(2))


@pytest.mark.parametrize("copied", [False, True])
def test_a_fused_optimiser_and_eager_statistics_reach_the_next_call(copied):
    model, x = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300)), torch.randn(4, 300)
    for tensor in model.state_dict(keep_vars=True).values():
        if copied and tensor.ndim:
            tensor.data = unaligned(*tensor.shape).copy_(tensor.data)
    fast, optimiser = refimpl.compile(model), torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(fast.eval()(x), model(x), rtol=1e-4, atol=1e-4)
        model.train()(x).sin().sum().backward()
        optimiser.step()


def test_a_numpy_array_behind_a_weight_is_still_followed():
    array = np.ones(90_001, np.float32)[1:]
    weights, tensor = PlainWeights(), torch.from_numpy(array)
    weights.array(tensor)
    array[17] = 2
    assert weights.array(tensor)[17] == 2


def test_a_weight_that_is_mapped_from_a_file_gets_memory_that_jax_can_share(tmp_path):
    expected = torch.randn(300)
    (file := tmp_path / "weights").write_bytes(b"header" + expected.numpy().tobytes())
    storage = torch.UntypedStorage.from_file(str(file), nbytes=1206)
    tensor = torch.empty(0).set_(storage[6:])
    assert PlainWeights().array(tensor).unsafe_buffer_pointer() == tensor.data_ptr()
    assert torch.equal(tensor, expected)


@pytest.mark.parametrize(
    "make", [torch.randn, unaligned, lambda *s: torch.randn(s).share_memory_()]
)
def test_the_backward_pass_reads_a_weight_as_the_call_did(make):
    weight, x = nn.Parameter(make(64, 64)), torch.ones(64, requires_grad=True)
    expected = weight.detach().sum(0)
    loss = refimpl.compile(lambda x: weight @ x)(x).sum()
    weight.data.zero_()
    loss.backward()
    torch.testing.assert_close(x.grad, expected)


def residual_bytes(output):
    (ticket,) = output.grad_fn.saved_tensors
    return sum(array.nbytes for array in ticket.backward_pass._saved)


@pytest.mark.parametrize("style", ["plain", "autocast", "masked", "skipped block"])
def test_residuals_hold_no_copy_of_a_weight(style):
    layers = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))

    def model(x, keep):
        if style == "skipped block":
            return torch.cond(keep.any(), layers, torch.sin, (x,))
        return layers(x[keep] if style == "masked" else x)

    x, keep = torch.randn(4, 512, requires_grad=True), torch.ones(4, dtype=torch.bool)
    with torch.autocast("cpu", enabled=style == "autocast"):
        output = refimpl.compile(model)(x, keep)
    assert 0 < residual_bytes(output) < layers[0].weight.nbytes / 8
