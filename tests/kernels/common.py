import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels.testing import NO_COMPILER, skips_compiling

SIMULATE = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
EXTENT = jax.ShapeDtypeStruct((), jnp.int32)
needs_tpu_compiler = pytest.mark.skipif(skips_compiling(), reason=NO_COMPILER)


def spec(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def pad(live, shape, value):
    """`live` in the corner of a buffer that is otherwise full of `value`."""
    live = live.detach().numpy() if isinstance(live, torch.Tensor) else live
    buffer = np.full(shape, value, live.dtype)
    buffer[tuple(map(slice, live.shape))] = live
    return buffer


def assert_padded_close(actual, expected, tolerance=1e-4):
    """`actual` holds `expected` in its corner, and exact zeros elsewhere."""
    actual = np.asarray(actual, np.float32)
    live = pad(np.ones(expected.shape, bool), actual.shape, False)
    np.testing.assert_array_equal(actual[~live], 0)
    wanted = pad(expected.float(), actual.shape, 0)
    np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def lowered_for_tpu(function, *args):
    return jax.export.export(jax.jit(function), platforms=["tpu"])(*args).mlir_module()
