"""Tells from a call's shapes alone, before anything runs, whether a trace serves it."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from refimpl._torch_compat import OpOverload
from refimpl.frontends.compiled.calls import ModelCall
from refimpl.frontends.compiled.keys import Shape
from refimpl.frontends.compiled.variation import Place
from refimpl.planning.symbols import SYMBOLIC, expr_of
from refimpl.tracing.paths.decisions import decision_checked_by

aten = torch.ops.aten


class _Dynamic(NamedTuple):
    """A size that is `factor * symbol + offset`."""

    place: Place
    symbol: str
    factor: int
    offset: int
    least: float
    most: float


class Guards:
    """`symbolic` has the position in `ModelCall.shapes` of each placeholder that may have a symbol.

    A failed check of sizes rules a call out if it `is_strict`: a new trace then finds eager's
    error. Otherwise only a branch does. `varying` are the sizes that the trace left free, and
    `specialised` those whose value it needed.
    """

    def __init__(
        self, program: ExportedProgram, symbolic: dict[Node, int], call: ModelCall, is_strict: bool
    ) -> None:
        self._dynamic: list[_Dynamic] = []
        self.specialised: set[Place] = set()
        self._steps = _steps_on_sizes(program, symbolic, is_strict)
        for node, position in symbolic.items():
            traced = node.meta["val"]
            for dim, size in enumerate(traced.shape if torch.is_tensor(traced) else [traced]):
                if isinstance(size, torch.SymInt) and size.node.expr.is_number:
                    self.specialised.add((position, dim))
                elif isinstance(size, torch.SymInt):
                    self._dynamic.append(_dynamic((position, dim), size, program))
        self.varying = {each.place for each in self._dynamic}
        partly = {position for position, _ in self.varying}
        # The state's own entry stands for an argument that the state holds too.
        twice = {i for i, x in enumerate(call.leaves) if id(x) in call.watch.places}
        self._whole = [
            (position, shape)
            for position, shape in enumerate(call.shapes)
            if shape is not None and position not in partly and position not in twice
        ]
        self._static = [
            (position, dim, size)
            for position in partly
            for dim, size in enumerate(call.shapes[position] or ())
            if (position, dim) not in self.varying
        ]

    def hold(self, shapes: Sequence[Any]) -> bool:
        if any(shapes[position] != shape for position, shape in self._whole):
            return False
        if any(shapes[position][dim] != size for position, dim, size in self._static):
            return False
        symbols: dict[str, int] = {}
        for (position, dim), symbol, factor, offset, least, most in self._dynamic:
            size = shapes[position][dim]
            value, rest = divmod(size - offset, factor)
            if rest or symbols.setdefault(symbol, value) != value or not least <= size <= most:
                return False
        return self._pass_checks(shapes)

    def _pass_checks(self, shapes: Sequence[Shape]) -> bool:
        values: list[Any] = []
        for function, operands in self._steps:
            if function is aten.sym_size.int:
                values.append(shapes[operands[0]][operands[1]])
                continue
            numbers = [values[x.index] if type(x) is _StepResult else x for x in operands]
            try:
                values.append(function(*numbers))
            except (ArithmeticError, ValueError):
                return False
        return True


class _StepResult(NamedTuple):
    index: int  # type: ignore[assignment]


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError


def _dynamic(place: Place, size: torch.SymInt, program: ExportedProgram) -> _Dynamic:
    expr = expr_of(size)
    offset, term = expr.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    limits = program.range_constraints.get(expr)
    least, most = (-math.inf, math.inf) if limits is None else (limits.lower, limits.upper)
    return _Dynamic(place, str(symbol), int(factor), int(offset), float(least), float(most))


def _steps_on_sizes(
    program: ExportedProgram, symbolic: dict[Node, int], is_strict: bool
) -> list[tuple[Any, Any]]:
    """The graph's checks of its inputs' sizes, up to the first branch on anything else."""
    steps: list[tuple[object, object]] = []
    results: dict[Node, _StepResult] = {}
    decisions, checked = count(), 0
    for node in program.graph.nodes if symbolic else ():
        is_known = all(x in results for x in node.all_input_nodes)
        is_number = isinstance(node.meta.get("val"), SYMBOLIC)
        decision = decision_checked_by(node)
        if decision is not None and (decision != next(decisions) or not is_known):
            break
        if node in symbolic and is_number:
            steps.append((aten.sym_size.int, (symbolic[node], 0)))
        elif node.target is aten.sym_size.int and node.args[0] in symbolic:
            steps.append((node.target, (symbolic[node.args[0]], node.args[1])))
        elif node.target is aten._assert_scalar.default and is_known:
            if is_strict or decision is not None:
                steps.append((_require, map_arg(node.args[:1], results.get)))
                checked = len(steps)
            continue
        elif is_known and is_number and node.args and not isinstance(node.target, OpOverload):
            steps.append((node.target, map_arg(node.args, results.get)))
        else:
            continue
        results[node] = _StepResult(len(steps) - 1)
    return steps[:checked]
