"""Finds the mesh axes over which a call's rows are sharded. A wrong answer only costs time."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from refimpl.runtime.frame import RowAxes


def leading_axes(shardings: Iterable[Any]) -> RowAxes:
    """The mesh axes that split a first dimension, of the array that has the most such parts."""
    found: list[RowAxes] = [()]
    for sharding in shardings:
        if isinstance(sharding, NamedSharding) and len(sharding.spec):
            sizes = sharding.mesh.shape
            names = jax.tree.leaves(sharding.spec[0])
            found.append(tuple((name, sizes[name]) for name in names if sizes.get(name, 1) > 1))
    return max(found, key=lambda axes: math.prod(size for _, size in axes))


def row_axes_of(inputs: Any) -> RowAxes:
    """Under a user's `shard_map` each shard has its own rows already."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return ()
    arrays = jax.tree.leaves(inputs)
    shardings = list(map(_likely_sharding, arrays))
    axes = leading_axes(shardings)
    return () if axes and _is_taken_by_vmap(axes, shardings, arrays) else axes


def _is_taken_by_vmap(axes: RowAxes, shardings: list[Any], arrays: list[Any]) -> bool:
    """JAX tells of a `spmd_axis_name` only by refusing a `shard_map` over that axis."""
    traced = [x for x in arrays if isinstance(x, jax.core.Tracer)]
    mesh = next(each.mesh for each in shardings if leading_axes([each]) == axes)
    if not traced or mesh.explicit_axes:
        return False
    spec = PartitionSpec(tuple(name for name, _ in axes))
    probe = jax.shard_map(
        lambda _: jnp.zeros(1), mesh=mesh, in_specs=PartitionSpec(), out_specs=spec
    )
    try:
        probe(traced)
    except ValueError:
        return True
    return False


def _likely_sharding(x: Any) -> Any:
    """A tracer doesn't show how it lies on Auto axes. By custom, the first is the batch's."""
    if not isinstance(x, jax.core.Tracer):
        return getattr(x, "sharding", None)
    shown = jax.typeof(x).sharding
    mesh = shown.mesh
    if mesh.empty or not x.ndim or shown.spec[0] or mesh.axis_names[0] not in mesh.auto_axes:
        return shown
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
