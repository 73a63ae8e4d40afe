"""`as_strided`, which addresses eager's memory. Each address is traced back to an element."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch

from refimpl.lowerings.call import Call
from refimpl.lowerings.registry import lowers
from refimpl.lowerings.undifferentiable import refusing_gradient
from refimpl.padded import Extent, Padded, live_mask, positions, taken

aten = torch.ops.aten


def _elements_at(
    call: Call, x: Padded, view: Padded, strides: Sequence[Extent], offset: Extent | None
) -> Padded:
    """For each element of `view`, its flat position in the buffer of `x`."""
    own_strides, own_offset = call.storage()
    address = jnp.full(view.shape, 0 if offset is None else offset - own_offset, int)
    for dim, stride in enumerate(strides):
        address += positions(view.shape, dim) * stride
    steps, sizes = jnp.array(own_strides, int), jnp.array(x.sizes, int)
    capacities = jnp.array([*x.shape[1:], 1][: x.ndim], int)
    buffer_steps, flat = jnp.cumprod(capacities[::-1])[::-1], jnp.zeros_like(address)
    for dim in jnp.argsort(steps, descending=True):
        index = jnp.clip(address // jnp.maximum(steps[dim], 1), 0, sizes[dim] - 1)
        address, flat = address - index * steps[dim], flat + index * buffer_steps[dim]
    found = (address == 0) & (sizes > 0).all()
    message = "it reaches memory outside its operand; call it on the tensor that owns the memory"
    call.check((found | ~live_mask(view)).all(), message)
    return Padded(flat, view.sizes)


@lowers(aten.as_strided.default, padding="unread")
def as_strided(
    call: Call,
    x: Padded,
    size: Sequence[Extent],
    stride: Sequence[Extent],
    storage_offset: Extent | None = None,
) -> jax.Array:
    view = Padded(jnp.zeros(call.shape), call.sizes)
    return taken(x.data.reshape(-1), 0, _elements_at(call, x, view, stride, storage_offset).data)


@lowers(aten.as_strided_scatter.default, padding="unread")
def as_strided_scatter(
    call: Call,
    x: Padded,
    source: Padded,
    size: Sequence[Extent],
    stride: Sequence[Extent],
    storage_offset: Extent | None = None,
) -> jax.Array:
    targets = _elements_at(call, x, source, stride, storage_offset)
    where = jnp.where(live_mask(targets), targets.data, x.data.size)
    data = x.data
    if call.is_part_of("as_strided_scatter"):
        reason = "eager's gradient of its first operand is wrong, unlike that of a write to a view"
        data = refusing_gradient(call, data, f"{reason}: y.as_strided(...).copy_(source)")
    return data.reshape(-1).at[where].set(source.data, mode="drop").reshape(x.shape)
