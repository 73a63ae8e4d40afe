"""Ops that re-index: the live elements move, and end up in the buffer's leading corner again."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.facts import ELEMENTWISE, OpView, along, letters, rearranged
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, broadcast, copied, is_static, replaced, reshaped, taken

aten = torch.ops.aten


def _reshape_dims(op: OpView) -> str:
    """Two dimensions step together if as many elements lead up to each."""

    def starts(shape: Sequence[Any]) -> list[object]:
        return [None if size == 1 else math.prod(shape[:dim]) for dim, size in enumerate(shape)]

    old = {start: dim for dim, start in enumerate(starts(op.self.shape)) if start is not None}
    return rearranged(list(map(old.get, starts(op.result.shape))), op.self.ndim)


def _repeat_dims(op: OpView) -> str:
    """One element that is repeated is broadcast."""
    sizes = (1,) * (op.result.ndim - op.self.ndim) + op.self.shape
    pairs = enumerate(zip(sizes, op.repeats, strict=True))
    term = letters(len(sizes), [dim for dim, pair in pairs if 1 not in pair])
    own = "".join("_" if size == 1 else letter for letter, size in zip(term, sizes, strict=True))
    return f"{own[len(own) - op.self.ndim :]} -> {term}"


@lowers(aten.view.default, aten._unsafe_view.default, padding="unread", dims=_reshape_dims, work=0)
def view(call: Call, x: Padded, size: Sequence[Extent]) -> jax.Array:
    return reshaped(x, call.shape, call.sizes)


@lowers(aten.unsqueeze.default, padding="carried", dims=_reshape_dims, work=0)
def unsqueeze(call: Call, x: Padded, dim: int) -> jax.Array:
    return jnp.expand_dims(x.data, dim)


@lowers(
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    padding="unread",
    dims=_reshape_dims,
    work=0,
)
def squeeze(call: Call, x: Padded, dims: int | Sequence[int] | None = None) -> jax.Array:
    """Tracing has decided which dimensions go, and checks the sizes that it assumed."""
    return reshaped(x, call.shape, call.sizes)


@lowers(
    aten.permute.default,
    padding="carried",
    dims=lambda op: rearranged(op.dims, op.self.ndim),
    work=0,
)
def permute(call: Call, x: Padded, dims: Sequence[int]) -> jax.Array:
    return x.data.transpose(dims) if x.ndim else x.data


@lowers(aten.expand.default, padding="carried", dims=ELEMENTWISE, work=0)
def expand(call: Call, x: Padded, size: Sequence[Extent], implicit: bool = False) -> jax.Array:
    return broadcast(x, call.shape, call.sizes).data


@lowers(aten.flip.default, padding="unread", dims=along)
def flip(call: Call, x: Padded, dims: Sequence[int]) -> jax.Array:
    data = x.data
    for dim in dims if x.ndim else ():
        if is_static(x.sizes[dim]):
            data = jnp.flip(data, dim)
        else:
            data = taken(data, dim, x.sizes[dim] - 1 - jnp.arange(x.shape[dim]))
    return data


@lowers(aten.repeat.default, padding="unread", dims=_repeat_dims)
def repeat(call: Call, x: Padded, repeats: Sequence[Extent]) -> jax.Array:
    added = len(repeats) - x.ndim
    data = x.data.reshape((1,) * added + x.shape)
    for dim, (size, times) in enumerate(zip((1,) * added + x.sizes, repeats, strict=True)):
        if is_static(times) and (is_static(size) or times == 1):
            data = copied(partial(jnp.tile, reps=replaced([1] * data.ndim, dim, times)), data)
        else:
            data = taken(data, dim, jnp.arange(call.shape[dim]) % jnp.maximum(size, 1))
    return data


@lowers(aten.diagonal.default, padding="unread")
def diagonal(call: Call, x: Padded, offset: int = 0, dim1: int = 0, dim2: int = 1) -> jax.Array:
    return jnp.diagonal(x.data, offset, dim1, dim2)


@lowers(aten.unfold.default, padding="unread")
def unfold(call: Call, x: Padded, dim: int, size: Extent, step: Extent) -> jax.Array:
    if x.ndim == 0:
        return x.data[None]
    dim %= x.ndim
    source = jnp.arange(call.shape[dim])[:, None] * step + jnp.arange(call.shape[-1])
    return jnp.moveaxis(taken(x.data, dim, source), dim + 1, -1)


@lowers(aten.view.dtype, padding="carried")
def reinterpret(call: Call, x: Padded, dtype: torch.dtype) -> jax.Array:
    if dtype.itemsize != call.dtype.itemsize or call.shape != x.shape:
        if jax.dtypes.canonicalize_dtype(int).itemsize < 8:
            call.refuse("a view as a dtype of another width needs jax_enable_x64")
        return x.data.view(call.dtype)
    if bool in (x.dtype, call.dtype) or x.dtype == call.dtype:
        return x.data
    return x.data.view(call.dtype) if x.ndim else lax.bitcast_convert_type(x.data, call.dtype)
