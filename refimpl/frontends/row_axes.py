"""Finds the mesh axes over which a call's rows are sharded. A wrong answer only costs time."""

import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from refimpl.runtime.frame import RowAxes


def leading_axes(shardings: Iterable[Sharding]) -> RowAxes:
    """The mesh axes that split a first dimension, of the array that has the most such parts."""
    found: list[RowAxes] = [()]
    for sharding in shardings:
        if isinstance(sharding, NamedSharding) and len(sharding.spec):
            sizes = sharding.mesh.shape
            names = jax.tree.leaves(sharding.spec[0])
            found.append(tuple((name, sizes[name]) for name in names if sizes.get(name, 1) > 1))
    return max(found, key=lambda axes: math.prod(size for _, size in axes))


def row_axes_of(inputs: object) -> RowAxes:
    """Under a user's `shard_map` each shard has its own rows already."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return ()
    return leading_axes(map(_likely_sharding, jax.tree.leaves(inputs)))


def _likely_sharding(x: object) -> Any:
    """A tracer doesn't show how it lies on Auto axes. By custom, the first is the batch's."""
    if not isinstance(x, jax.core.Tracer):
        return getattr(x, "sharding", None)
    shown = jax.typeof(x).sharding
    mesh = shown.mesh
    if mesh.empty or not x.ndim or shown.spec[0] or mesh.axis_names[0] not in mesh.auto_axes:
        return shown
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
