"""An exported program with its signature worked out: what both frontends run."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import jax
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from refimpl.lowerings.call import Options
from refimpl.lowerings.precision import current_precision
from refimpl.padded import Padded
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.frame import RowAxes
from refimpl.runtime.program import JaxProgram, WalkResult

logger = logging.getLogger("refimpl")

_LEAST_CAPACITY = 16


def capacity_for(size: int) -> int:
    """The next power of two, so that any run of sizes needs a logarithmic number of capacities."""
    return max(_LEAST_CAPACITY, 1 << (size - 1).bit_length())


@contextmanager
def stage(name: str) -> Iterator[None]:
    logger.info("%s ...", name)
    start = time.perf_counter()
    yield
    logger.info("%s took %.2f s", name, time.perf_counter() - start)


def check_kernels(kernels: str) -> None:
    if kernels not in ("auto", "pallas", "xla"):
        raise ValueError(f'kernels is "auto", "pallas" or "xla", not {kernels!r}')


class Lowered:
    """Operands are in the placeholders' order. The results are new state, and then outputs."""

    def __init__(self, exported: ExportedProgram, kernels: str) -> None:
        self.exported = exported
        options = Options(cast(Any, kernels), current_precision())
        self.program = JaxProgram(exported, options)
        self.placeholders = list(exported.graph.find_nodes(op="placeholder"))
        self.stored: dict[str, Tensor] = {**exported.state_dict, **exported.constants}
        self.specs = exported.graph_signature.input_specs
        self.traced_results = [
            result.meta["val"] if isinstance(result, torch.fx.Node) else result
            for result in exported.graph.output_node().args[0]
        ]
        self.user_inputs = [
            position
            for position, spec in enumerate(self.specs)
            if spec.kind == InputKind.USER_INPUT
        ]
        # For each leading result, the operand that it replaces.
        self.mutated = [
            self._position(spec.target, spec.kind == OutputKind.USER_INPUT_MUTATION)
            for spec in exported.graph_signature.output_specs
            if spec.kind != OutputKind.USER_OUTPUT
        ]

    def run(
        self,
        operands: Sequence[Any],
        key: jax.Array | None,
        bounds: Bounds,
        row_axes: RowAxes = (),
        is_last_on_cpu: bool = False,
    ) -> WalkResult:
        padded = [
            Padded(operand)
            if self.is_tensor(position) and not isinstance(operand, Padded)
            else operand
            for position, operand in enumerate(operands)
        ]
        with stage("lowering to JAX"):
            return self.program(padded, key, bounds, row_axes, is_last_on_cpu)

    def is_tensor(self, position: int) -> bool:
        return isinstance(self.placeholders[position].meta.get("val"), torch.Tensor)

    def _position(self, target: str | None, of_input: bool) -> int:
        names = [
            spec.arg.name if spec.kind == InputKind.USER_INPUT else spec.target
            for spec in self.specs
        ]
        return next(
            position
            for position, name in enumerate(names)
            if name == target and (position in self.user_inputs) == of_input
        )
