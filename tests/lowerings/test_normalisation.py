from functools import partial

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refimpl
from tests.harness import first, sweep, to_jax_args
from tests.lowerings.layer_checks import Selected, assert_layer_matches, randn


def trained(layer):
    """`layer` with parameters and statistics unlike the initial ones and zeros."""
    for shift, tensor in enumerate(layer.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(randn(*tensor.shape).abs() + shift / 4)
    return layer


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), sweep(torch.bfloat16, 5e-2)]
)
def test_layer_norm_over_a_run_time_width(dtype, tolerance):
    def layer_norm(x, weight, bias):
        return F.layer_norm(x, x.shape[1:], weight, bias)

    operands = [randn(*shape, dtype=dtype) for shape in [(4, 5), (5,), (5,)]]
    lives = [(0, 3, 3, 3), (2, 0, 0, 0), (1, 3, 3, 3), (4, 5, 5, 5), (4, 5, 4, 5)]
    assert_layer_matches(layer_norm, operands, [[0, 1], [0], [0]], lives, tolerance)


def test_group_norm_with_run_time_batch_and_length():
    lives = [(0, 3), (1, 1), (2, 3), (3, 5)]
    assert_layer_matches(trained(nn.GroupNorm(2, 6)), [randn(3, 6, 5)], [[0, 2]], lives)


@pytest.mark.sweep
def test_group_norm_with_run_time_channels():
    assert_layer_matches(partial(F.group_norm, num_groups=2), [randn(2, 7, 3)], [[1]], [2, 3, 4, 6])


@pytest.mark.parametrize("training", [True, sweep(False)])
@pytest.mark.parametrize(
    ("make", "shape", "dims", "lives"),
    [
        (nn.BatchNorm1d, (6, 3), [0], [0, 1, 3, 6]),
        sweep(nn.BatchNorm1d, (1, 3, 6), [2], [0, 1, 3, 6]),
        (nn.BatchNorm2d, (3, 3, 2, 4), [0, 3], [(0, 2), (1, 1), (2, 3), (3, 4)]),
        sweep(nn.BatchNorm3d, (3, 3, 2, 2, 2), [0], [0, 1, 3]),
    ],
)
def test_batch_norm_and_its_running_statistics(make, shape, dims, lives, training):
    layer = trained(make(3)).train(training)
    assert_layer_matches(layer, [randn(*shape)], [dims], lives)


@pytest.mark.sweep
def test_batch_norm_with_run_time_channels():
    def batch_norm(x, weight):
        return F.batch_norm(x, None, None, weight, training=True)

    assert_layer_matches(batch_norm, [randn(5, 4), randn(4)], [[1], [0]], [(1, 1), (3, 3), (4, 4)])


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_batch_with_float32_parameters(dtype):
    layer, x = trained(nn.BatchNorm1d(3)), randn(6, 3, dtype=dtype)
    assert_layer_matches(layer, [x], [[0]], [0, 4, 6], tolerance=5e-2, kernels="pallas")


@pytest.mark.sweep
def test_batch_norm_op_without_running_statistics():
    def batch_norm(x, weight):
        return torch.ops.aten._native_batch_norm_legit(x, weight, None, True, 0.1, 1e-5)

    assert_layer_matches(batch_norm, [randn(5, 4), randn(4)], [[0], []], [0, 3, 5])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_batch_norm_reaches_the_kernel(rank, training):
    layer = getattr(nn, f"BatchNorm{rank}d")(3).train(training)
    args = randn(4, 3, *[2] * rank), first(3, of=4)
    net = refimpl.to_jax(Selected(layer, [[0]]), args, kernels="pallas")
    program = jax.make_jaxpr(net.apply)(net.params, net.buffers, *to_jax_args(args))
    assert "refimpl_batch_norm" in str(program)
