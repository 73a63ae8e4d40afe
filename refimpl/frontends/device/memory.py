"""Where the values of a device tensor's storage are now: on the device, on the host, or both."""

import hashlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax.sharding import Sharding
from torch import Tensor, UntypedStorage

from refimpl._torch_compat import on_storage, tensors_sharing, with_bits_of
from refimpl.frontends import boundary
from refimpl.frontends.device.values import DeviceValue, lock
from refimpl.frontends.failures import naming_buffers

storage_of = Tensor.untyped_storage


class _Storage(UntypedStorage):
    """Code that saves tensors asks for this first, even of a plain one that took our `.data`."""

    memory: "DeviceMemory"

    def data_ptr(self) -> int:
        return self.memory.lend(self).data_ptr()

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """A copy is a plain storage."""
        return UntypedStorage(*args, **kwargs)


class DeviceMemory:
    """An attribute of the storage, which it sees as one contiguous tensor of `shape`.

    Code that bypasses the dispatcher, as NumPy does, borrows the host's copy. While it has that,
    each write on the device is downloaded, and a digest tells whether it has written anything.
    The methods take the storage, as holding it would make a cycle that torch can't collect.
    """

    def __init__(
        self,
        storage: UntypedStorage,
        shape: Sequence[int],
        dtype: torch.dtype,
        sharding: Sharding,
        is_state: bool,
        name: str = "",
    ) -> None:
        self.shape, self.dtype, self.sharding = tuple(shape), dtype, sharding
        self.is_state, self.name = is_state, name
        self.value: DeviceValue | None = None
        self.is_on_host = True
        # Whether the storage came from a plain tensor, which may still write to it.
        self.is_adopted = False
        self._loan: weakref.ref[UntypedStorage] | None = None
        self._digest: bytes | None = None
        self._is_touched = False
        storage.memory = self  # type: ignore[attr-defined]
        storage.__class__ = _Storage

    def __del__(self) -> None:
        self._hold(None)

    def sharding_for(self, shape: Sequence[int]) -> Sharding:
        """That of another tensor on the same devices."""
        return self.sharding if tuple(shape) == self.shape else boundary.replicated(self.sharding)

    def on_device(self, storage: UntypedStorage) -> DeviceValue:
        if self.value is not None and self._digest is None:
            return self.value
        with lock:
            digest = _digest(storage) if self._is_lent(storage) or self._digest else None
            if self.value is None or digest != self._digest:
                with boundary.own_settings():
                    self._hold(DeviceValue(boundary.upload(self._whole(storage), self.sharding)))
            self._digest = digest if self._is_lent(storage) else None
            assert self.value is not None
            return self.value

    def to_host(self, storage: UntypedStorage) -> None:
        if not self.is_on_host:
            with lock:
                assert self.value is not None
                array = self.value.array()
                with naming_buffers([(self.name or "a result", array)]):
                    live = boundary.to_torch(array, self.value.sizes, self.dtype)
                with on_storage():
                    self._whole(storage).copy_(live)
                self.is_on_host = self._is_touched = True

    def written_on_host(self) -> None:
        self._hold(None)
        self._digest, self._is_touched = None, True

    def written_on_device(self, storage: UntypedStorage, value: DeviceValue) -> None:
        self._hold(value)
        self.is_on_host, self._digest, self.sharding = False, None, value.sharding
        if self._is_lent(storage):
            self.to_host(storage)
            self._digest = _digest(storage)
        elif self._is_touched and storage.resizable():
            # Gives the pages back, or a model that was once saved would stay in the host's memory.
            size, self._is_touched = storage.nbytes(), False
            storage.resize_(0).resize_(size)

    def lend(self, storage: UntypedStorage) -> UntypedStorage:
        """A plain storage over the host's copy. The loan lasts until nothing uses that."""
        with lock:
            self.to_host(storage)
            if self.value is not None and self._digest is None:
                self._digest = _digest(storage)
            if self._loan is None or (lent := self._loan()) is None:
                lent = torch.from_numpy(_bytes(storage)).untyped_storage()
                self._loan = weakref.ref(lent)
            return lent

    def _is_lent(self, storage: UntypedStorage) -> bool:
        if self.is_adopted and tensors_sharing(storage) <= 1 and not storage.is_shared():
            self.is_adopted = False
        return self.is_adopted or (self._loan is not None and self._loan() is not None)

    def _hold(self, value: DeviceValue | None) -> None:
        if value is not None:
            value.holders += 1
        if self.value is not None:
            self.value.holders -= 1
        self.value = value

    def _whole(self, storage: UntypedStorage) -> Tensor:
        with on_storage():
            return _blank(self.dtype).set_(storage)[: math.prod(self.shape)].view(self.shape)


def memory_of(tensor: Tensor) -> DeviceMemory | None:
    return getattr(storage_of(tensor), "memory", None)


def attach(tensor: Tensor, sharding: Sharding, is_state: bool, name: str = "") -> DeviceMemory:
    """Gives a memory to the storage of a tensor whose values are on the host."""
    storage = storage_of(tensor)
    length = storage.nbytes() // tensor.element_size()
    if tensor.is_contiguous() and tensor.numel() == length:
        return DeviceMemory(storage, tensor.shape, tensor.dtype, sharding, is_state, name)
    return DeviceMemory(
        storage, (length,), tensor.dtype, boundary.replicated(sharding), is_state, name
    )


def holding(value: DeviceValue, dtype: torch.dtype, is_state: bool, name: str = "") -> Tensor:
    """A plain tensor with untouched storage, whose memory is `value`."""
    tensor = torch.empty(value.sizes, dtype=dtype, device=boundary.HOST)
    storage = storage_of(tensor)
    memory = DeviceMemory(storage, value.sizes, dtype, value.sharding, is_state, name)
    memory.written_on_device(storage, value)
    return tensor


def borrowed(tensor: Tensor) -> Tensor:
    """A plain alias of a device tensor, for code that reads or writes its memory directly."""
    storage = storage_of(tensor)
    return over(storage.memory.lend(storage), tensor)  # type: ignore[attr-defined]


def over(storage: UntypedStorage, like: Tensor) -> Tensor:
    with on_storage():
        alias = _blank(like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())
    return with_bits_of(like, alias)


def _blank(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=boundary.HOST)


def _bytes(storage: UntypedStorage) -> np.ndarray:
    if not storage.nbytes():
        return np.empty(0, "uint8")
    return boundary.bytes_at(UntypedStorage.data_ptr(storage), storage.nbytes(), owner=storage)


def _digest(storage: UntypedStorage) -> bytes:
    return hashlib.sha256(_bytes(storage).data).digest()
