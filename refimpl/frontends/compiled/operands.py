"""One attempt's tensors, handed over to JAX."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from torch import Tensor, nn

from refimpl.frontends import boundary
from refimpl.frontends.compiled.executable import Report, Roles
from refimpl.frontends.compiled.report import JitOperand, JitResult
from refimpl.frontends.compiled.weights import PlainWeights, frozen
from refimpl.frontends.device import views
from refimpl.frontends.device.memory import memory_of
from refimpl.frontends.device.tensor import DeviceTensor
from refimpl.frontends.device.values import DeviceValue, Held, compute_waiting
from refimpl.frontends.failures import devices_of
from refimpl.frontends.row_axes import leading_axes
from refimpl.padded import Padded


class Outcome(NamedTuple):
    """A run whose checks have passed. `values` are its `results` as torch and Python see them."""

    values: list[Any]
    results: list[JitResult]
    report: Report
    saved: list[jax.Array]


class Operands:
    """`tensors` are the model's state and then its other inputs.

    `values` has those that are device tensors, by position. `capacities` are the buffers' lengths
    along the dimensions that vary. `inputs` are all that the call gave, used or not. `home` holds
    all of a tensor on each device that the call runs on, if it has a device tensor.
    """

    roles = Roles()
    has_spares = False
    home: Sharding | None = None

    def __init__(
        self,
        tensors: list[Any],
        state: int,
        capacities: Mapping[int, Mapping[int, int]],
        weights: PlainWeights,
        inputs: Sequence[object],
        written: Container[int] = (),
    ) -> None:
        self.tensors, self.capacities, self._plain, self.inputs = (
            tensors,
            capacities,
            weights,
            inputs,
        )
        self.donated: list[int] = []
        self.values: dict[int, DeviceValue] = {}
        self.arrays: list[Any] = []
        self.weights: list[int] = []
        compute_waiting()
        array: JitOperand
        for position, tensor in enumerate(tensors):
            kind = type(tensor)
            if position in capacities:
                array = self._padded(position, capacities[position])
            elif position < state or (kind is not Tensor and isinstance(tensor, nn.Parameter)):
                self.weights.append(position)
                plain = weights.written if position in written else weights.array
                array = self._read(position) if kind is DeviceTensor else plain(tensor)
            elif kind is Tensor:
                array = boundary.to_argument(tensor)
            elif kind is DeviceTensor:
                array = self._read(position)
            else:
                array = boundary.to_argument(tensor) if isinstance(tensor, Tensor) else None
            self.arrays.append(array)
        if self.weights:
            weights.prepare([tensors[i] for i in self.weights if i not in self.values])
        if self.values:
            self.home = boundary.replicated(next(iter(self.values.values())).sharding)

    def follow(self, unused: Sequence[object]) -> None:
        """A device tensor says where the results go, even if the graph has no use for it."""
        for tensor in unused:
            if type(tensor) is DeviceTensor:
                self.home = boundary.replicated(views.held(tensor).sharding)

    def assign_roles(
        self, wanted: tuple[int, ...], mutated: Sequence[int], appended: Iterable[int]
    ) -> None:
        weights = [i for i in self.weights if i not in mutated] if wanted else []
        donated = [i for i in (*mutated, *(() if wanted else appended)) if i in self.values]
        inputs = (self.values[i].sharding for i in self.values.keys() - self.weights)
        self.roles = Roles(
            wanted,
            tuple(weights),
            tuple(dict.fromkeys(donated)),
            leading_axes(inputs),
            self.home is not None and devices_of(self.home)[0].platform != jax.default_backend(),
        )

    def is_only_holder(self, position: int) -> bool:
        """Whether nothing but this operand's own storage would miss its buffer."""
        value, memory = self.values[position], memory_of(self.tensors[position])
        assert memory is not None
        return value.holders == (memory.value is value)

    def as_they_are(self, positions: Sequence[int]) -> tuple[list[jax.Array], object]:
        """Arrays of weights that no write will change, for as long as the second result lives."""
        pairs = [
            (self.arrays[i], None) if i in self.values else frozen(self.tensors[i], self.arrays[i])
            for i in positions
        ]
        held = Held([self.values[i] for i in positions if i in self.values])
        owners = [self._plain.memory_of(self.tensors[i]) for i in positions]
        return [array for array, _ in pairs], (held, pairs, owners)

    def _read(self, position: int, buffer_shape: Sequence[int] | None = None) -> jax.Array:
        value = self.values[position] = views.read(self.tensors[position], buffer_shape)
        return value.array()

    def _padded(self, position: int, capacities: Mapping[int, int]) -> JitOperand:
        tensor = self.tensors[position]
        if not isinstance(tensor, Tensor):
            return np.int64(tensor)
        buffer_shape = list(tensor.shape)
        sizes: list[Any] = buffer_shape.copy()
        for dim, length in capacities.items():
            buffer_shape[dim], sizes[dim] = length, np.int64(sizes[dim])
        is_there = type(tensor) is DeviceTensor
        return Padded(
            self._read(position, buffer_shape)
            if is_there
            else boundary.to_argument(tensor, buffer_shape),
            sizes,
        )
