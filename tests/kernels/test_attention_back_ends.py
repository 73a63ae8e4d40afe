"""What splash attention and cuDNN's refuse, and which attention must therefore keep from them."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from refimpl.kernels import attention
from refimpl.kernels._attention import attend, cuda
from refimpl.kernels._attention.reference import Sequences, Settings
from refimpl.kernels.testing import targeting
from tests.kernels.common import spec
from tests.kernels.test_attention import (
    ALL_OF_SPLASH,
    LONG,
    assert_close,
    bf16,
    both_passes,
    cudnn_calls,
    eager_gradients,
    eager_pass,
    gradients,
    operands,
    splash_kernels,
    with_a_gpu,  # noqa: F401
)


@pytest.mark.usefixtures("with_a_gpu")
def test_cudnn_trains_on_an_odd_length():
    x = bf16(2, 4, 601, 64)
    assert cudnn_calls(x, x) == ({"fmhaSoftmax", "fmhaSoftmaxBackward"}, True)


@pytest.mark.sweep
@pytest.mark.parametrize(("queries", "keys", "causal"), [(7, 7, True), (4, 9, False)])
def test_the_row_that_makes_a_length_even_is_dead(queries, keys, causal, monkeypatch):
    def in_xla(*args, implementation, real=jax.nn.dot_product_attention, **options):
        return real(*args, implementation="xla", **options)

    @jax.jit
    def run(x, cotangent):
        settings = Settings(causal, 0.3, "highest", "auto")
        saved = cuda.forward(x, settings)
        return saved[0], *map(cuda.backward(x, *saved, cotangent, settings).get, "qkv")

    monkeypatch.setattr(jax.nn, "dot_product_attention", in_xla)
    q, k, v, cotangent = operands(2, 4, 2, queries, keys, value_width=8)
    expected = eager_pass(cotangent, q, k, v, causal=causal, scale=0.3)
    assert_close(run(Sequences(q, k, v, None, None, None), cotangent), expected)


@pytest.mark.parametrize(
    ("chip", "length", "fits"), [("v5e", 2**17, True), ("v5e", 2**18, False), ("v3", 2**15, False)]
)
def test_splash_takes_only_lengths_whose_tables_fit_scalar_memory(chip, length, fits):
    x = spec(1, 1, length, 128)
    with targeting(chip):
        assert bool(splash_kernels(partial(attention, causal=True), x, x, x)) == fits


@pytest.mark.parametrize("rows", [1, pytest.param(256, marks=pytest.mark.sweep)])
def test_splash_lowers_with_implicit_promotion_forbidden(rows):
    def function(x, mask):
        x = Sequences(x, x, x, mask, None, None)
        return attend(x, causal=True, scale=None, precision="highest", kernels="pallas")

    x, mask = spec(1, 1, 256, 8), spec(1, 1, rows, 256, dtype=np.bool_)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert splash_kernels(partial(both_passes, function), x, x, mask) == ALL_OF_SPLASH


@pytest.mark.sweep
def test_splash_in_a_shard_map_that_leaves_an_axis_to_xla():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    q, k, v, cotangent = operands(2, 2, 1, 140, 150)
    function = jax.shard_map(
        partial(attention, keys=100, kernels="pallas"),
        mesh=mesh,
        in_specs=P("data"),
        out_specs=P("data"),
        axis_names={"data"},
    )
    run = partial(both_passes, function)
    assert_close(jax.jit(run)(cotangent, q, k, v), eager_pass(cotangent, q, k, v, keys=100))
    assert splash_kernels(run, cotangent, q, k, v) == ALL_OF_SPLASH


@pytest.mark.sweep
def test_only_the_keys_lie_on_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    q, k, v, _ = operands(*LONG)
    found = jax.jit(gradients)(q, *jax.device_put((k, v), NamedSharding(mesh, P("data"))), 5)
    assert_close(found, eager_gradients(q, k, v, keys=5))
