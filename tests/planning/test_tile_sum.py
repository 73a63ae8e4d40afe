"""The loop under each of JAX's transformations, against eager PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P

import refimpl
from refimpl.kernels.testing import compile_for_tpu, program
from refimpl.planning.machines import tuned
from tests.harness import to_jax_args
from tests.kernels.common import needs_tpu_compiler
from tests.planning.cases import LOOP, calls, ops_that_run

X, W, _ = calls(rows=8)[0]
KEEPS = torch.stack([keep for *_, keep in calls(rows=8, lives=(7, 2))])


def rows(x, w, keep):
    out = x.clone()
    out[keep] = (x[keep] @ w).tanh()
    return out.square().sum()


def loss(x, w, keep):
    return (x[keep] @ w).tanh().square().sum()


def eager_gradient(function, keep):
    return torch.func.grad(function, 1)(X, W, keep).numpy()


def of_weight(function, **options):
    net = refimpl.to_jax(function, (X, W, KEEPS[0]), **options)
    assert ops_that_run(LOOP, net)
    return lambda w, keep: net.apply({}, {}, X.numpy(), w, keep)[0]


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


w, keeps = to_jax_args((W, KEEPS))
both = pytest.mark.parametrize("function", [rows, pytest.param(loss, marks=pytest.mark.sweep)])


@both
def test_gradient_of_a_batch(function):
    run = of_weight(function)
    found = jax.jit(jax.grad(lambda w: jax.vmap(run, (None, 0))(w, keeps).sum()))(w)
    assert_near(found, sum(eager_gradient(function, keep) for keep in KEEPS))


@both
def test_gradient_through_scan_and_checkpoint(function):
    run = jax.checkpoint(of_weight(function))

    def total(w):
        return jax.lax.scan(lambda so_far, keep: (so_far + run(w, keep), None), 0.0, keeps)[0]

    assert_near(jax.jit(jax.grad(total))(w), sum(eager_gradient(function, keep) for keep in KEEPS))


@both
def test_second_derivative(function):
    first = jax.grad(of_weight(function))
    found = jax.jit(jax.grad(lambda w: jnp.sin(first(w, keeps[0])).sum()))(w)
    expected = torch.func.grad(lambda w: torch.func.grad(function, 1)(X, w, KEEPS[0]).sin().sum())
    assert_near(found, expected(W))


@both
def test_forward_mode(function):
    run = of_weight(function)
    found = jax.jit(lambda w: jax.jvp(lambda w: run(w, keeps[0]), (w,), (w,))[1])(w)
    assert_near(found, (eager_gradient(function, KEEPS[0]) * W.numpy()).sum())


@both
def test_shards_with_different_counts_share_a_weight(function):
    run, shards = of_weight(function), min(jax.device_count(), 2)
    mesh = jax.sharding.Mesh(jax.devices()[:shards], "data")

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def total(w, keeps):
        return jax.lax.psum(run(w, keeps[0]), "data")

    found = jax.jit(jax.grad(total))(w, keeps[:shards])
    assert_near(found, sum(eager_gradient(function, keep) for keep in KEEPS[:shards]))


def test_exported_gradient_runs_and_a_tpu_gets_the_kernel_in_the_loop():
    gradient = jax.jit(jax.grad(of_weight(rows, kernels="pallas")))
    text = jax.export.export(gradient, platforms=["tpu"])(w, keeps[0]).mlir_module()
    assert "stablehlo.while" in text and "tpu_custom_call" in text
    stored = jax.export.export(jax.jit(jax.grad(of_weight(rows))))(w, keeps[0]).serialize()
    assert_near(jax.export.deserialize(stored).call(w, keeps[0]), eager_gradient(rows, KEEPS[0]))


def training_step():
    layer, args = torch.nn.Linear(256, 256), (torch.randn(1024, 256), torch.rand(1024) < 0.5)
    with tuned(tiles=(512, 128)):
        net = refimpl.to_jax(lambda x, keep: layer(x[keep]).relu().sum(0), args, kernels="pallas")
        gradient = jax.grad(lambda x, keep: net.apply(net.params, net.buffers, x, keep)[0].sum())
        return net, program(gradient, *to_jax_args(args))


def test_a_training_step_lowers_for_a_tpu_with_kernels_in_its_loops():
    net, step = training_step()
    assert ops_that_run(LOOP, net) and b"tpu_custom_call" in step.serialized


@pytest.mark.sweep
@needs_tpu_compiler
def test_a_training_step_compiles_for_v5e_with_kernels_in_its_loops():
    net, step = training_step()
    (compiled,) = compile_for_tpu({"step": step}).values()
    assert compiled.error is None
    assert ops_that_run(LOOP, net) and compiled.kernels
