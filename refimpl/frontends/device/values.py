"""What a device tensor holds at one moment: an array, or a step that will give it.

An optimiser takes about ten small ops for each parameter. Left to wait, they become one program
that passes over the parameter once and reuses its buffers.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Sharding

from refimpl.frontends import boundary
from refimpl.frontends.failures import naming_buffers

Step = Callable[..., jax.Array]
# Each step with the places of its operands, among the inputs and then the earlier steps' results.
_Plan = tuple[tuple[Step, tuple[int, ...]], ...]

# A step that waits keeps its operands alive.
_MOST_WAITING_STEPS = 32

lock = threading.RLock()
_waiting: dict[int, "weakref.ref[DeviceValue]"] = {}


class DeviceValue:
    """`sizes` are live, and `buffer_shape` is padded. A value with no `holders` is donated."""

    def __init__(
        self, array: jax.Array | jax.ShapeDtypeStruct, sizes: Sequence[int] | None = None
    ) -> None:
        self._array: Any = array
        self._step: Step | None = None
        self._operands: Sequence[DeviceValue] = ()
        self._steps = self.holders = 0
        self.buffer_shape: tuple[int, ...] = array.shape
        self.sizes = self.buffer_shape if sizes is None else tuple(sizes)
        self.dtype, self.sharding = array.dtype, array.sharding

    @classmethod
    def of_step(
        cls,
        step: Step,
        operands: Sequence["DeviceValue"],
        like: jax.ShapeDtypeStruct,
        sizes: Sequence[int] | None = None,
    ) -> "DeviceValue":
        """The value of `step(*operands)`. With no sharding in `like`, XLA chooses one at once."""
        value = cls(like, sizes)
        with lock:
            for operand in operands:
                # Otherwise one coefficient would join the steps of every parameter in one program.
                if operand._step is not None and operand.buffer_shape != value.buffer_shape:
                    operand.array()
                operand.holders += 1
            value._step, value._operands = step, operands
            value._steps = 1 + sum([operand._steps for operand in operands])
            _waiting[id(value)] = weakref.ref(value)
        if value._steps > _MOST_WAITING_STEPS or value.sharding is None:
            value.array()
        return value

    def __del__(self) -> None:
        if self._step is not None:
            self._forget_step()

    def array(self) -> jax.Array:
        if self._step is not None:
            compute([self])
        return self._array

    def settle(self, array: jax.Array) -> None:
        """From now on `array` is this value."""
        self._array, self.sharding = array, array.sharding

    def become_part_of(self, longer: "DeviceValue") -> None:
        """Its buffer now holds `longer`, which starts with it. If it lives on, it takes a copy."""
        with lock:
            longer.holders += 1
            self._step, self._operands, self._steps = jnp.copy, [longer], 1
            _waiting[id(self)] = weakref.ref(self)

    def _forget_step(self) -> None:
        for operand in self._operands:
            operand.holders -= 1
        self._step, self._operands, self._steps = None, (), 0
        _waiting.pop(id(self), None)


class Held:
    """Keeps values from being donated for as long as it lives."""

    def __init__(self, values: Sequence[DeviceValue]) -> None:
        self._values = values
        for value in values:
            value.holders += 1

    def __del__(self) -> None:
        for value in self._values:
            value.holders -= 1


def compute_waiting() -> None:
    """Frees the operands of the steps that wait. The newest go first, as they include the rest."""
    if _waiting:
        with lock:
            for reference in reversed(list(_waiting.values())):
                if (value := reference()) is not None:
                    value.array()


def number(scalar: Any, sharding: Sharding) -> DeviceValue:
    """One upload serves all the parameters that a learning rate is used for."""
    return _number(scalar.tobytes(), scalar.dtype, sharding)


@lru_cache(maxsize=256)
def _number(bits: bytes, dtype: np.dtype, sharding: Sharding) -> DeviceValue:
    tensor = torch.tensor(np.frombuffer(bits, dtype)).reshape(())
    with boundary.own_settings():
        value = DeviceValue(boundary.upload(tensor, boundary.replicated(sharding)))
    value.holders += 1
    return value


def _count_uses(value: DeviceValue, uses: dict[DeviceValue, int]) -> None:
    """Adds `value` after all that it is computed from, each with the steps that read it."""
    for operand in value._operands:
        if operand not in uses:
            _count_uses(operand, uses)
        uses[operand] += 1
    uses[value] = 0


def compute(wanted: Sequence[DeviceValue]) -> None:
    """Those that wait become one program."""
    with lock:
        _compute([value for value in wanted if value._step is not None])


def _compute(wanted: Sequence[DeviceValue]) -> None:
    uses: dict[DeviceValue, int] = {}
    for value in wanted:
        if value not in uses:
            _count_uses(value, uses)
    inputs = [value for value in uses if value._step is None]
    steps = [value for value in uses if value._step is not None]
    if not steps:
        return
    places = {value: place for place, value in enumerate(inputs + steps)}
    plan = tuple([(x._step, tuple([places[each] for each in x._operands])) for x in steps])
    needed = [x for x in steps if x.holders > uses[x] or x in wanted]
    reusable = Counter([(x.buffer_shape, x.dtype, x.sharding) for x in needed])
    donated = []
    for value in inputs:
        if (
            value.holders == uses[value]
            and reusable[value.buffer_shape, value.dtype, value.sharding]
        ):
            reusable[value.buffer_shape, value.dtype, value.sharding] -= 1
            donated.append(places[value])
    program = _program(plan, tuple([(places[x], x.sharding) for x in needed]), tuple(donated))
    buffers = (("an eager op's operand", value._array) for value in inputs)
    with naming_buffers(buffers), boundary.own_settings():
        arrays = program(*[value._array for value in inputs])
    for value in steps:
        value._forget_step()
    for value, array in zip(needed, arrays, strict=True):
        value.settle(array)


@lru_cache(maxsize=1024)
def _program(plan: _Plan, results: tuple[tuple[int, Any], ...], donated: tuple[int, ...]) -> Any:
    def eager_ops(*inputs: jax.Array) -> list[jax.Array]:
        arrays = list(inputs)
        for step, operands in plan:
            arrays.append(step(*(arrays[place] for place in operands)))
        return [boundary.constrained(arrays[place], sharding) for place, sharding in results]

    # An operand whose values go unread, as that of `zeros_like`, still says which devices to use.
    return jax.jit(eager_ops, donate_argnums=donated, keep_unused=True)
