"""The public matmul against eager PyTorch, with NaN in all the padding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from refimpl.kernels import matmul
from tests.kernels.common import assert_padded_close, normal, pad

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("kernels", ["pallas", "auto"])
@pytest.mark.parametrize(
    ("a_batch", "b_batch", "sizes", "transpose_a", "transpose_b", "activation"),
    [
        ((), (), (40, 130, 35), False, True, "relu"),
        ((2, 1), (3,), (9, 128, 128), True, False, "gelu"),
        ((5,), (), (3, 4, 2), False, True, None),
    ],
    ids=["linear", "broadcast", "tiny"],
)
def test_results_and_gradients_ignore_padding(
    a_batch, b_batch, sizes, transpose_a, transpose_b, activation, kernels
):
    def multiply(a, b, bias, m, k, n):
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        flags = {"transpose_a": transpose_a, "transpose_b": transpose_b, "kernels": kernels}
        return matmul(a, b, m=m, k=k, n=n, bias=bias, activation=activation, **flags)

    @jax.jit
    def run(operands, cotangent, extents):
        result, pull_back = jax.vjp(lambda *xs: multiply(*xs, *extents), *operands)
        return result, *pull_back(cotangent)

    def shapes(m, k, n):
        batch = np.broadcast_shapes(a_batch, b_batch)
        return (*a_batch, m, k), (*b_batch, k, n), (n,), (*batch, m, n)

    for live in [sizes, (1, 1, 1), (2, 3, 1), (0, 2, 2), (2, 0, 2), (2, 2, 0)]:
        *leaves, g = (torch.tensor(normal(*s), requires_grad=True) for s in shapes(*live))
        expected = ACTIVATIONS[activation](leaves[0] @ leaves[1] + leaves[2])
        gradients = torch.autograd.grad(expected, leaves, g)
        *operands, cotangent = map(partial(pad, value=np.nan), (*leaves, g), shapes(*sizes))
        results = run(operands, cotangent, live)
        for actual, wanted in zip(results, (expected, *gradients), strict=True):
            assert_padded_close(actual, wanted)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((40,), (40,)),
        ((40,), (2, 40, 3)),
        ((2, 3, 40), (40,)),
        ((3, 5, 40), (40, 7)),
        ((0, 4), (4, 3)),
        ((3, 0), (0, 3)),
        ((0, 3, 3), (3, 3)),
    ],
)
def test_shapes_follow_pytorch(a_shape, b_shape):
    a, b = normal(*a_shape), normal(*b_shape, seed=1)
    expected = torch.tensor(a) @ torch.tensor(b)
    np.testing.assert_allclose(matmul(a, b), expected.numpy(), atol=1e-4, strict=True)


def test_every_activation():
    a, b = normal(4, 8), normal(8, 128)
    results = jax.jit(lambda: [matmul(a, b, m=3, activation=name) for name in ACTIVATIONS])()
    for actual, activation in zip(results, ACTIVATIONS.values(), strict=True):
        assert_padded_close(actual, activation(torch.tensor(a[:3]) @ torch.tensor(b)))


@pytest.mark.parametrize("shape", [(40, 300), (4, 3, 30)])
def test_narrow_types_accumulate_in_32_bits(shape):
    ones = np.ones(shape, np.float32)
    ones[..., 0] = 256  # In bfloat16, 256 + 1 is 256.
    narrow = ones.astype(jnp.bfloat16)
    result = matmul(narrow, np.ones_like(narrow), transpose_b=True, out_dtype=jnp.float32)
    np.testing.assert_array_equal(result, 255 + shape[-1])

    integers = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    wide = torch.tensor(integers).int()[..., :29]
    result = matmul(integers, integers, k=29, transpose_b=True)
    np.testing.assert_array_equal(result, (wide @ wide.mT).numpy(), strict=True)


def test_high_precision_keeps_sixteen_bits():
    a, b = normal(8, 64), normal(64, 128)
    assert_padded_close(matmul(a, b, precision="high"), torch.tensor(a) @ torch.tensor(b), 3e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.int64, np.complex64])
def test_auto_gives_other_dtypes_to_xla(dtype):
    a = np.arange(12).reshape(3, 4).astype(dtype)
    with jax.enable_x64(True):
        result = matmul(a, a.T, k=3, kernels="auto")
    live = torch.tensor(a[:, :3])
    np.testing.assert_array_equal(result, (live @ live.T).numpy(), strict=True)


def test_extents_are_clamped_into_the_buffer():
    a, b = normal(8, 40), normal(40, 128)
    full = torch.tensor(a) @ torch.tensor(b)
    with jax.enable_x64(True):
        run = jax.jit(lambda e: matmul(a, b, m=e, k=e, n=e))
        for extent in (1000, 2**32 + 1):
            assert_padded_close(run(extent), full)
        for extent in (-1, -(2**32) + 3):
            assert_padded_close(run(extent), full[:0])
    assert_padded_close(matmul(a, b, m=2**70, k=np.int64(99), n=-3, kernels="xla"), full[:0])
    assert_padded_close(matmul(a, b, n=jnp.int8(127), kernels="xla"), full[:, :127])


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        ((2, 3), (4, 5), {}, ValueError, r"\(2, 3\) and \(4, 5\): k is 3 in a and 4 in b"),
        ((2, 2, 3), (3, 3, 5), {}, ValueError, "can't broadcast"),
        ((), (3,), {}, ValueError, "at least one dimension"),
        ((2, 3), (3, 5), {"bias": np.ones(3)}, ValueError, r"bias of shape \(5,\)"),
        ((2, 3), (3, 5), {"m": 1.5}, TypeError, "m must be an integer scalar"),
        ((2, 3), (3, 5), {"k": np.array([1, 2])}, TypeError, "k must be an integer scalar"),
        ((2, 3), (3, 5), {"activation": "swish"}, ValueError, "activation must be one of"),
        ((2, 3), (3, 5), {"precision": "low"}, ValueError, "precision must be one of"),
        ((2, 3), (3, 5), {"kernels": "triton"}, ValueError, "kernels must be one of"),
        ((2, 3), (3, 5), {"out_dtype": np.float16}, TypeError, "no out_dtype float16"),
    ],
)
def test_bad_arguments_are_named(a, b, options, error, message):
    with pytest.raises(error, match=message):
        matmul(np.ones(a, np.float32), np.ones(b, np.float32), **options)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (np.float16, np.float16, {}, "not the dtype float16"),
        (np.int32, np.int32, {}, "not the dtype int32"),
        (np.float32, np.int8, {}, "needs one dtype"),
        (np.int8, np.int8, {"activation": "gelu"}, "needs float operands"),
        (np.int8, np.int8, {"bias": np.ones(2, np.float32)}, "integer bias"),
    ],
)
def test_bad_dtypes_are_named(a, b, options, message):
    with pytest.raises(TypeError, match=message):
        matmul(np.ones((2, 2), a), np.ones((2, 2), b), **options)
