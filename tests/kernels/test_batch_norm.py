"""The public batch_norm against eager PyTorch, with NaN in all the padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from refimpl.kernels import batch_norm
from tests.kernels.common import assert_padded_close, normal, pad

EPS = 1e-3


def eager(x, scale, bias, statistics, axis):
    """By hand, because F.batch_norm differentiates neither its statistics nor a single row."""
    x = x.movedim(axis, -1)
    flat = x.flatten(0, -2)
    mean, variance = statistics or (flat.mean(0), flat.var(0, correction=0))
    y = (x - mean) / (variance + EPS).sqrt() * scale + bias
    return y.movedim(-1, axis), mean + 0, variance + 0


@pytest.mark.parametrize("kernels", ["pallas", "auto"])
@pytest.mark.parametrize(
    ("shape", "axis", "training"),
    [((9, 5), -1, True), ((6, 3, 4, 5), 1, True), ((6, 4, 3), -1, False)],
)
def test_results_and_gradients_ignore_padding(shape, axis, training, kernels):
    def normalise(rows, x, scale, bias, mean=None, variance=None):
        options = {"eps": EPS, "axis": axis, "kernels": kernels}
        return batch_norm(x, scale, bias, rows=rows, mean=mean, variance=variance, **options)

    @jax.jit
    def run(rows, inputs, cotangents):
        outputs, pull_back = jax.vjp(lambda *xs: normalise(rows, *xs), *inputs)
        return *outputs, *pull_back(cotangents)

    vectors = [1 + abs(normal(shape[axis], seed=seed)) for seed in range(2 if training else 4)]
    d_statistics = [normal(shape[axis], seed=seed) for seed in (5, 6)]
    for rows in (1, 4, shape[0]):
        x, dy = normal(rows, *shape[1:]), normal(rows, *shape[1:], seed=1)
        leaves = [torch.tensor(value, requires_grad=True) for value in (x, *vectors)]
        expected = eager(*leaves[:3], leaves[3:], axis)
        gradients = torch.autograd.grad(expected, leaves, [*map(torch.tensor, (dy, *d_statistics))])
        results = run(
            rows, [pad(x, shape, np.nan), *vectors], (pad(dy, shape, np.nan), *d_statistics)
        )
        for actual, wanted in zip(results, (*expected, *gradients), strict=True):
            assert_padded_close(actual, wanted)

    nothing = np.full(shape, np.nan, np.float32)
    for rows in (0, -2):
        y, _, _, *gradients = run(
            rows, [nothing, *vectors], (nothing, *map(np.zeros_like, d_statistics))
        )
        assert not any(np.any(result) for result in (y, *gradients))
    inputs, cotangents = [x, *vectors], (dy, *d_statistics)
    np.testing.assert_array_equal(run(1000, inputs, cotangents)[0], results[0])


@pytest.mark.parametrize("kernels", ["pallas", "xla"])
def test_a_large_offset_costs_no_digits(kernels):
    x = normal(500, 4) + np.float32(1e5)
    y, mean, variance = batch_norm(pad(x, (512, 4), np.nan), None, None, rows=500, kernels=kernels)
    exact = torch.tensor(x).double()
    assert_padded_close(y, torch.nn.functional.batch_norm(exact, None, None, training=True), 1e-5)
    np.testing.assert_allclose(mean, exact.mean(0), rtol=1e-7)
    np.testing.assert_allclose(variance, exact.var(0, correction=0), rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "kernels"), [("bfloat16", "pallas"), ("float16", "auto"), ("float64", "auto")]
)
def test_statistics_are_at_least_float32(dtype, kernels):
    x = torch.tensor(normal(300, 4)).to(getattr(torch, dtype))
    with jax.enable_x64(True):
        y, mean, _ = batch_norm(x.double().numpy().astype(dtype), None, None, kernels=kernels)
        assert (y.dtype, mean.dtype) == (dtype, jnp.promote_types(dtype, np.float32))
    assert_padded_close(y, torch.nn.functional.batch_norm(x, None, None, training=True), 1e-2)
    np.testing.assert_allclose(mean, x.double().mean(0), atol=1e-6)


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (4, 0, 3)])
def test_an_empty_buffer_has_zero_statistics(shape):
    y, mean, variance = batch_norm(np.ones(shape, np.float32), None, None)
    assert y.shape == shape
    np.testing.assert_array_equal([mean, variance], np.zeros((2, shape[-1])))


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones(4), {}, ValueError, r"channels on a later axis.*shape \(4,\)"),
        (np.ones((4, 3)), {"axis": 0}, ValueError, "axis=0"),
        (np.ones((4, 3)), {"axis": 2}, ValueError, "axis=2"),
        (np.ones((4, 5)), {}, ValueError, r"scale of shape \(5,\)"),
        (np.ones((4, 3)), {"mean": np.ones(3)}, ValueError, "both mean and variance"),
        (np.ones((4, 3)), {"rows": 2.0}, TypeError, "rows must be an integer scalar"),
        (np.ones((4, 3), np.float16), {}, TypeError, "not the dtype float16"),
        (np.ones((4, 3), np.int32), {"kernels": "auto"}, TypeError, "floating-point"),
    ],
)
def test_bad_arguments_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        batch_norm(x, np.ones(3), None, **options)
