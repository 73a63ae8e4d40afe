"""Joins a compiled call's results to PyTorch's autograd."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from refimpl._torch_compat import is_batched, is_transformed
from refimpl.frontends import boundary
from refimpl.frontends.compiled import sparse
from refimpl.frontends.compiled.calls import ModelCall
from refimpl.frontends.compiled.derived_ops import Tensors
from refimpl.frontends.compiled.executable import Executable, buffer_of
from refimpl.frontends.compiled.operands import Operands, Outcome
from refimpl.frontends.compiled.rerun import Rerun
from refimpl.frontends.compiled.sparse_gradients import as_sparse, joined, rows_of
from refimpl.frontends.compiled.taps import DeferredPasses, Read, reject_failure
from refimpl.frontends.compiled.tensor_specs import TensorSpec
from refimpl.frontends.device import views
from refimpl.frontends.device.tensor import DeviceTensor
from refimpl.frontends.device.values import compute_waiting
from refimpl.frontends.failures import naming_buffers


def record(executable: Executable, operands: Operands, outcome: Outcome, call: ModelCall) -> None:
    """Replaces those of the values that have a gradient by tensors that autograd tracks."""
    sources = [sparse.tracked(operands.tensors[i], call.watch.heap) for i in operands.roles.wanted]
    values, pass_back = outcome.values, _CompiledBackward(executable, operands, outcome, sources)
    pass_back.deferred = DeferredPasses(executable.taps, pass_back.outputs, call.run_backward)
    tracked = _CompiledCall.apply(pass_back, [values[i] for i in pass_back.outputs], *sources)
    for position, value in zip(pass_back.outputs, tracked, strict=True):
        values[position] = value


class _CompiledBackward:
    """Holds the residuals of one call, and the weights as that call read them."""

    deferred: DeferredPasses

    def __init__(
        self, executable: Executable, operands: Operands, outcome: Outcome, sources: list[Tensor]
    ) -> None:
        reach, wanted = executable.reach, operands.roles.wanted
        self._executable, self._wanted = executable, wanted
        self._report, self._saved = outcome.report, outcome.saved
        self._weights, self._held = operands.as_they_are(self._report.reads)
        self._rerun = Rerun(executable, operands, outcome, sources)
        self._home = operands.home
        self._may_run_ahead = len(operands.values) == len(operands.tensors) or (
            self._home is not None and all(i in operands.values for i in self._report.reads)
        )
        self.outputs = reach.results_of(wanted)
        self._conditions = outcome.values[len(outcome.values) - reach.conditions :]
        self._sources = reach.sources(self._conditions)
        self._buffer_shapes = [buffer_of(outcome.results[i]).shape for i in self.outputs]
        self._layout = layout = executable.layout(wanted)
        self._specs = [
            TensorSpec.of_gradient(operands.tensors[i], operands.values.get(i))
            for i in layout.dense
        ]
        self._shapes = {x.table: operands.tensors[x.table].shape for x in layout.lookups}

    def __call__(self, cotangents: Tensors) -> Tensors:
        given = {slot: x for slot, x in enumerate(cotangents) if x is not None}
        if not given:
            return [None] * len(self._wanted)
        known, is_direct = None, not is_transformed() and not any(map(is_batched, given.values()))
        if torch.is_grad_enabled() or not is_direct:
            self._executable.taps.reject("create_graph=True, or a batched gradient,")
        if is_direct:
            known = self.deferred.around(self._from_residuals, given)
            if not torch.is_grad_enabled():
                return known
        by_result = {self.outputs[slot]: x for slot, x in given.items()}
        return self._rerun.gradients(self._sources, by_result, known)

    def _from_residuals(self, cotangents: Mapping[int, Tensor]) -> tuple[Tensors, Read]:
        compute_waiting()
        given = {
            slot: self._handed_over(x, self._buffer_shapes[slot]) for slot, x in cotangents.items()
        }
        reached = frozenset().union(*(self._sources[self.outputs[slot]] for slot in given))
        shardings = tuple([spec.sharding for spec in self._specs])
        has_run = self._executable.has_run
        with naming_buffers(self._executable.buffers()), boundary.own_settings():
            arguments = self._report, shardings, self._saved, self._weights, given
            gradients = self._executable.backward(*arguments)
            # A gradient that fails later would take the weights with it, at the optimiser's step.
            if not (self._may_run_ahead and self._report in has_run):
                jax.block_until_ready(gradients)
                has_run.add(self._report)
            tapped = gradients[len(self._specs) + len(self._layout.lookups) :]
            for encoded in tapped[self._executable.taps.count :]:
                reject_failure(encoded, self._report.checks)
            dense = zip(self._layout.dense, gradients, self._specs, strict=False)
            found = {i: spec.tensor(x, self._home) for i, x, spec in dense if i in reached}
            if tables := self._executable.lookups.sparse:
                found |= {i: as_sparse(x) for i, x in found.items() if i in tables}
            if self._layout.lookups:
                found |= self._of_lookups(gradients[len(self._specs) :], given)

        def read(number: int, like: Tensor) -> Tensor:
            with boundary.own_settings():
                return TensorSpec.of(like).tensor(tapped[number], self._home)

        return list(map(found.get, self._wanted)), read

    def _of_lookups(self, probes: list[jax.Array], given: Iterable[int]) -> dict[int, Tensor]:
        """A lookup that no cotangent reaches adds no rows, for `SparseAdam` would step them."""
        lookups, (_, saved, _) = self._layout.lookups, self._layout.parts(self._saved)
        passed = self._executable.reach.passed([x.node for x in lookups], self._conditions)
        rows = defaultdict(list)
        for i in sorted(frozenset().union(*(passed[self.outputs[slot]] for slot in given))):
            rows[lookups[i].table].append(rows_of(lookups[i], probes[i], *saved[2 * i : 2 * i + 2]))
        return {table: joined(each, self._shapes[table]) for table, each in rows.items()}

    def _handed_over(
        self, cotangent: Tensor, buffer_shape: tuple[int, ...]
    ) -> np.ndarray | jax.Array:
        if type(cotangent) is DeviceTensor and self._home is not None:
            return views.read(cotangent, buffer_shape).array()
        plain = views.host_copy(cotangent) if type(cotangent) is DeviceTensor else cotangent
        return boundary.to_argument(
            plain.detach().clone() if self._may_run_ahead else plain, buffer_shape
        )


class _CompiledCall(torch.autograd.Function):
    """The results exist already, as nothing may be recorded before the call's checks pass."""

    @staticmethod
    def forward(
        ctx: Any, backward: _CompiledBackward, results: list[torch.Tensor], *operands: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Autograd drops saved tensors after the backward pass, and the residuals go with this one.
        ticket = torch.empty(0)
        ticket.backward_pass = backward  # type: ignore[attr-defined]
        ctx.save_for_backward(ticket)
        ctx.defer = weakref.proxy(backward.deferred)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        (ticket,) = ctx.saved_tensors
        return None, None, *ticket.backward_pass(cotangents)
