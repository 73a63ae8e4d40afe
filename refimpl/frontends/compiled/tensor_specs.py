"""What an array needs to become a tensor again."""

from collections.abc import Sequence

import jax
import torch
from jax.sharding import Sharding
from torch import Tensor

from refimpl.frontends import boundary
from refimpl.frontends.device.memory import memory_of
from refimpl.frontends.device.tensor import device_tensor
from refimpl.frontends.device.values import DeviceValue


class TensorSpec:
    """`shape` is that of the last dimensions. Any before them are batches, and have no padding."""

    sharding: Sharding | None = None
    is_state, name = False, ""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tensor.shape, tensor.dtype, boundary.HOST if tensor.is_cpu else tensor.device)

    @classmethod
    def of_gradient(cls, tensor: Tensor, value: DeviceValue | None) -> "TensorSpec":
        """`value` is what the tensor holds, if it is a device tensor."""
        spec = cls.of(tensor)
        if value is not None and (memory := memory_of(tensor)):
            spec.sharding, spec.is_state = value.sharding, memory.is_state
            spec.name = memory.name and f"{memory.name}.grad"
        return spec

    def tensor(self, array: jax.Array, home: Sharding | None) -> Tensor:
        shape = self._shape
        if array.ndim > len(shape):
            shape = (*array.shape[: array.ndim - len(shape)], *shape)
        if home is not None and self._device is boundary.HOST:
            if array.sharding.device_set != home.device_set:
                array = jax.device_put(array, (shape is self._shape and self.sharding) or home)
            return device_tensor(DeviceValue(array, shape), self._dtype, self.is_state, self.name)
        return boundary.to_torch(array, shape, self._dtype, self._device)

    def is_split_like(self, array: jax.Array) -> bool:
        """Whether `sharding` is meant for an array of this shape."""
        return self.sharding is not None and array.shape == tuple(self._shape)
