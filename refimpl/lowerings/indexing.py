"""Reading and writing at indices. A padded index reads anything, and writes nowhere."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype, is_inexact
from refimpl.lowerings.facts import MOVE, OpView, letters
from refimpl.lowerings.registry import lowers
from refimpl.lowerings.selection import broadcast_together, coordinates, live_true
from refimpl.padded import (
    Extent,
    Padded,
    broadcast,
    copied,
    live_mask,
    padded_dims,
    positions,
    resized,
    same_size,
    taken,
)

aten = torch.ops.aten

Indices = Sequence[Padded | None]


def checked_index(call: Call, index: Padded, size: Extent, wraps: bool = False) -> jax.Array:
    """The index's buffer, after checking its live part against a dimension of `size`."""
    data, size = index.data, jnp.asarray(size, jnp.int32)
    if data.dtype.itemsize > 4:
        # What lies beyond 32 bits is still out of bounds at their ends.
        data = lax.clamp(-(2**31), data.astype(int), 2**31 - 1)
    data = data.astype(jnp.int32)
    if data.size and not call.indexes_in_range():
        outside = ((data < (-size if wraps else 0)) | (data >= size)) & live_mask(index)
        first = jnp.where(outside.ravel(), positions([data.size], 0), data.size).min()
        culprit = lax.dynamic_index_in_dim(
            index.data.ravel(), first, 0, False, allow_negative_indices=False
        )
        message = "index {0} is out of bounds for a dimension of size {1}"
        call.check(first == data.size, message, culprit, size)
    return jnp.where(data < 0, data + size, data) if wraps else data


def overwritten(x: jax.Array, where: Sequence[jax.Array | slice], values: jax.Array) -> jax.Array:
    """`x` with `values` at `where`, which holds indices and full slices. Outside `x` is nowhere."""
    return _overwritten(x, [None if isinstance(part, slice) else part for part in where], values)


def _at(x: jax.Array, indices: Sequence[jax.Array | None]) -> Any:
    return x.at[tuple(slice(None) if part is None else part for part in indices)]


def _read(x: jax.Array, indices: Sequence[jax.Array | None]) -> jax.Array:
    return _at(x, indices).get(mode="clip", wrap_negative_indices=False)


@jax.custom_jvp
def _overwritten(x: jax.Array, indices: Sequence[jax.Array | None], values: jax.Array) -> jax.Array:
    return _at(x, indices).set(values, mode="drop", wrap_negative_indices=False)


@_overwritten.defjvp
def _overwritten_jvp(
    primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """Where indices repeat, eager gives the gradient to every writer, and JAX to the winner."""
    (x, indices, _), (x_change, _, values_change) = primals, tangents
    result = _overwritten(*primals)
    if not is_inexact(x.dtype):
        return result, x_change
    shape = [1 if part is None else capacity for part, capacity in zip_longest(indices, x.shape)]
    kept = jnp.where(_overwritten(jnp.zeros(shape, bool), indices, True), 0, x_change)
    return result, _at(kept, indices).add(values_change, mode="drop", wrap_negative_indices=False)


def is_mask(index: Padded | None) -> bool:
    return index is not None and index.dtype in (bool, jnp.uint8)


def _check_mask_shape(call: Call, x: Padded, mask: Padded, first_dim: int) -> None:
    for own, size in zip(mask.sizes, x.sizes[first_dim:], strict=False):
        if not same_size(own, size):
            call.check(own == size, "a mask of size {0} indexes a dimension of size {1}", own, size)


def _resolved(call: Call, x: Padded, indices: Indices, makes_size: bool) -> dict[int, Padded]:
    """For each indexed dimension, non-negative integer indices, all of one shape."""
    by_dim: dict[int, Padded] = {}
    from_masks: set[int] = set()
    dim = 0
    for index in indices:
        if index is not None and is_mask(index):
            _check_mask_shape(call, x, index, dim)
            mask = live_true(index)
            count = mask.sum()
            capacity = call.capacity(count, mask.size) if makes_size else mask.size
            for column in coordinates(mask, capacity, count):
                by_dim[dim] = column
                from_masks.add(dim)
                dim += 1
        else:
            by_dim.update({} if index is None else {dim: index})
            dim += 1
    spread = dict(zip(by_dim, broadcast_together(list(by_dim.values())), strict=True))
    for dim, index in spread.items():
        for own, size in zip(by_dim[dim].sizes[::-1], index.sizes[::-1], strict=False):
            if not (same_size(own, size) or same_size(own, 1)):
                message = "indices of sizes {0} and {1} can't be broadcast together"
                call.check((own == size) | (own == 1), message, own, size)
        if dim not in from_masks:
            spread[dim] = Padded(checked_index(call, index, x.sizes[dim], True), index.sizes)
    return spread


def _arranged(
    whole: Sequence[object], dims: Sequence[int], indexed: Sequence[object]
) -> tuple[Any, ...]:
    """NumPy's rule: the indices' dims replace the indexed ones if those adjoin, else they lead."""
    if dims[-1] - dims[0] == len(dims) - 1:
        return (*whole[: dims[0]], *indexed, *whole[dims[-1] + 1 :])
    return (*indexed, *(each for dim, each in enumerate(whole) if dim not in dims))


def _indexed_terms(op: OpView) -> tuple[str, str, str] | None:
    """The terms of the indexed tensor, of the indices, and of the elements that they pick."""
    dims = [dim for dim, index in enumerate(op.indices) if index is not None]
    if any(op.indices[dim].dtype in (torch.bool, torch.uint8) for dim in dims):
        return None
    whole = letters(op.self.ndim, dims)
    return whole, ", ".join(["..."] * len(dims)), "".join(_arranged(whole, dims, ["..."]))


def _read_dims(op: OpView) -> str | None:
    found = _indexed_terms(op)
    return found and "{}, {} -> {}".format(*found)


def _write_dims(op: OpView) -> str | None:
    """For vectors of indices into adjoining dimensions."""
    found = _indexed_terms(op)
    vectors = [index for index in op.indices if index is not None]
    if not found or any(x.ndim != 1 for x in vectors) or "_" * len(vectors) not in found[0]:
        return None
    picked = found[2].replace("...", "Z")
    if op.values.ndim > len(picked):
        return None
    pairs = zip(picked[len(picked) - op.values.ndim :], op.values.shape, strict=True)
    values = "".join("_" if size == 1 else letter for letter, size in pairs)
    return f"{found[0]}, {'Z, ' * len(vectors)}{values} -> {found[0]}"


def _select_dims(op: OpView) -> str | None:
    whole = letters(op.self.ndim, [op.dim])
    return f"{whole}, Z -> {whole.replace('_', 'Z')}" if whole and op.index.ndim else None


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, padding="unread", dims=_read_dims, work=MOVE)
def index(call: Call, x: Padded, indices: Indices) -> Padded:
    by_dim = _resolved(call, x, indices, makes_size=True)
    data = resized(x.data, [max(capacity, dim in by_dim) for dim, capacity in enumerate(x.shape)])
    where = [by_dim[dim].data if dim in by_dim else None for dim in range(x.ndim)]
    sizes = _arranged(x.sizes, list(by_dim), next(iter(by_dim.values())).sizes)
    return Padded(
        _read(data, where) if call.indexes_by_mask() else copied(_read, data, where), sizes
    )


@lowers(
    aten.index_put.default,
    aten._unsafe_index_put.default,
    padding="unread",
    dims=_write_dims,
    work=MOVE,
    combine=lambda op: "add" if op.accumulate else "write",
)
def index_put(
    call: Call, x: Padded, indices: Indices, values: Padded, accumulate: bool = False
) -> jax.Array:
    values = Padded(cast(values.data, x.dtype), values.sizes)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if (
        len(given) == 1
        and is_mask(given[0][1])
        and values.data.size == 1
        and not padded_dims(values)
    ):
        dim, mask = given[0]
        _check_mask_shape(call, x, mask, dim)
        chosen = resized(live_true(mask), x.shape[dim : dim + mask.ndim])
        chosen = chosen.reshape(chosen.shape + (1,) * (x.ndim - dim - mask.ndim))
        value = values.data.reshape(())
        return jnp.where(chosen, x.data + value if accumulate else value, x.data)

    by_dim = _resolved(call, x, indices, makes_size=False)
    first = next(iter(by_dim.values()))
    shape = _arranged(x.shape, list(by_dim), first.shape)
    sizes = _arranged(x.sizes, list(by_dim), first.sizes)
    surplus = max(values.ndim - len(shape), 0)
    values = Padded(values.data.reshape(values.shape[surplus:]), values.sizes[surplus:])
    for own, size in zip(values.sizes[::-1], sizes[::-1], strict=False):
        if not (same_size(own, size) or same_size(own, 1)):
            message = "values of size {0} can't be written to a selection of size {1}"
            call.check((own == size) | (own == 1), message, own, size)
    if x.data.size == 0:
        return x.data
    live = live_mask(first)
    where = tuple(
        jnp.where(live, by_dim[dim].data, capacity) if dim in by_dim else slice(None)
        for dim, capacity in enumerate(x.shape)
    )
    update = broadcast(values, shape, sizes).data
    if not accumulate:
        return overwritten(x.data, where, update)
    wide = x.dtype if call.indexes_by_mask() else computation_dtype(x.dtype)
    places = x.data.astype(wide).at[where]
    add = places.max if x.dtype == bool else places.add
    return add(update.astype(wide), mode="drop", wrap_negative_indices=False)


@lowers(aten.index_select.default, padding="unread", dims=_select_dims, work=MOVE)
def index_select(call: Call, x: Padded, dim: int, index: Padded) -> jax.Array:
    source = checked_index(call, index, x.sizes[dim] if x.ndim else 1).reshape(-1)
    return taken(x.data, dim, source) if x.ndim else x.data


@lowers(
    aten.embedding.default,
    padding="unread",
    dims=lambda op: None if op.scale_grad_by_freq else "__, ... -> ..._",
    work=MOVE,
)
def embedding(
    call: Call,
    weight: Padded,
    index: Padded,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> jax.Array:
    source = checked_index(call, index, weight.sizes[0])
    rows = taken(weight.data, 0, source)
    frozen = lax.stop_gradient(rows)
    if scale_grad_by_freq:
        live = jnp.broadcast_to(live_mask(index), index.shape)
        uses = (
            jnp.zeros(weight.shape[0], computation_dtype(rows.dtype))
            .at[source]
            .add(live, mode="drop")
        )
        rows = frozen + (rows - frozen) / jnp.maximum(taken(uses, 0, source), 1)[..., None]
    return rows if padding_idx < 0 else jnp.where((source == padding_idx)[..., None], frozen, rows)
