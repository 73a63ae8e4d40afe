"""An optimiser's ops on a table and its sparse gradient, which touch only the gradient's rows.

On the host, each would download the whole table. A rule gives NotImplemented for other operands.
"""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

from refimpl._torch_compat import OpOverload
from refimpl.frontends import boundary
from refimpl.frontends.device import views
from refimpl.frontends.device.memory import memory_of
from refimpl.frontends.device.values import DeviceValue
from refimpl.frontends.lowered import capacity_for

aten = torch.ops.aten


def _add(table: Tensor, other: Any, *, alpha: float = 1) -> object:
    if not _has_rows_of(table, other):
        return NotImplemented
    old, rows = views.read(table), other.coalesce()
    places = _places(rows, old)
    values = views.read_plain(
        rows.values() * alpha, old.sharding, (*places.buffer_shape, *old.buffer_shape[1:])
    )
    like = jax.ShapeDtypeStruct(old.buffer_shape, old.dtype, sharding=old.sharding)
    # A step that waits may reuse the table's buffer.
    views.write(table, DeviceValue.of_step(_added, [old, places, values], like))
    return table


def _masked(table: Tensor, mask: Tensor) -> object:
    if not (_has_rows_of(table, mask) and mask.is_coalesced()):
        return NotImplemented
    whole = views.read(table)
    with boundary.own_settings():
        rows = _taken(whole.array(), _places(mask, whole).array())
        values = boundary.to_torch(rows, mask.values().shape, table.dtype)
    return torch.sparse_coo_tensor(
        mask.indices().clone(), values, table.shape, check_invariants=False, is_coalesced=True
    )


def _has_rows_of(table: Tensor, rows: object) -> bool:
    if not (isinstance(rows, Tensor) and rows.is_sparse and rows.is_cpu and rows.sparse_dim() == 1):
        return False
    is_alike = (rows.shape, rows.dtype) == (table.shape, table.dtype) and table.is_floating_point()
    return is_alike and table.numel() > 0 and memory_of(table) is not None


def _places(rows: Tensor, table: DeviceValue) -> DeviceValue:
    """In a buffer that many counts share. Its padding points past the table."""
    (indices,) = rows.indices()
    padded = indices.new_full([capacity_for(len(indices))], table.buffer_shape[0])
    padded[: len(indices)] = indices
    return views.read_plain(
        padded.int() if table.buffer_shape[0] < 2**31 else padded, table.sharding
    )


def _added(table: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    return table.at[places].add(values, mode="drop")


@jax.jit
def _taken(table: jax.Array, places: jax.Array) -> jax.Array:
    return table.at[places].get(mode="clip")


BY_ROWS: dict[OpOverload, Callable[..., object]] = {
    aten.add_.Tensor: _add,
    aten.sparse_mask.default: _masked,
}
