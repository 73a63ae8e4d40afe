"""Capacities for sizes that nothing bounds: what the first call needs, and then double."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import torch
from torch.fx import GraphModule, Interpreter, Node

from refimpl.frontends.lowered import room_for
from refimpl.runtime.checks import Check
from refimpl.tracing.paths.oracle import as_plain


class Growth(threading.local):
    """`operands` are those of this thread's call. The capacities are common to all threads."""

    operands: Sequence[Any] | None = None
    _shapes: dict[Node, torch.Size] | None = None

    def __init__(self, module: GraphModule, capacities: dict[str, int]) -> None:
        self._module, self.capacities = module, capacities

    def start(self, operands: Sequence[Any] | None) -> None:
        self.operands, self._shapes = operands, None

    def capacity(self, site: str, node: Node, dim: int | None) -> int:
        shape = self._measured().get(node)
        needed = 0 if shape is None or dim is None else shape[dim]
        self.capacities[site] = max(self.capacities.get(site, 0), room_for(needed))
        return self.capacities[site]

    def outgrown(self, check: Check, size: int) -> None:
        assert check.site is not None
        self.capacities[check.site] = max(self.capacities[check.site], room_for(size))

    def _measured(self) -> dict[Node, torch.Size]:
        """Runs the graph in torch for its sizes alone, which saves a compilation for each guess."""
        if self._shapes is None:
            self._shapes = shapes = {}

            class Measuring(Interpreter):
                def run_node(self, node: Node) -> Any:
                    result = super().run_node(node)
                    first = result[0] if isinstance(result, tuple | list) and result else result
                    if isinstance(first, torch.Tensor):
                        shapes[node] = first.shape
                    return result

            with jax.core.eval_context():
                operands = list(map(as_plain, self.operands or ()))
            # If a check fails here, the compiled program will say so better.
            with torch.no_grad(), torch.random.fork_rng([]), suppress(RuntimeError, IndexError):
                Measuring(self._module).run(*operands)
        return self._shapes
