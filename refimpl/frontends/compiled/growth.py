"""Capacities for sizes that nothing bounds: what the first call needs, and then double."""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import sympy
import torch
from torch.fx import GraphModule, Interpreter, Node

from refimpl.frontends.lowered import capacity_for
from refimpl.planning.symbols import TracedValue, expr_of
from refimpl.runtime.capacities import reject_if_unindexable
from refimpl.runtime.checks import Check
from refimpl.tracing.paths.oracle import as_plain

aten = torch.ops.aten

# Measuring saves a compilation, which is not worth a tensor of more bytes than this.
_MOST_TO_MEASURE = 2**30


class Growth(threading.local):
    """`operands` are those of this thread's attempt. The capacities are common to all threads.

    A larger capacity is this thread's alone until an attempt with it has ended without an error,
    so a size that is refused leaves nothing behind.
    """

    operands: Sequence[Any] | None = None
    _shapes: dict[Node, Sequence[int]] | None = None

    def __init__(self, module: GraphModule, capacities: dict[str, int]) -> None:
        self._module, self.capacities = module, capacities
        self._asked: dict[str, int] = {}
        self._tried: dict[str, int] = {}

    def end_attempt(self, *, keeps_capacities: bool) -> None:
        if self._tried or self._asked or self._shapes is not None:
            for site, capacity in self._tried.items() if keeps_capacities else ():
                self.capacities[site] = max(self.capacities.get(site, 0), capacity)
            self._asked, self._tried, self._shapes = {}, {}, None
        self.operands = None

    def capacity(self, site: str, node: Node, dim: int | None) -> int:
        shape = self._measured().get(node)
        needed = 0 if shape is None or dim is None else shape[dim]
        earlier = self.capacities.get(site, 0), self._asked.get(site, 0)
        self._tried[site] = max(capacity_for(needed), *earlier)
        return self._tried[site]

    def outgrown(self, check: Check, size: int) -> None:
        assert check.site is not None
        reject_if_unindexable(check.node, capacity_for(size))
        self._asked[check.site] = capacity_for(size)

    def _measured(self) -> dict[Node, Sequence[int]]:
        """Runs the graph in torch for its sizes alone, which saves a compilation for each guess."""
        if self._shapes is None:
            measuring = _Measuring(self._module)
            self._shapes = measuring.shapes
            with jax.core.eval_context():
                operands = list(map(as_plain, self.operands or ()))
            # If a check fails here, the compiled program will say so better.
            with torch.no_grad(), torch.random.fork_rng([]), suppress(RuntimeError, IndexError):
                measuring.run(*operands)
        return self._shapes


class _Measuring(Interpreter):
    """Notes each result's shape, and stops before a large one is allocated."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.shapes: dict[Node, Sequence[int]] = {}
        self._known: dict[sympy.Basic, int] = {}

    def run_node(self, node: Node) -> object:
        traced = _first(node.meta.get("val"))
        if node.op == "call_function" and (shape := self._foreseen(node, traced)) is not None:
            self.shapes[node] = shape
            if math.prod(shape) * traced.dtype.itemsize > _MOST_TO_MEASURE:
                raise RuntimeError("too large to measure")
        result = super().run_node(node)
        first = _first(result)
        if isinstance(first, torch.Tensor) and isinstance(traced, torch.Tensor):
            self.shapes[node] = first.shape
            self._known.update(zip(map(expr_of, traced.shape), first.shape, strict=True))
        elif isinstance(traced, torch.SymInt):
            self._known[expr_of(traced)] = first
        if node.target is torch.ops.higher_order.while_loop:
            self.shapes[node] = [size for x in result for size in getattr(x, "shape", ())]
        return result

    def _foreseen(self, node: Node, traced: TracedValue) -> list[int] | None:
        if not isinstance(traced, torch.Tensor):
            return None
        sizes = [sympy.sympify(expr_of(size).xreplace(self._known)) for size in traced.shape]
        if all(size.is_Integer for size in sizes):
            return list(map(int, sizes))
        if node.target is aten.repeat_interleave.Tensor:
            return [int(self.env[node.all_input_nodes[0]].sum(dtype=torch.float64))]
        if node.target is aten.bincount.default:
            bins = self.env[node.all_input_nodes[0]]
            return [int(bins.max()) + 1] if bins.numel() else None
        return None


def _first(result: object) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result
