"""What a recorded call keeps so that it can run again, for a gradient that is differentiated too.

Residuals don't suffice: the slope of `sin(x)` doesn't tell what its own slope is. So a call keeps
its operands, by reference, unless it has their values among what it has saved.
"""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from refimpl._torch_compat import version_of
from refimpl.errors import RefimplError
from refimpl.frontends.compiled.derived import Fixed
from refimpl.frontends.compiled.derived_ops import DerivedOp, Sources, Tensors
from refimpl.frontends.compiled.executable import Executable, buffer_of
from refimpl.frontends.compiled.operands import Operands, Outcome
from refimpl.frontends.compiled.sparse_gradients import as_sparse, sparse_rows
from refimpl.frontends.compiled.tensor_specs import TensorSpec

aten = torch.ops.aten


class Overwritten(RefimplError, RuntimeError):
    """Eager raises a RuntimeError for a saved tensor that has been written to."""


class Rerun:
    """`tracked` are the tensors that get the gradients. Make it before the call's writes."""

    def __init__(
        self, executable: Executable, operands: Operands, outcome: Outcome, tracked: list[Tensor]
    ) -> None:
        self._executable, self._report, self._home = executable, outcome.report, operands.home
        self._wanted = wanted = operands.roles.wanted
        self._layout = layout = executable.layout(wanted)
        self._saved, self._sizes = outcome.saved, run_time_sizes(operands)
        given, self._histories = operands.tensors, dict(zip(wanted, tracked, strict=True))
        self._tensors = {i: given[i] for i in layout.parameters}
        self._numbers, self._frozen = {}, layout.buffers
        self._copies = {position: self._saved[i] for position, i in self._report.copies}
        for position in layout.inputs:
            if position in self._copies:
                continue
            if not isinstance(tensor := given[position], Tensor):
                self._numbers[position] = operands.arrays[position]
            elif position in operands.values and position not in self._histories:
                self._frozen = [*self._frozen, position]
            else:
                self._tensors[position] = tensor.detach()
        for position, tensor in self._histories.items():
            if tensor.is_leaf:
                continue
            if position in self._copies:
                blank = torch.empty((), dtype=tensor.dtype, device=tensor.device)
                self._histories[position] = _WithValue.apply(tensor, [blank.expand(tensor.shape)])
            else:
                # A write may yet make its history include this call, which would then hold itself.
                self._histories[position] = aten._unsafe_view.default(tensor, tensor.shape)
        frozen: Any = operands.as_they_are(self._frozen) if self._frozen else ([], None)
        self._arrays, self._held = frozen
        self._versions = list(map(version_of, self._tensors.values()))

    def gradients(
        self, sources: Sources, cotangents: dict[int, Tensor], known: Tensors | None
    ) -> list[Tensor | None]:
        """Of the wanted operands, as tensors that can be differentiated, or that are batched."""
        self._reject_writes()
        executable, layout, wanted = self._executable, self._layout, self._wanted
        buffers = dict(zip(layout.lost, layout.parts(self._saved)[2], strict=True))
        buffers |= self._copies
        buffers.update(zip(self._frozen, map(buffer_of, self._arrays), strict=True))
        tensors = {}
        for position, tensor in self._histories.items():
            if position in buffers:
                old = TensorSpec.of(tensor).tensor(buffers.pop(position), self._home)
                tensor = _WithValue.apply(tensor, [old])
            elif not tensor.is_leaf:
                # Autograd then sees later writes, as this shares the operand's version.
                tensor = _WithValue.apply(tensor, [self._tensors[position]])
            tensors[position] = (
                sparse_rows(tensor) if position in executable.lookups.sparse else tensor
            )
        tensors |= {i: x for i, x in self._tensors.items() if i not in tensors}
        pure, places = executable.pure_forward_of(self._report), tuple(tensors)
        own = [renumbered(each, wanted) for each in sources]
        step = DerivedOp(
            pure.of(places),
            Fixed(buffers | self._numbers, self._sizes),
            pure.buffer_shapes(places),
            lambda notes: (),
            lambda: own,
            pure.report.checks,
            self._home,
            self._held,
            renumbered(executable.reach.curved, wanted),
        )
        given = list(map(cotangents.get, range(len(sources))))
        found = step.gradients(list(tensors.values()), given, [True] * len(places), known)
        pairs = zip(wanted, found, strict=False)
        return [as_sparse(x) if i in executable.lookups.sparse else x for i, x in pairs]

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
    return {i: jax.tree.leaves(operands.arrays[i])[1:] for i in operands.capacities}


def renumbered(positions: frozenset[int], places: Sequence[int]) -> frozenset[int]:
    return frozenset(i for i, position in enumerate(places) if position in positions)


class _WithValue(torch.autograd.Function):
    """The history of one tensor, with the values of another."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
