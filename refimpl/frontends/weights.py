"""Keeps a model's tensors on JAX's device, and notices when they change."""

import math
import threading
from dataclasses import dataclass

import jax
import numpy as np
import torch

from refimpl.frontends.tensors import to_numpy

# A copy's fingerprint holds all of a tensor of up to this many elements.
_WHOLE = 2**16
_FEWEST_SAMPLES = 1024


@dataclass
class _Entry:
    tensor: torch.Tensor
    place: tuple[object, ...]
    array: jax.Array
    # Where `array` is a copy: a view of some of the tensor's elements, and what they were.
    sample: np.ndarray | torch.Tensor | None = None
    fingerprint: object = None


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _fingerprint(tensor: torch.Tensor, sample: np.ndarray | torch.Tensor) -> object:
    """Many writes leave `_version` alone: those through `.data`, and fused optimisers'."""
    values = sample if isinstance(sample, np.ndarray) else to_numpy(sample)
    return None if tensor.is_inference() else tensor._version, values.tobytes()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A view that has an element at each index of each dimension, so it sees any row change."""
    tensor = tensor.detach()
    dense = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).squeeze()
    if tensor.numel() <= _WHOLE or not dense.is_contiguous():
        return tensor
    rows, columns = len(dense), dense[0].numel()
    # No longer than a row, the step skips none. Coprime to a row's length, it meets every column.
    longest = min(rows, columns, tensor.numel() // _FEWEST_SAMPLES)
    step = next(step for step in range(longest, 0, -1) if math.gcd(step, columns) == 1)
    return dense.view(-1)[::step]


class DeviceWeights:
    """Where JAX can share a tensor's memory it sees every write. Otherwise it keeps a copy."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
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
        # JAX may copy in the background, and the next write to the tensor mustn't race with that.
        array = jax.device_put(to_numpy(tensor), may_alias=True).block_until_ready()
        if array.unsafe_buffer_pointer() == tensor.data_ptr():
            return _Entry(tensor, _place(tensor), array)
        view = _sample(tensor)
        is_live_in_numpy = view.is_cpu and not (view.is_conj() or view.is_neg())
        sample = to_numpy(view) if is_live_in_numpy else view
        return _Entry(tensor, _place(tensor), array, sample, _fingerprint(tensor, sample))
