"""What `net.apply` does differently on more than one device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from refimpl.runtime.checks import first_failure


def agreed(status: jax.Array) -> jax.Array:
    """Under `shard_map`, the first failure of any shard, so that none goes on alone."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return status
    rows = jnp.zeros((lax.axis_size(axes), *status.shape), status.dtype)
    # A sum, unlike a gather, is known to JAX to be the same on every shard.
    mine = jnp.arange(len(rows))[:, None] == lax.axis_index(axes)
    return first_failure(lax.psum(jnp.where(mine, status, rows), axes))


def partitioned_by_xla(function: Callable[..., object], *args: object) -> Any:
    """On explicit mesh axes each gather and reshape must name its sharding. A model names none."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=replicated)(*args)
