"""`gather` and the scatters, whose index tensor has a position for every element that moves."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from refimpl.lowerings import dtypes
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype, is_inexact
from refimpl.lowerings.facts import MOVE, Combine, OpView, letters
from refimpl.lowerings.indexing import checked_index, overwritten
from refimpl.lowerings.registry import lowers
from refimpl.padded import (
    Padded,
    Scalar,
    Value,
    broadcast,
    copied,
    is_static,
    live_mask,
    positions,
    replaced,
    resized,
    same_size,
)

aten = torch.ops.aten


def _at_least_vector(x: Padded) -> Padded:
    return x if x.ndim else Padded(x.data[None])


def _check_fits(call: Call, index: Padded, x: Padded, except_dim: int | None) -> None:
    empty: bool | jax.Array = False
    for size in index.sizes:
        empty = empty | (size == 0)
    for dim, (own, size) in enumerate(zip(index.sizes, x.sizes, strict=True)):
        if dim != except_dim and not same_size(own, size):
            message = "the index has size {0} where the tensor has size {1}"
            call.check(empty | (own <= size), message, own, size)


def _unexpanded(call: Call, index: Padded, dim: int) -> Padded:
    """With 1 for the last dimensions, where it only repeats. XLA moves slices far faster."""
    kept = index.ndim
    while kept - 1 > dim % index.ndim and is_static(index.sizes[kept - 1]):
        if not call.is_expanded("index", kept - 1):
            break
        kept -= 1
    ones = (1,) * (index.ndim - kept)
    return Padded(resized(index.data, index.shape[:kept] + ones), index.sizes[:kept] + ones)


def _terms(op: OpView) -> tuple[str, str]:
    """The term of the indexed tensor, and that of the elements which move."""
    whole = letters(op.self.ndim, [op.dim])
    return whole, whole.replace("_", "Z")


def _gather_dims(op: OpView) -> str | None:
    return "{0}, {1} -> {1}".format(*_terms(op)) if op.self.ndim == op.index.ndim > 0 else None


def _scatter_dims(op: OpView) -> str | None:
    ranks = {x.ndim for x in op.operands}
    return "{0}, {1} -> {0}".format(*_terms(op)) if len(ranks) == 1 and 0 not in ranks else None


def _slices_dims(op: OpView) -> str | None:
    return (
        "{0}, Z, {1} -> {0}".format(*_terms(op))
        if op.self.ndim == op.source.ndim >= op.index.ndim == 1
        else None
    )


def _adds(op: OpView) -> Combine | None:
    return "add" if op.reduce == "sum" and op.include_self else None


@lowers(aten.gather.default, padding="unread", dims=_gather_dims, work=MOVE)
def gather(call: Call, x: Padded, dim: int, index: Padded, sparse_grad: bool = False) -> jax.Array:
    if index.data.size == 0:
        return jnp.zeros(call.shape, call.dtype)
    x, index = _at_least_vector(x), _at_least_vector(index)
    _check_fits(call, index, x, dim % x.ndim)
    data = resized(x.data, replaced(index.shape, dim, max(x.shape[dim], 1)))
    take = partial(jnp.take_along_axis, axis=dim, mode="clip")
    found = copied(take, data, checked_index(call, _unexpanded(call, index, dim), x.sizes[dim]))
    return found if call.shape else found[0]


_NEUTRAL = {"amax": dtypes.lowest, "amin": dtypes.highest, "prod": lambda dtype: 1}


def _scattered(
    x: jax.Array, where: tuple[Any, ...], values: jax.Array, reduce: str | None, include_self: bool
) -> jax.Array:
    """Combines `values` into `x` at `where`, dropping the positions that lie outside it."""
    if reduce is None:
        return overwritten(x, where, values)
    if x.dtype == bool:
        reduce = "amin" if reduce in ("prod", "amin") else "amax"
    if reduce not in ("amax", "amin"):
        x, values = (each.astype(computation_dtype(x.dtype)) for each in (x, values))
    if not include_self:
        x = x.at[where].set(_NEUTRAL.get(reduce, lambda dtype: 0)(x.dtype), mode="drop")
    if reduce == "prod":
        return _scatter_product(x, where, values)
    if reduce in ("amax", "amin"):
        found = (x.at[where].max if reduce == "amax" else x.at[where].min)(values, mode="drop")
        if not is_inexact(x.dtype) or jax.typeof(found).sharding.mesh.size <= 1:
            return found
        # An extreme between devices may skip NaNs, and a sum keeps them.
        own, added = (
            jnp.where(each != each, jnp.nan, -jnp.zeros((), x.dtype)) for each in (x, values)
        )
        return found + own.at[where].add(added, mode="drop")
    total = x.at[where].add(values, mode="drop")
    if reduce == "sum":
        return total
    counts = jnp.full(x.shape, include_self, jnp.int32).at[where].add(1, mode="drop")
    counts = jnp.maximum(counts, 1).astype(x.dtype)
    return total / counts if is_inexact(x.dtype) else total // counts


def _scatter_product(
    x: jax.Array, where: tuple[jax.Array | slice, ...], values: jax.Array
) -> jax.Array:
    """JAX differentiates this only for distinct indices."""

    @jax.custom_jvp
    def product(values: jax.Array, where: tuple[jax.Array | slice, ...]) -> jax.Array:
        return jnp.ones(x.shape, x.dtype).at[where].multiply(values, mode="drop")

    @product.defjvp
    def product_jvp(
        primals: tuple[jax.Array, tuple[jax.Array | slice, ...]], tangents: tuple[jax.Array, object]
    ) -> tuple[jax.Array, jax.Array]:
        values, where = primals
        zero = values == 0
        nonzero = jnp.where(zero, 1, values)
        zeros = jnp.zeros(x.shape, jnp.int32).at[where].add(zero.astype(jnp.int32), mode="drop")
        others = product(nonzero, where).at[where].get(mode="clip") / nonzero
        # The other zeros stay factors, as a second derivative needs the slope of a lone one.
        own, count = jnp.where(zero, values, 0), zeros.at[where].get(mode="clip") - zero
        lone = (
            jnp.zeros(x.shape, x.dtype).at[where].add(own, mode="drop").at[where].get(mode="clip")
            - own
        )
        others = jnp.where(count > 1, 0, jnp.where(count == 1, others * lone, others))
        change = jnp.zeros(x.shape, x.dtype).at[where].add(others * tangents[0], mode="drop")
        return product(values, where), change

    return x * product(values, where)


@lowers(aten.scatter_reduce.two, padding="unread", dims=_scatter_dims, work=MOVE, combine=_adds)
def scatter_reduce(
    call: Call,
    x: Padded,
    dim: int,
    index: Padded,
    source: Value,
    reduce: str | None,
    include_self: bool = True,
) -> jax.Array:
    if index.data.size == 0:
        return x.data
    target, index = _at_least_vector(x), _at_least_vector(index)
    _check_fits(call, index, target, dim % target.ndim)
    if isinstance(source, Padded):
        _check_fits(call, index, _at_least_vector(source), None)
        values = resized(_at_least_vector(source).data, index.shape)
    else:
        values = jnp.broadcast_to(cast(source, x.dtype), index.shape)
    if index.shape[dim % index.ndim + 1 :] == target.shape[dim % index.ndim + 1 :]:
        index = _unexpanded(call, index, dim)
    along = jnp.where(
        live_mask(index), checked_index(call, index, target.sizes[dim]), target.shape[dim]
    )
    spelled = next((d for d in range(index.ndim) if index.shape[d] != values.shape[d]), index.ndim)
    along = along.reshape(along.shape[:spelled])
    where = replaced(
        [positions(along.shape, each) for each in range(spelled)], dim % index.ndim, along
    )
    return _scattered(target.data, where, values, reduce, include_self).reshape(x.shape)


@lowers(aten.scatter, padding="unread", dims=_scatter_dims, work=MOVE)
def scatter(
    call: Call, x: Padded, dim: int, index: Padded, source: Value, reduce: str | None = None
) -> jax.Array:
    combination = {None: None, "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(call, x, dim, index, source, combination)


@lowers(aten.scatter_add.default, padding="unread", dims=_scatter_dims, work=MOVE, combine="add")
def scatter_add(call: Call, x: Padded, dim: int, index: Padded, source: Padded) -> jax.Array:
    return scatter_reduce(call, x, dim, index, source, "sum")


def _scatter_slices(
    call: Call, x: Padded, dim: int, index: Padded, source: Padded, reduce: str | None
) -> jax.Array:
    """As a scatter, but one index moves a whole slice, which XLA does far faster."""
    target, index, source = (_at_least_vector(each) for each in (x, index, source))
    count, given = index.sizes[0], source.sizes[dim]
    if not same_size(count, given):
        call.check(count == given, "there are {0} indices for {1} slices", count, given)
    along = checked_index(call, index, target.sizes[dim])
    if x.data.size == 0:
        return x.data
    along = jnp.where(live_mask(index), along, target.shape[dim])
    shape, sizes = replaced(target.shape, dim, index.shape[0]), replaced(target.sizes, dim, count)
    where = replaced([slice(None)] * target.ndim, dim, along)
    values = broadcast(source, shape, sizes).data
    return _scattered(target.data, where, values, reduce, True).reshape(x.shape)


@lowers(aten.index_add.default, padding="unread", dims=_slices_dims, work=MOVE, combine="add")
def index_add(
    call: Call, x: Padded, dim: int, index: Padded, source: Padded, alpha: Scalar = 1
) -> jax.Array:
    wide = computation_dtype(source.dtype)
    scaled = Padded(source.data.astype(wide) * cast(alpha, wide), source.sizes)
    return _scatter_slices(call, x, dim, index, scaled, "sum")


@lowers(aten.index_copy.default, padding="unread", dims=_slices_dims, work=MOVE, combine="write")
def index_copy(call: Call, x: Padded, dim: int, index: Padded, source: Padded) -> jax.Array:
    return _scatter_slices(call, x, dim, index, source, None)
