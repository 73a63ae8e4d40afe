"""`net.apply` under JAX's transformations, on one device and on several."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.export import Dim

import refimpl
from refimpl.kernels.testing import compile_for_tpu, program
from tests.harness import assert_close, scattered, to_jax_args
from tests.kernels.common import needs_tpu_compiler

LIVE = (3, 1, 8, 5)


class Peak(nn.Module):
    """Fails its check on an empty selection."""

    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, x, keep):
        rows = self.layers(x[keep])
        return rows.amax(0).sum(), rows


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, x = Peak(), torch.randn(4, 8, 4)
    keep = torch.stack([scattered(live, of=8) for live in LIVE])
    expected = [model(*example) for example in zip(x, keep, strict=True)]
    sum(peak for peak, _ in expected).backward()
    gradients = [model.layers[0].bias.grad, model.layers[0].weight.grad]
    return refimpl.to_jax(model, (x[0], keep[0])), *to_jax_args((x, keep)), expected, gradients


def by_vmap(apply, x, keep):
    return jax.vmap(apply)(x, keep)


def by_scan(apply, x, keep):
    return jax.lax.scan(lambda _, example: (None, apply(*example)), None, (x, keep))[1]


def by_checkpoint(apply, x, keep):
    return by_scan(jax.checkpoint(apply), x, keep)


def by_shard_map(apply, x, keep):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def shard(x, keep):
        outputs, effects = apply(x[0], keep[0])
        return jax.tree.map(lambda leaf: leaf[None], outputs), effects

    return jax.shard_map(shard, mesh=mesh, in_specs=P("data"), out_specs=(P("data"), P()))(x, keep)


@pytest.mark.parametrize("batched", [by_vmap, by_scan, by_checkpoint, by_shard_map])
def test_each_example_has_its_own_live_size_and_checks(case, batched):
    net, x, keep, expected, gradients = case

    def loss(params, x, keep):
        outputs, effects = batched(lambda *args: net.apply(params, {}, *args), x, keep)
        return outputs[0].sum(), (outputs, effects)

    step = jax.jit(jax.grad(loss, has_aux=True))
    found, (outputs, effects) = step(net.params, x, keep)
    effects.check()
    assert_close(found, gradients)
    for example, wanted in enumerate(expected):
        assert_close(jax.tree.map(lambda leaf, i=example: leaf[i], outputs), wanted)
    with pytest.raises(ValueError, match="holds a batch"):
        outputs[1].unpad()
    with pytest.raises(refimpl.CheckError, match="amax"):
        step(net.params, x, keep.at[2].set(False))[1][1].check()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("scope", [jax.set_mesh, contextlib.nullcontext])
def test_sharded_weights_match_one_device(case, axis_type, scope):
    net, x, keep, expected, _ = case
    mesh = jax.make_mesh((4,), ("model",), (axis_type,))
    params = jax.device_put(net.params, NamedSharding(mesh, P("model")))
    args = np.asarray(x[0]), np.asarray(keep[0])

    def loss(params):
        outputs, effects = net.apply(params, {}, *args)
        return outputs[0], (outputs, effects)

    with scope(mesh):
        gradients, (outputs, effects) = jax.jit(jax.grad(loss, has_aux=True))(params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5),
        gradients,
        jax.grad(loss, has_aux=True)(net.params)[0],
    )
    effects.check()
    assert_close(outputs, expected[0])


def data_parallel_step():
    model = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU())
    example = torch.ones(512, 128), scattered(9, of=512)
    net = refimpl.to_jax(lambda x, keep: model(x[keep]).sum(), example, kernels="pallas")
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def step(params, x, keep):
        gradients, effects = jax.grad(net.apply, has_aux=True)(params, net.buffers, x, keep)
        return jax.lax.pmean(gradients, "data"), effects.ok

    specs = P(), P("data"), P("data")
    sharded = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    args = net.params, jnp.ones((2048, 128)), jnp.ones(2048, bool)
    args = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    return program(sharded, *args)


def test_a_data_parallel_step_lowers_for_a_slice_with_its_kernels():
    text = jax.export.deserialize(bytearray(data_parallel_step().serialized)).mlir_module()
    assert "stablehlo.all_reduce" in text and "tpu_custom_call" in text
    assert "refimpl_matmul" in text and "refimpl_batch_norm" in text


@needs_tpu_compiler
def test_a_data_parallel_step_compiles_for_a_slice_with_its_kernels():
    (result,) = compile_for_tpu({"v5e:2x2": data_parallel_step()}).values()
    assert result.error is None and "all-reduce" in result.text
    assert {"refimpl_matmul", "refimpl_batch_norm"} <= set(result.kernels)


@pytest.mark.sweep
def test_two_processes_match_one_and_both_see_a_failure(unused_port):
    command = [sys.executable, "-m", "tests.frontends.distributed_worker", str(unused_port)]
    root = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, rank], cwd=root) for rank in "01"]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_one_nets_padded_output_feeds_the_next(case):
    net, x, keep, expected, _ = case
    head = nn.Sequential(nn.Linear(4, 2), nn.Softmax(0))
    second = refimpl.to_jax(head, (torch.ones(8, 4),), dynamic_shapes=({0: Dim("rows")},))

    @jax.jit
    def both(x, keep):
        return second.apply(second.params, {}, net.apply(net.params, {}, x, keep)[0][1])

    for example, (_, rows) in enumerate(expected):
        outputs, effects = both(x[example], keep[example])
        effects.check()
        assert_close(outputs, head(rows))
    static = refimpl.to_jax(head, (torch.ones(8, 4),))
    with pytest.raises(refimpl.CheckError, match="dynamic_shapes"):
        static.apply(static.params, {}, net.apply(net.params, {}, x[0], keep[0])[0][1])[1].check()


def test_effects_are_checked_on_the_host(case):
    net, x, keep, *_ = case
    with pytest.raises(refimpl.RefimplError, match=r"effects\.ok"):
        jax.jit(lambda: net.apply(net.params, {}, x[0], keep[0])[1].check())()
