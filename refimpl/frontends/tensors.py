"""Moves tensors between torch and NumPy without copying. JAX reads and writes NumPy as cheaply."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch

from refimpl.errors import UnsupportedError
from refimpl.lowerings.dtypes import exact_dtype

# NumPy has these only through JAX's extension types, which torch doesn't know.
_BITS = {
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of the tensor's own memory, if that is on the CPU."""
    try:
        if tensor.dtype in _BITS:
            bits = tensor.detach().view(_BITS[tensor.dtype]).numpy(force=True)
            return bits.view(exact_dtype(tensor.dtype))
        return tensor.numpy(force=True)
    except (TypeError, NotImplementedError) as error:
        kind = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise UnsupportedError(f"a tensor ({kind}) can't be handed to JAX: {error}") from None


def to_torch(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that takes over the memory of a result that nothing else holds."""
    if dtype in _BITS:
        return to_torch(array.view(exact_dtype(_BITS[dtype])), _BITS[dtype]).view(dtype)
    if not array.flags.c_contiguous or array.size < 1024:
        return torch.from_numpy(array.copy())
    # JAX marks its memory read-only, for which torch would warn.
    interface = array.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def extended(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`array` in the leading corner of a buffer of `shape`."""
    if array.shape == tuple(shape):
        return array
    return np.pad(array, [(0, room - size) for size, room in zip(array.shape, shape, strict=True)])
