import numpy as np
import pytest
import torch
from torch import nn

import refimpl
from refimpl.frontends.weights import DeviceWeights


def unaligned(*shape):
    """Memory that JAX can't share, like that of a weight mapped from a safetensors file."""
    return torch.randn(1 + np.prod(shape))[1:].view(shape)


def assert_current(weights, tensor):
    np.testing.assert_array_equal(weights.array(tensor), tensor.numpy())


@pytest.mark.parametrize("make", [torch.randn, unaligned])
def test_an_unchanged_weight_does_not_move(make):
    weights, tensor = DeviceWeights(), make(300, 300)
    assert weights.array(tensor) is weights.array(tensor)


@pytest.mark.parametrize(("make", "shape"), [(torch.randn, (600, 600)), (unaligned, (256, 256))])
def test_one_element_written_through_data_in_a_shared_or_small_weight(make, shape):
    weights, tensor = DeviceWeights(), make(*shape)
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
    weights, tensor = DeviceWeights(), make()
    for dim, size in enumerate(tensor.shape):
        for index in {*range(0, size, 1 + size // 20), size - 1}:
            weights.array(tensor)
            tensor.data.select(dim, index).add_(1)
            assert_current(weights, tensor)


def test_a_new_version_or_new_memory_moves_a_copy_again():
    weights, tensor = DeviceWeights(), unaligned(600, 600)
    weights.array(tensor)
    tensor.data[17, 101] += 1
    torch.autograd.graph.increment_version(tensor)
    assert_current(weights, tensor)
    tensor.data = unaligned(600, 600)
    assert_current(weights, tensor)


def test_inference_tensors_have_no_version():
    with torch.inference_mode():
        weights, tensor = DeviceWeights(), unaligned(300, 300)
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
