"""Keeps a model's tensors on JAX's device, and notices when they change."""

from dataclasses import dataclass

import jax
import numpy as np
import torch

from refimpl.frontends.tensors import to_numpy

# A copy's fingerprint reads this many elements, evenly spread: all of a small tensor.
_SAMPLES = 4096


@dataclass
class _Entry:
    tensor: torch.Tensor
    place: tuple[object, ...]
    array: jax.Array
    sample: torch.Tensor | None
    fingerprint: object


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _fingerprint(tensor: torch.Tensor, sample: torch.Tensor) -> object:
    """Many writes leave `_version` alone: those through `.data`, and fused optimisers'."""
    return None if tensor.is_inference() else tensor._version, to_numpy(sample).tobytes()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A view of about `_SAMPLES` elements."""
    tensor = tensor.detach()
    if tensor.is_contiguous():
        # An odd step visits every column of a matrix whose width is a power of two.
        return tensor.view(-1)[:: tensor.numel() // _SAMPLES | 1]
    step = int((tensor.numel() / _SAMPLES) ** (1 / tensor.ndim)) | 1
    return tensor[(slice(None, None, step),) * tensor.ndim]


class DeviceWeights:
    """Where JAX can share a tensor's memory it sees every write. Otherwise it keeps a copy."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def array(self, tensor: torch.Tensor) -> jax.Array:
        entry = self._entries.get(id(tensor))
        if (
            entry is None
            or entry.place != _place(tensor)
            or (
                entry.sample is not None and entry.fingerprint != _fingerprint(tensor, entry.sample)
            )
        ):
            entry = self._entries[id(tensor)] = self._transfer(tensor)
        return entry.array

    def keep_only(self, tensors: list[torch.Tensor]) -> None:
        wanted = set(map(id, tensors))
        self._entries = {key: entry for key, entry in self._entries.copy().items() if key in wanted}

    def _transfer(self, tensor: torch.Tensor) -> _Entry:
        host = to_numpy(tensor)
        # JAX may copy in the background, and the next write to the tensor mustn't race with that.
        array = jax.device_put(host, may_alias=True).block_until_ready()
        shared = array.unsafe_buffer_pointer() == tensor.data_ptr() and np.may_share_memory(
            host, array
        )
        sample = None if shared else _sample(tensor)
        fingerprint = None if sample is None else _fingerprint(tensor, sample)
        return _Entry(tensor, _place(tensor), array, sample, fingerprint)
