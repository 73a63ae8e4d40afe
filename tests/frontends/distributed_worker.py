"""One of two processes that train on loopback. Takes the coordinator's port, and its own rank."""

import sys
from functools import partial

import jax
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import refimpl
from tests.frontends.device.loops import assert_trains_on_device, batch
from tests.harness import assert_close, scattered


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 8, 4)
    keep = torch.stack([scattered(3, of=8), scattered(7, of=8)])

    def peak(x, keep):
        return layer(x[keep]).tanh().amax(0).sum()

    net = refimpl.to_jax(peak, (x[0], keep[0]))
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    def gradients(params, x, keep):
        # JAX sums the gradient of a replicated parameter over the shards.
        return jax.grad(net.apply, has_aux=True)(params, {}, x, keep)

    def own_shard(batch):
        sharding = NamedSharding(mesh, P("data"))
        return jax.make_array_from_process_local_data(sharding, batch[rank].numpy())

    params = jax.device_get(net.params)
    found, effects = gradients(params, own_shard(x), own_shard(keep))
    effects.check()
    sum(map(peak, x, keep)).backward()
    assert_close(found, [layer.bias.grad, layer.weight.grad])

    keep[1] = False
    with pytest.raises(refimpl.CheckError, match="amax"):
        gradients(params, own_shard(x), own_shard(keep))[1].check()

    for spec in (P(), P("data")):
        train_from_torch(mesh, spec)


def train_from_torch(mesh, weights):
    def where(name, tensor):
        return NamedSharding(mesh, weights if tensor.ndim else P())

    place = partial(refimpl.to_device, where=NamedSharding(mesh, P("data")))
    optimiser = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    model, _ = assert_trains_on_device(optimiser, where, place=place, steps=2)
    x, keep, _ = batch(0)
    rows = refimpl.compile(lambda x, keep: model.first(x[keep]))(*place((x, keep)))
    torch.testing.assert_close(rows, x[keep] @ torch.tensor(model.first.weight.tolist()).T)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
