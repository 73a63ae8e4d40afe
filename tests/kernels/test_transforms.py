"""matmul and batch_norm, chained, under JAX's transformations and as `auto` places them."""

import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from refimpl.kernels import batch_norm, matmul
from tests.kernels.common import EXTENT, assert_padded_close, lowered_for_tpu, normal, pad, spec

WEIGHT = normal(6, 4)


def loss(weight, x, rows, kernels):
    hidden = matmul(x, weight, m=rows, kernels=kernels)
    return jnp.sin(batch_norm(hidden, None, None, rows=rows, kernels=kernels)[0]).sum()


def eager_gradient(weight, x):
    y = torch.nn.functional.batch_norm(torch.tensor(x) @ weight, None, None, training=True)
    return torch.autograd.grad(y.sin().sum(), weight, create_graph=True)[0]


def kernels_in(function, *args):
    return set(re.findall(r'kernel_name = "refimpl_(\w+)"', lowered_for_tpu(function, *args)))


@pytest.mark.parametrize("kernels", ["pallas", "auto"])
def test_vmap_of_checkpointed_gradient_with_an_extent_each_in_64_bit_mode(kernels):
    examples = [normal(rows, 6) for rows in (3, 8)]
    batch = np.stack([pad(x, (8, 6), np.nan) for x in examples])
    gradient = jax.grad(jax.checkpoint(partial(loss, kernels=kernels)))
    with jax.enable_x64(True):
        results = jax.jit(jax.vmap(gradient, (None, 0, 0)))(WEIGHT, batch, np.array([3, 8]))
    for actual, x in zip(results, examples, strict=True):
        assert_padded_close(actual, eager_gradient(torch.tensor(WEIGHT, requires_grad=True), x))


@pytest.mark.sweep
def test_second_order_gradient():
    def penalty(weight, x):
        return jnp.square(jax.grad(loss)(weight, x, 5, "pallas")).sum()

    x, weight = normal(5, 6), torch.tensor(WEIGHT, requires_grad=True)
    (expected,) = torch.autograd.grad(eager_gradient(weight, x).square().sum(), weight)
    assert_padded_close(jax.jit(jax.grad(penalty))(WEIGHT, pad(x, (8, 6), np.nan)), expected)


def test_shard_map_sums_a_replicated_weights_gradient():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    shards = [normal(rows, 6) for rows in (3, 8)[: mesh.size]]

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    def total(weight, x, rows):
        return jax.lax.psum(loss(weight, x, rows[0], "auto"), "data")

    x = np.concatenate([pad(shard, (8, 6), np.nan) for shard in shards])
    args = WEIGHT, x, np.array([len(shard) for shard in shards])
    weight = torch.tensor(WEIGHT, requires_grad=True)
    expected = sum(eager_gradient(weight, shard) for shard in shards)
    assert_padded_close(jax.jit(jax.grad(total))(*args), expected)
    assert kernels_in(jax.grad(total), *args) == {"matmul", "batch_norm", "batch_norm_backward"}


@pytest.mark.parametrize(("rows", "width"), [(8, 4), (8192, 1024)])
def test_auto_keeps_both_kernels_for_live_rows(rows, width):
    args = spec(width, width), spec(rows, width), EXTENT
    assert kernels_in(partial(loss, kernels="auto"), *args) == {"matmul", "batch_norm"}
    assert not kernels_in(partial(loss, kernels="xla"), *args)


def test_auto_leaves_losing_shapes_to_xla():
    auto = partial(matmul, kernels="auto")
    large = spec(8192, 8192, dtype=jnp.bfloat16)
    assert kernels_in(auto, large, large) == {"matmul"}
    assert not kernels_in(auto, spec(256, 256), spec(256, 256))
    # XLA stores these batch-minor, so the kernel would need copies.
    assert not kernels_in(lambda a, k: auto(a, a, k=k), spec(4096, 50, 50), EXTENT)


def test_auto_leaves_a_partitioned_program_to_xla():
    sharding = NamedSharding(AbstractMesh((4,), ("model",)), P("model"))
    weight = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=sharding)
    assert not kernels_in(partial(loss, kernels="auto"), weight, spec(8, 8), EXTENT)


def test_auto_traces_no_kernel_for_a_cpu():
    gradient = jax.grad(partial(loss, kernels="auto"))
    assert "pallas_call" not in str(jax.make_jaxpr(gradient)(WEIGHT, spec(8, 6), EXTENT))


def test_kernels_import_no_torch():
    script = "import sys, refimpl.kernels; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
