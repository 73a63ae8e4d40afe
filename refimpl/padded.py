"""The padded value, and the few ways to mask and re-index it."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import export, lax

if TYPE_CHECKING:
    from typing_extensions import TypeIs

# A Python int is a static size. A run-time size is an integer scalar array.
Extent = int | jax.Array
# Likewise for any number, such as a size or the result of `.item()`.
Real = bool | int | float | jax.Array
Scalar = Real | complex
_Item = TypeVar("_Item")


@jax.tree_util.register_pytree_node_class
class Padded:
    """An array whose sizes are known at run time: a static buffer and the live extent of each dim.

    The live elements fill the buffer's leading corner. In an output the rest is zero. In an input,
    and between ops, the rest may hold anything, and so may the rest of a cotangent.
    """

    __slots__ = ("data", "sizes")

    def __init__(self, data: jax.Array, sizes: Iterable[Extent] | None = None) -> None:
        self.data = data
        given = data.shape if sizes is None else tuple(sizes)
        if len(given) != data.ndim:
            raise ValueError(f"a buffer of shape {data.shape} needs {data.ndim} sizes, not {given}")
        self.sizes: tuple[Extent, ...] = tuple(
            jnp.asarray(size) if is_static(size) and size != capacity else size
            for size, capacity in zip(given, data.shape, strict=True)
        )

    def unpad(self) -> jax.Array:
        """The exact array. Its shape depends on data, so call this outside `jit`."""
        if self.data.ndim != len(self.sizes) or any(jnp.ndim(size) for size in self.sizes):
            raise ValueError(
                "this Padded holds a batch, with sizes for each example; "
                "take one first: jax.tree.map(lambda leaf: leaf[i], padded).unpad()"
            )
        return self.data[tuple(slice(int(size)) for size in self.sizes)]

    @property
    def shape(self) -> tuple[int, ...]:
        """The buffer's shape: the capacity of each dimension."""
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def dtype(self) -> jnp.dtype:
        return self.data.dtype

    def __repr__(self) -> str:
        return f"Padded(data={self.data!r}, sizes={self.sizes!r})"

    def tree_flatten(self) -> tuple[list[Extent], tuple[int | None, ...]]:
        static = tuple(size if is_static(size) else None for size in self.sizes)
        return [self.data, *(size for size in self.sizes if not is_static(size))], static

    @classmethod
    def tree_unflatten(cls, static: Sequence[int | None], leaves: Sequence[Any]) -> "Padded":
        # JAX passes batched arrays and mere placeholders as leaves, so nothing is validated.
        padded = object.__new__(cls)
        padded.data, run_time = leaves[0], iter(leaves[1:])
        padded.sizes = tuple(next(run_time) if size is None else size for size in static)
        return padded


# A tensor, static or not, or a number.
Value = Padded | Scalar
# What a graph takes and gives. Tracing has fixed a text or a None.
GraphValue = Value | str | None

export.register_pytree_node_serialization(
    Padded,
    serialized_name="refimpl.Padded.v1",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
)


def expect_padded(value: object) -> Padded:
    """For a value that the graph shows to be a tensor."""
    assert isinstance(value, Padded), value
    return value


def is_static(size: object) -> "TypeIs[int]":
    return isinstance(size, int)


def same_size(a: Extent, b: Extent) -> bool:
    """Whether two sizes are known to be equal. The runtime makes each run-time size just once."""
    return a == b if is_static(a) and is_static(b) else a is b


def padded_dims(x: Padded) -> list[int]:
    return [dim for dim, size in enumerate(x.sizes) if not is_static(size)]


def live_count(x: Padded, dims: Iterable[int] | None = None) -> Extent:
    return math.prod(x.sizes if dims is None else [x.sizes[dim] for dim in dims])


def replaced(items: Sequence[_Item], dim: int, item: _Item) -> tuple[_Item, ...]:
    copy = list(items)
    copy[dim] = item
    return tuple(copy)


def positions(shape: Sequence[int], dim: int) -> jax.Array:
    """0, 1, 2, ... along `dim`, in a shape that broadcasts against `shape`."""
    column = replaced([1] * len(shape), dim, shape[dim])
    return lax.broadcasted_iota(jnp.int32, column, dim % len(shape))


def live_mask(x: Padded, dims: Iterable[int] | None = None) -> jax.Array:
    """True where `x` is live along `dims` (all by default). It broadcasts against the buffer."""
    masks = [
        positions(x.shape, dim) < jnp.asarray(x.sizes[dim], jnp.int32)
        for dim in (range(x.ndim) if dims is None else dims)
        if not is_static(x.sizes[dim])
    ]
    return reduce(jnp.logical_and, masks) if masks else jnp.ones((1,) * x.ndim, bool)


def filled(x: Padded, value: Scalar, dims: Iterable[int] | None = None) -> Padded:
    """`x` with `value` in its padding. This also clears the padding of the cotangent."""
    chosen = list(range(x.ndim) if dims is None else dims)
    if all(is_static(x.sizes[dim]) for dim in chosen):
        return x
    return Padded(jnp.where(live_mask(x, chosen), x.data, jnp.asarray(value, x.dtype)), x.sizes)


def resized(data: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Cuts a buffer, or extends it with zeros, at the end of each dimension."""
    if data.shape == tuple(shape):
        return data
    kept = [min(old, new) for old, new in zip(data.shape, shape, strict=True)]
    data = lax.slice(data, [0] * data.ndim, kept)
    if data.shape == tuple(shape):
        return data
    added = [(0, new - old, 0) for old, new in zip(kept, shape, strict=True)]
    return lax.pad(data, jnp.zeros((), data.dtype), added)


def window(data: jax.Array, dim: int, start: Extent, length: int) -> jax.Array:
    """`length` entries along `dim` from `start` >= 0. Those past the buffer's end are zero."""
    if is_static(start):
        data = lax.slice_in_dim(data, min(start, data.shape[dim]), None, axis=dim)
        return resized(data, replaced(data.shape, dim, length))
    # Without the extension, XLA would move a window that overhangs back inside the buffer.
    data = resized(data, replaced(data.shape, dim, data.shape[dim] + length))
    return lax.dynamic_slice_in_dim(data, start, length, dim, allow_negative_indices=False)


def taken(data: jax.Array, dim: int, source: jax.Array) -> jax.Array:
    """Re-indexes `dim`. A source outside the buffer, as padding may ask for, reads its edge."""
    if data.shape[dim] == 0:
        data = resized(data, replaced(data.shape, dim, 1))
    return copied(partial(jnp.take, axis=dim, mode="clip"), data, source)


def copied(copy: Callable[..., jax.Array], data: jax.Array, *indices: object) -> jax.Array:
    """`copy(data, *indices)`, which may repeat elements. Their gradients add up in float32."""
    if data.dtype not in (jnp.bfloat16, jnp.float16):
        return copy(data, *indices)

    @jax.custom_jvp
    def narrow(data: jax.Array, indices: tuple[object, ...]) -> jax.Array:
        return copy(data, *indices)

    @narrow.defjvp
    def change(
        primals: tuple[jax.Array, tuple[object, ...]], tangents: tuple[jax.Array, object]
    ) -> tuple[jax.Array, jax.Array]:
        wide = copy(tangents[0].astype(jnp.float32), *primals[1])
        return narrow(*primals), wide.astype(primals[0].dtype)

    return narrow(data, indices)


def broadcast(x: Padded, shape: Sequence[int], sizes: Sequence[Extent]) -> Padded:
    """Broadcasts `x` to a buffer of `shape` whose live extents are `sizes`."""
    added = len(shape) - x.ndim
    data = x.data.reshape((1,) * added + x.shape) if added else x.data
    spread = []
    for dim, (old, new) in enumerate(zip((1,) * added + x.sizes, sizes, strict=True)):
        if same_size(old, new) and data.shape[dim] == shape[dim]:
            continue
        spread.append(dim)
        if data.shape[dim] != 1:
            data = resized(data, replaced(data.shape, dim, shape[dim]))
            if not is_static(old) and shape[dim]:
                data = jnp.where(old == 1, lax.slice_in_dim(data, 0, 1, axis=dim), data)
    stretch = partial(jnp.broadcast_to, shape=tuple(shape))
    result = Padded(data if data.shape == tuple(shape) else copied(stretch, data), sizes)
    # The gradient of a broadcast is a sum, which must not add up the cotangent's padding.
    return filled(result, 0, spread) if jnp.issubdtype(x.dtype, jnp.inexact) else result


def reshaped(x: Padded, shape: Sequence[int], sizes: Sequence[Extent]) -> jax.Array:
    """A buffer of `shape` that holds the live elements of `x`, in order, with extents `sizes`."""
    if 0 in shape or 0 in x.shape:
        return jnp.zeros(shape, x.dtype)
    old = [
        (size, capacity)
        for size, capacity in zip(x.sizes, x.shape, strict=True)
        if not _is_one(size)
    ]
    new = [
        (size, capacity) for size, capacity in zip(sizes, shape, strict=True) if not _is_one(size)
    ]
    before, old, new = _without_shared_start(old, new)
    after, old, new = _without_shared_start(old[::-1], new[::-1])
    old, new = old[::-1], new[::-1]
    data = x.data.reshape(before, -1, after)
    new_shape = [capacity for _, capacity in new]
    if all(is_static(size) for size, _ in old[1:] + new[1:]):
        # Padding only ever trails the live elements, so they are in the right places already.
        return resized(data, (before, math.prod(new_shape), after)).reshape(shape)
    rank = jnp.zeros((), jnp.int32)
    for dim, (size, _) in enumerate(new):
        rank = rank * jnp.asarray(size, jnp.int32) + positions(new_shape, dim)
    source, stride = jnp.zeros_like(rank), 1
    for size, capacity in reversed(old):
        rank, position = jnp.divmod(rank, jnp.maximum(jnp.asarray(size, jnp.int32), 1))
        source, stride = source + position * stride, stride * capacity
    return taken(data, 1, source.reshape(-1)).reshape(shape)


_Dims = list[tuple[Extent, int]]


def _is_one(size: Extent) -> bool:
    return is_static(size) and size == 1


def _without_shared_start(old: _Dims, new: _Dims) -> tuple[int, _Dims, _Dims]:
    """Splits off the leading dims whose elements a reshape leaves in place, and counts those."""
    shared = old_count = new_count = 1
    i = j = 0
    rest = old, new
    while (i < len(old) and j < len(new)) or old_count != new_count:
        if old_count == new_count and old[i][0] is new[j][0] and old[i][1] == new[j][1]:
            old_count = new_count = old_count * old[i][1]
            i, j = i + 1, j + 1
        elif old_count <= new_count and i < len(old) and is_static(old[i][0]):
            old_count, i = old_count * old[i][1], i + 1
        elif old_count > new_count and j < len(new) and is_static(new[j][0]):
            new_count, j = new_count * new[j][1], j + 1
        else:
            break
        if old_count == new_count:
            shared, rest = old_count, (old[i:], new[j:])
    return shared, *rest
