"""Tells from a call's counters, before anything runs, that it takes another path.

A step that asks `if self.calls % 4 == 0` would otherwise run to its end, and then again.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from refimpl._torch_compat import OpOverload
from refimpl.tracing.paths.decisions import decision_checked_by
from refimpl.tracing.recording.graphs import ancestors

_READ = torch.ops.aten._local_scalar_dense.default


class CounterGuards:
    """Covers a path's first decisions, for as long as they are arithmetic on whole counters.

    `counters` are the names of placeholders.
    """

    def __init__(self, graph: Graph, counters: Container[str]) -> None:
        self._positions = {x: i for i, x in enumerate(graph.find_nodes(op="placeholder"))}
        known: set[Node] = set()
        checks: list[Node] = []
        for node in graph.nodes:
            operands, decision = node.all_input_nodes, decision_checked_by(node)
            if decision is not None:
                if decision != len(checks) or not (operands and known.issuperset(operands)):
                    break
                checks.append(node)
            elif isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool) and operands:
                is_counter = node.target is _READ and operands[0].name in counters
                is_python = not isinstance(node.target, OpOverload) and known.issuperset(operands)
                known.update([node] * (is_counter or is_python))
        self._checks = set(checks)
        self._steps = sorted(ancestors(checks, short_of=self._positions))

    def wrong_decision(self, tensors: Sequence[Any]) -> tuple[Node, int] | None:
        """The check that the program would fail, and the number that it would report."""
        values: dict[Node, Any] = {}
        for node in self._steps:
            first = next(iter(node.all_input_nodes))
            if node.target is _READ:
                values[node] = tensors[self._positions[first]].item()
            elif node not in self._checks:
                function: Any = node.target
                try:
                    values[node] = function(*map_arg(node.args, values.get))
                except (ArithmeticError, ValueError):
                    return None
                # The program reports these, and the one that overflows is another path.
                if abs(values[node]) >= 2**62:
                    return None
            elif not values[first]:
                compared: Any = map_arg(first.args, values.get)
                return node, compared[0]
        return None
