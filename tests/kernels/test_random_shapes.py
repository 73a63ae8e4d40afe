"""Seeded random shapes, dtypes and options: each must match its reference, and compile."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refimpl.kernels import batch_norm, matmul
from refimpl.kernels.testing import CHIPS, compile_for_tpu, program
from tests.kernels.common import lowered_for_tpu, needs_tpu_compiler, normal

pytestmark = pytest.mark.sweep
SEEDS = range(60)
SIZES = (1, 1, 2, 3, 7, 16, 33, 100, 128, 130, 300)


def draw_matmul(rng):
    m, k, n = rng.choices(SIZES[:6] if rng.random() < 0.3 else SIZES, k=3)
    a_batch, b_batch = rng.choice(
        [((), ()), ((3,), ()), ((), (5,)), ((2, 1), (3,)), ((17,), (17,))]
    )
    transpose_a, transpose_b, has_bias = (rng.random() < 0.5 for _ in range(3))
    dtype = rng.choice([jnp.float32, jnp.bfloat16, jnp.int8])
    dynamic = rng.sample("mkn", rng.randrange(4))

    def function(a, b, bias, extent, kernels):
        options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "kernels": kernels}
        return matmul(
            a, b, bias=bias if has_bias else None, **dict.fromkeys(dynamic, extent), **options
        )

    a = (*a_batch, *((k, m) if transpose_a else (m, k)))
    b = (*b_batch, *((n, k) if transpose_b else (k, n)))
    return function, [(3 * normal(*shape)).astype(dtype) for shape in (a, b, (n,))]


def draw_batch_norm(rng):
    shape = (rng.choice(SIZES[3:]), *rng.choices(SIZES[:8], k=rng.randint(1, 3)))
    axis, training = rng.choice([1, -1]), rng.random() < 0.7

    def function(x, scale, bias, rows, kernels):
        given = {} if training else {"mean": bias, "variance": scale * scale + 1}
        return batch_norm(x, scale, bias, rows=rows, axis=axis, kernels=kernels, **given)[0]

    x = normal(*shape).astype(rng.choice([jnp.float32, jnp.bfloat16]))
    return function, [x, normal(shape[axis]), normal(shape[axis], seed=1)]


def draw(seed):
    rng = random.Random(seed)
    function, arrays = (draw_matmul if seed % 3 else draw_batch_norm)(rng)

    def run(arrays, extent, kernels="pallas"):
        forward = partial(function, extent=extent) if seed % 3 else partial(function, rows=extent)
        if arrays[0].dtype == jnp.int8:
            return [forward(*arrays, kernels=kernels)]
        result, pull_back = jax.vjp(partial(forward, kernels=kernels), *arrays)
        return [result, *pull_back(normal(*result.shape, seed=2).astype(result.dtype))]

    return run, arrays, np.int32(rng.choice(SIZES[3:]))


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_the_reference(seed):
    run, arrays, extent = draw(seed)
    actual, expected = (
        jax.jit(run, static_argnums=2)(arrays, extent, k) for k in ("pallas", "xla")
    )
    tolerance = {"float32": 1e-4, "bfloat16": 2e-2, "int8": 0}[arrays[0].dtype.name]
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = np.float32(ours), np.float32(theirs)
        np.testing.assert_allclose(
            ours, theirs, atol=tolerance * abs(theirs).max(), equal_nan=False
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_lowers_for_a_tpu(seed):
    assert "tpu_custom_call" in lowered_for_tpu(*draw(seed))


@needs_tpu_compiler
def test_compiles():
    programs = {seed: program(*draw(seed), chip=CHIPS[seed % 2]) for seed in SEEDS}
    compiled = compile_for_tpu(programs, timeout=1800)
    assert {seed: result.error for seed, result in compiled.items() if result.error} == {}
