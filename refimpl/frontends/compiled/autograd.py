"""Joins a compiled call's results to PyTorch's autograd."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from jax.sharding import Sharding
from torch import Tensor

from refimpl.errors import UnsupportedError
from refimpl.frontends import boundary
from refimpl.frontends.compiled import sparse
from refimpl.frontends.compiled.executable import Executable, buffer_of
from refimpl.frontends.compiled.operands import Operands, Outcome
from refimpl.frontends.device import views
from refimpl.frontends.device.memory import memory_of
from refimpl.frontends.device.tensor import DeviceTensor, device_tensor
from refimpl.frontends.device.values import Value, compute_waiting
from refimpl.frontends.failures import naming_buffers
from refimpl.tracing.state.heap import Heap


def record(executable: Executable, operands: Operands, outcome: Outcome, heap: Heap) -> None:
    """Replaces those of the values that have a gradient by tensors that autograd tracks."""
    values, pass_back = outcome.values, _Backward(executable, operands, outcome)
    sources = [sparse.tracked(operands.tensors[i], heap) for i in operands.roles.wanted]
    tracked = _CompiledCall.apply(pass_back, [values[i] for i in pass_back.outputs], *sources)
    for position, value in zip(pass_back.outputs, tracked, strict=True):
        values[position] = value


class _Backward:
    """Holds the residuals of one call, and the weights as that call read them."""

    def __init__(self, executable: Executable, operands: Operands, outcome: Outcome) -> None:
        reach, wanted = executable.reach, operands.roles.wanted
        self._executable, self._wanted = executable, wanted
        self._report, self._saved = outcome.report, outcome.saved
        self._weights, self._held = operands.as_they_are(self._report.reads)
        self._home = operands.home
        self._may_run_ahead = len(operands.values) == len(operands.tensors) or (
            self._home is not None and all(i in operands.values for i in self._report.reads)
        )
        self.outputs = reach.results_of(wanted)
        self._sources = reach.sources(outcome.values[len(outcome.values) - reach.conditions :])
        self._rooms = [buffer_of(outcome.results[i]).shape for i in self.outputs]
        self._originals = [_Original(operands.tensors[i], operands.values.get(i)) for i in wanted]

    def __call__(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        compute_waiting()
        given = {
            slot: self._handed_over(cotangent, self._rooms[slot])
            for slot, cotangent in enumerate(cotangents)
            if cotangent is not None
        }
        reached = frozenset().union(*(self._sources[self.outputs[slot]] for slot in given))
        shardings = tuple([original.sharding for original in self._originals])
        has_run = self._executable.has_run
        with naming_buffers(self._executable.buffers()), boundary.own_settings():
            arguments = self._report, shardings, self._saved, self._weights, given
            gradients = self._executable.backward(*arguments)
            # A gradient that fails later would take the weights with it, at the optimiser's step.
            if not (self._may_run_ahead and self._report in has_run):
                jax.block_until_ready(gradients)
                has_run.add(self._report)
            return [
                original.gradient(array, self._home) if position in reached else None
                for position, array, original in zip(
                    self._wanted, gradients, self._originals, strict=True
                )
            ]

    def _handed_over(self, cotangent: Tensor, room: tuple[int, ...]) -> Any:
        if type(cotangent) is DeviceTensor and self._home is not None:
            return views.read(cotangent, room).array()
        plain = views.host_copy(cotangent) if type(cotangent) is DeviceTensor else cotangent
        return boundary.to_argument(plain.clone() if self._may_run_ahead else plain, room)


class _Original:
    """What a gradient takes from its tensor."""

    def __init__(self, tensor: Tensor, value: Value | None) -> None:
        self._shape, self._dtype = tensor.shape, tensor.dtype
        self._device = boundary.HOST if tensor.is_cpu else tensor.device
        memory = None if value is None else memory_of(tensor)
        self._memory = memory and (memory.is_state, memory.name and f"{memory.name}.grad")
        self.sharding = None if value is None else value.sharding

    def gradient(self, array: jax.Array, home: Sharding | None) -> Tensor:
        if home is not None and self._device is boundary.HOST:
            if array.sharding.device_set != home.device_set:
                array = jax.device_put(array, self.sharding or home)
            is_state, name = self._memory or (False, "")
            return device_tensor(Value(array, self._shape), self._dtype, is_state, name)
        return boundary.to_torch(array, self._shape, self._dtype, self._device)


class _CompiledCall(torch.autograd.Function):
    """The results exist already, as nothing may be recorded before the call's checks pass."""

    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, results: list[torch.Tensor], *operands: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Autograd drops saved tensors after the backward pass, and the residuals go with this one.
        ticket = torch.empty(0)
        ticket.backward_pass = backward  # type: ignore[attr-defined]
        ctx.save_for_backward(ticket)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "a compiled model has first derivatives only, and create_graph=True asks for more: "
                "use to_jax, where jax.grad nests"
            )
        (ticket,) = ctx.saved_tensors
        return None, None, *ticket.backward_pass(cotangents)
