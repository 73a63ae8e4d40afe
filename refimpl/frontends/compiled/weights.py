"""Keeps plain weights, those that `to_device` hasn't moved, in step with JAX's arrays of them."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import torch
from torch import Tensor

from refimpl._torch_compat import address_of, lazy_clone, tensors_sharing, version_of
from refimpl.errors import UnsupportedError
from refimpl.frontends import boundary
from refimpl.frontends.compiled.in_place import Spares
from refimpl.frontends.device.memory import memory_of

_MAPPINGS = Path("/proc/self/maps")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Weight:
    tensor: Tensor
    place: tuple[object, ...]
    array: jax.Array
    # Where `array` is a copy, the values that it was made from.
    copied: Tensor | None = None


class PlainWeights:
    """Where JAX shares a tensor's memory it sees every write. A copy is compared whole."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.spares = Spares()
        self._written: set[int] = set()
        self._entries: dict[int, _Weight] = {}

    def array(self, tensor: Tensor) -> jax.Array:
        entry = self._entries.get(id(tensor))
        if (
            entry is None
            or entry.place != _place(tensor)
            or (entry.copied is not None and not torch.equal(_bits(tensor), entry.copied))
        ):
            entry = self._entries[id(tensor)] = _handed_over(tensor)
        return entry.array

    def written(self, tensor: Tensor) -> jax.Array | np.ndarray:
        """For a weight that the call replaces, of which an array would serve only once."""
        _reject_if_given_device_data(tensor)
        if id(tensor) not in self._written:
            self._written.add(id(tensor))
            _align_if_mapped(tensor)
        return boundary.lend(tensor)

    def memory_of(self, tensor: Tensor) -> object:
        """What keeps the memory of its array alive, which the array itself doesn't."""
        return self._entries.get(id(tensor))

    def prepare(self, tensors: list[Tensor]) -> None:
        """Readies the arrays of a call's weights, and drops the others once they are the most."""
        boundary.await_writes(tensors)
        if len(self._entries) > 2 * len(tensors):
            self.keep_only(tensors)

    def keep_only(self, tensors: list[Tensor]) -> None:
        wanted = set(map(id, tensors))
        self._written &= wanted
        self._entries = {key: entry for key, entry in self._entries.copy().items() if key in wanted}


def frozen(tensor: Tensor, array: jax.Array) -> tuple[jax.Array, object]:
    """`array`, safe from later writes to `tensor` for as long as the second result lives."""
    if array.unsafe_buffer_pointer() != address_of(tensor):
        return array, None
    storage = tensor.untyped_storage()
    if storage.resizable() and (tensor.is_cuda or not storage.is_shared()):
        # A write now moves the tensor to new memory, and leaves the old to the clone.
        with suppress(RuntimeError):
            return array, lazy_clone(tensor.detach())
    return boundary.upload(tensor), None


def _place(tensor: Tensor) -> tuple[object, ...]:
    """With the version, a CPU counts the uploads that an accelerator would need."""
    version = version_of(tensor) if tensor.is_cpu else None
    return address_of(tensor), tensor.shape, tensor.stride(), tensor.dtype, version


def _bits(tensor: Tensor) -> Tensor:
    """Equal where `==` is not: a NaN is itself, and -0.0 is not 0.0."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_BITS[tensor.element_size()])


def _reject_if_given_device_data(tensor: Tensor) -> None:
    if memory_of(tensor) is not None:
        raise UnsupportedError(
            f"a plain weight of shape {tuple(tensor.shape)} was given a device tensor as its "
            ".data, and can't follow its values: pass its module to refimpl.to_device"
        )


def _handed_over(tensor: Tensor) -> _Weight:
    _reject_if_given_device_data(tensor)
    _align_if_mapped(tensor)
    if (array := boundary.share(tensor)) is not None:
        return _Weight(tensor, _place(tensor), array)
    copy = tensor.detach().clone()
    array = boundary.share(copy)
    return _Weight(
        tensor, _place(tensor), boundary.upload(copy) if array is None else array, _bits(copy)
    )


def _align_if_mapped(tensor: Tensor) -> None:
    """Safetensors lie at addresses that JAX can't use. Nothing else sees that memory."""
    if tensor.numel() and address_of(tensor) % 64 and _is_mapped_from_file(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()


def _is_mapped_from_file(tensor: Tensor) -> bool:
    """Whether it is the only tensor on its storage, and that is a private mapping of a file."""
    if not (tensor.is_cpu and tensor.is_contiguous() and jax.default_backend() == "cpu"):
        return False
    if tensors_sharing(tensor.untyped_storage()) > 1 or not _MAPPINGS.exists():
        return False
    address = address_of(tensor)
    for line in _MAPPINGS.read_text(errors="replace").splitlines():
        span, access, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return access.endswith("p") and inode != "0"
    return False
