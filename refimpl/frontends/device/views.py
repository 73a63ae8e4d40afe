"""Reads and writes a tensor on the device, when it may be any view of its storage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Sharding
from torch import Tensor

from refimpl._torch_compat import on_storage
from refimpl.frontends import boundary
from refimpl.frontends.device.memory import DeviceMemory, over, storage_of
from refimpl.frontends.device.values import DeviceValue, number
from refimpl.padded import positions, resized

Shape = tuple[int, ...]


def is_whole(tensor: Tensor, memory: DeviceMemory) -> bool:
    is_exact = tensor.shape == memory.shape and tensor.is_contiguous()
    return is_exact and has_own_elements(tensor, memory)


def has_own_elements(tensor: Tensor, memory: DeviceMemory) -> bool:
    """A view that reads the same bytes as other numbers is left to the host."""
    return tensor.dtype == memory.dtype and not (tensor.is_conj() or tensor.is_neg())


def read(tensor: Tensor, buffer_shape: Sequence[int] | None = None) -> DeviceValue:
    """The tensor's elements, in the leading corner of a `buffer_shape`, or of their own shape."""
    storage = storage_of(tensor)
    memory: DeviceMemory = storage.memory  # type: ignore[attr-defined]
    sizes = tuple(tensor.shape)
    buffer_shape = sizes if buffer_shape is None else tuple(buffer_shape)
    if not has_own_elements(tensor, memory):
        return read_plain(host_copy(tensor), memory.sharding, buffer_shape)
    base = memory.on_device(storage)
    if sizes == memory.shape and tensor.is_contiguous():
        return fitted(base, buffer_shape)
    if (order := _dense_order(tensor, base, buffer_shape)) is not None:
        step, operands = _Rearrange(order, buffer_shape), [base]
    else:
        step, operands = _Gather(buffer_shape, _is_flat(base)), [base, *_addressing(tensor, base)]  # type: ignore[assignment]
    return DeviceValue.of_step(step, operands, _like(base, buffer_shape), sizes)


def fills_storage(tensor: Tensor) -> bool:
    return is_whole(tensor, storage_of(tensor).memory)  # type: ignore[attr-defined]


def held(tensor: Tensor) -> DeviceValue:
    """The elements of a tensor that fills its storage, in the buffer that they have now."""
    storage = storage_of(tensor)
    return storage.memory.on_device(storage)  # type: ignore[attr-defined]


def read_plain(
    tensor: Tensor, sharding: Sharding, buffer_shape: Sequence[int] | None = None
) -> DeviceValue:
    """Uploads a plain tensor to all of the same devices."""
    if not tensor.ndim and tensor.dtype.itemsize >= 4:
        return number(boundary.to_numpy(tensor)[()], sharding)
    with boundary.own_settings():
        array = boundary.upload(tensor, boundary.replicated(sharding), buffer_shape)
    return DeviceValue(array, tensor.shape)


def fitted(value: DeviceValue, buffer_shape: Shape) -> DeviceValue:
    if value.buffer_shape == buffer_shape:
        return value
    return DeviceValue.of_step(
        _Resize(buffer_shape), [value], _like(value, buffer_shape), value.sizes
    )


def write(tensor: Tensor, value: DeviceValue) -> None:
    storage = storage_of(tensor)
    memory: DeviceMemory = storage.memory  # type: ignore[attr-defined]
    if not is_whole(tensor, memory):
        base = fitted(memory.on_device(storage), memory.shape)
        operands = [base, fitted(value, value.sizes), *_addressing(tensor, base)]
        value = DeviceValue.of_step(_scatter, operands, _like(base, base.buffer_shape))
    memory.written_on_device(storage, value)


def host_copy(tensor: Tensor) -> Tensor:
    """A plain tensor, only to be read. Of a part of its storage, only that part is downloaded."""
    storage = storage_of(tensor)
    memory: DeviceMemory = storage.memory  # type: ignore[attr-defined]
    is_part = 0 < 2 * tensor.numel() <= math.prod(memory.shape)
    if is_part and not memory.is_on_host and has_own_elements(tensor, memory):
        part = boundary.to_torch(read(tensor).array(), None, tensor.dtype)
        with on_storage():
            return torch.clone(part)
    memory.to_host(storage)
    return over(storage, tensor)


def _like(base: DeviceValue, buffer_shape: Shape) -> jax.ShapeDtypeStruct:
    is_known = buffer_shape == base.buffer_shape or base.sharding.is_fully_replicated
    sharding = (
        base.sharding if buffer_shape == base.buffer_shape else boundary.replicated(base.sharding)
    )
    return jax.ShapeDtypeStruct(buffer_shape, base.dtype, sharding=sharding if is_known else None)


def _is_flat(base: DeviceValue) -> bool:
    """Whether all the padding comes after the live elements, so that eager's offsets hold."""
    return base.sizes[1:] == base.buffer_shape[1:]


def _dense_order(tensor: Tensor, base: DeviceValue, buffer_shape: Shape) -> Shape | None:
    """The dimensions that aren't broadcast, outermost first, if they cover a leading run."""
    strides, sizes = tensor.stride(), tensor.shape
    order = sorted((dim for dim, size in enumerate(sizes) if size > 1 and strides[dim]))
    order.sort(key=lambda dim: -strides[dim])
    is_dense = all(
        strides[dim] == math.prod(buffer_shape[inner] for inner in order[place + 1 :])
        for place, dim in enumerate(order)
    )
    return tuple(order) if is_dense and not tensor.storage_offset() and _is_flat(base) else None


def _addressing(tensor: Tensor, base: DeviceValue) -> list[DeviceValue]:
    """Run-time numbers, so that `x[i]` needs no program for each `i`."""
    kind = np.int32 if math.prod(base.buffer_shape) < 2**31 else np.int64
    numbers = (tensor.storage_offset(), *tensor.stride(), *(() if _is_flat(base) else base.sizes))
    return [number(kind(each), base.sharding) for each in numbers]


def _offsets(shape: Shape, start: jax.Array, strides: Sequence[jax.Array]) -> jax.Array:
    steps = (positions(shape, dim) * stride for dim, stride in enumerate(strides))
    return jnp.broadcast_to(sum(steps, start), shape)


@dataclass(frozen=True)
class _Resize:
    buffer_shape: Shape

    def __call__(self, base: jax.Array) -> jax.Array:
        return resized(base, self.buffer_shape)


@dataclass(frozen=True)
class _Rearrange:
    order: Shape
    buffer_shape: Shape

    def __call__(self, base: jax.Array) -> jax.Array:
        stored = [self.buffer_shape[dim] for dim in self.order]
        dense = resized(base.reshape(-1), [math.prod(stored)]).reshape(stored)
        dims = sorted(self.order)
        upright = dense.transpose([self.order.index(dim) for dim in dims])
        return jax.lax.broadcast_in_dim(upright, self.buffer_shape, dims)


@dataclass(frozen=True)
class _Gather:
    buffer_shape: Shape
    is_flat: bool

    def __call__(self, base: jax.Array, start: jax.Array, *numbers: jax.Array) -> jax.Array:
        offsets = _offsets(self.buffer_shape, start, numbers[: len(self.buffer_shape)])
        if self.is_flat:
            return jnp.take(base.reshape(-1), offsets, mode="clip")
        indices = []
        for size in reversed(numbers[len(self.buffer_shape) :]):
            offsets, index = jnp.divmod(offsets, size)
            indices.append(index)
        return base.at[tuple(reversed(indices))].get(mode="clip")


def _scatter(base: jax.Array, part: jax.Array, start: jax.Array, *strides: jax.Array) -> jax.Array:
    return base.reshape(-1).at[_offsets(part.shape, start, strides)].set(part).reshape(base.shape)
