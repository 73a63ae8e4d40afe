"""What a recorded call keeps so that it can run again, for a gradient that is differentiated too.

Residuals don't suffice: the slope of `sin(x)` doesn't tell what its own slope is. So a call keeps
its operands, by reference and with no copy.
"""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor, nn

from refimpl._torch_compat import version_of
from refimpl.errors import RefimplError
from refimpl.frontends.compiled.derived import Fixed
from refimpl.frontends.compiled.executable import Executable, buffer_of
from refimpl.frontends.compiled.forms import Form
from refimpl.frontends.compiled.operands import Operands, Outcome
from refimpl.frontends.compiled.steps import Sources, Step, Tensors
from refimpl.frontends.compiled.tables import as_sparse, sparse_rows


class Overwritten(RefimplError, RuntimeError):
    """Eager raises a RuntimeError for a saved tensor that has been written to."""


class Again:
    """`tracked` are the tensors that get the gradients. Make it before the call's writes."""

    def __init__(
        self, executable: Executable, operands: Operands, outcome: Outcome, tracked: list[Tensor]
    ) -> None:
        self._executable, self._report, self._home = executable, outcome.report, operands.home
        self._wanted, mutated = operands.roles.wanted, executable.lowered.mutated
        layout = executable.layout(self._wanted)
        buffers = dict(zip(layout.lost, layout.parts(outcome.saved)[2], strict=True))
        self._tensors = tensors = dict(zip(self._wanted, tracked, strict=True))
        for position, tensor in tensors.items():
            if position in buffers:
                old = Form.of(tensor).tensor(buffers.pop(position), self._home)
                tensors[position] = _InPlaceOf.apply(tensor, [old])
            elif not tensor.is_leaf:
                tensors[position] = _InPlaceOf.apply(tensor, [tensor.detach()])
        frozen, state = [], set(operands.weights)
        for position, tensor in enumerate(operands.tensors):
            if position in tensors or position in mutated:
                continue
            if not isinstance(tensor, Tensor):
                buffers[position] = operands.arrays[position]
            elif position in operands.values or (
                position in state and not isinstance(tensor, nn.Parameter)
            ):
                # A later call may replace a buffer's values, and leave its version as it is.
                frozen.append(position)
            else:
                tensors[position] = tensor if position in state else tensor.detach()
        arrays, self._held = operands.as_they_are(frozen) if frozen else ([], None)
        buffers.update(zip(frozen, map(buffer_of, arrays), strict=True))
        self._fixed = Fixed(buffers, run_time_sizes(operands))
        self._versions = list(map(version_of, tensors.values()))

    def gradients(
        self, sources: Sources, cotangents: dict[int, Tensor], known: Tensors | None
    ) -> list[Tensor | None]:
        """Of the wanted operands, as tensors that can be differentiated, or that are batched."""
        self._reject_writes()
        whole, places = self._executable.whole_of(self._report), tuple(self._tensors)
        own = [renumbered(each, self._wanted) for each in sources]
        step = Step(
            whole.of(places),
            self._fixed,
            whole.rooms(places),
            lambda notes: (),
            lambda: own,
            self._home,
            self._held,
            renumbered(self._executable.reach.curved, self._wanted),
        )
        tables = self._executable.lookups.sparse
        tensors = [sparse_rows(x) if i in tables else x for i, x in self._tensors.items()]
        given = list(map(cotangents.get, range(len(sources))))
        found = step.gradients(tensors, given, [True] * len(tensors), known)
        pairs = zip(self._wanted, found, strict=False)
        return [as_sparse(x) if position in tables else x for position, x in pairs]

    def _reject_writes(self) -> None:
        for (position, tensor), version in zip(self._tensors.items(), self._versions, strict=True):
            if version_of(tensor) != version:
                spec = self._executable.lowered.specs[position]
                raise Overwritten(
                    f"{spec.target or spec.arg.name} has been modified by an inplace operation "
                    "since the compiled call, and a gradient with create_graph=True, or a batched "
                    "one, runs that call again\nTake the gradient before the write, or give the "
                    "call a clone."
                )


def run_time_sizes(operands: Operands) -> dict[int, list[Any]]:
    return {i: jax.tree.leaves(operands.arrays[i])[1:] for i in operands.rooms}


def renumbered(positions: frozenset[int], places: Sequence[int]) -> frozenset[int]:
    return frozenset(i for i, position in enumerate(places) if position in positions)


class _InPlaceOf(torch.autograd.Function):
    """A value with the history that `tensor` has now.

    A write may yet make the tensor's own history include the call, which would then hold itself.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
