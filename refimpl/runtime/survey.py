"""Finds each size's capacity for the planner, and lowers only the ops that make a size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import sympy
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from refimpl.lowerings.call import Result
from refimpl.lowerings.registry import LOWERINGS
from refimpl.padded import GraphValue, Padded, is_static
from refimpl.planning.machines import machine_for
from refimpl.planning.nodes import changed
from refimpl.planning.survey import CapacityTable
from refimpl.planning.symbols import (
    TracedTensor,
    new_symbols,
    run_time_sizes,
    symbols_of,
    tensors_of,
    without_factor,
)
from refimpl.runtime.frame import GRAPH_OPS, Frame, NodeValue, Walk


class SurveyFrame(Frame):
    """A result is a shape until an op needs an array. Nothing reads those, so JAX drops them."""

    def __init__(self, frame: Frame) -> None:
        # What is too large at full capacity may be small in a tile.
        bounds = replace(frame.walk.bounds, memory_limit=2**62)
        super().__init__(Walk(frame.options, bounds), frame.key, frame.sizes.fork())
        self.memory_limit = frame.walk.bounds.memory_limit
        # `compile` gives a dynamic input a buffer that fits it, and exports nothing.
        self._is_compile = bounds.grow is not None
        platform, kernels = _target_platform(), frame.options.kernels
        self.machine = machine_for(platform, kernels)
        self.tpu = None if self._is_compile or platform == "tpu" else machine_for("tpu", kernels)
        self.makers: set[Node] = set()
        self.varying: set[sympy.Basic] = set()
        self.fitted: set[sympy.Basic] = set()
        self._capacities: CapacityTable = {}

    @classmethod
    def of(
        cls, frame: Frame, module: GraphModule, graph: Graph, operands: Sequence[GraphValue]
    ) -> "SurveyFrame":
        survey = cls(frame)
        survey.run(graph, operands, module)
        return survey

    def can_fail(self, node: Node) -> bool:
        if node.target not in LOWERINGS:
            return node.target in GRAPH_OPS
        for x in node.all_input_nodes:
            if x not in self.values:
                self.values[x] = self._blank(x) if tensors_of(x) else jnp.ones((), int)
        before = len(self.walk.checks)
        super()._step(node)
        return len(self.walk.checks) > before

    def _step(self, node: Node) -> NodeValue:
        sites = len(self.walk.sites)
        is_new = not all(map(self.capacities.is_placed, run_time_sizes(node)))
        is_op = node.target in LOWERINGS or node.target in GRAPH_OPS
        is_blank = is_op and tensors_of(node) and not (is_new or new_symbols(node))
        value = self._blank(node) if is_blank and self._knows(node) else super()._step(node)
        if is_new or new_symbols(node) or len(self.walk.sites) > sites:
            self.makers.add(node)
        return value

    def _knows(self, node: Node) -> bool:
        return all(map(self.sizes.knows, symbols_of(node)))

    def _blank(self, node: Node) -> Result:
        def blank(traced: TracedTensor) -> Padded:
            dtype, shape, sizes = self.layout(node, traced)
            return Padded(jax.ShapeDtypeStruct(shape, dtype), sizes)  # type: ignore[arg-type]

        return changed(node.meta["val"], blank)

    def read(self, node: Node) -> NodeValue:
        value = self.values[node]
        if isinstance(value, Padded) and isinstance(value.data, jax.ShapeDtypeStruct):
            self.values[node] = Padded(jnp.zeros(value.shape, value.dtype), value.sizes)
        return super().read(node)

    def note(self, node: Node) -> None:
        sizes = {x for each in (node, *node.all_input_nodes) for x in run_time_sizes(each)}
        sizes = {x for x in sizes | set(map(without_factor, sizes)) if self.sizes.knows(x)}
        highs = {size: self.sizes.interval(size).high for size in sizes}
        capacities = {size: int(high) for size, high in highs.items() if not math.isinf(high)}
        if not capacities.items() <= self._capacities.items():
            self._capacities = self._capacities | capacities
            varying = [size for size in capacities if not is_static(self.sizes.value(size))]
            self.varying.update(varying)
            self.fitted.update(
                x for x in varying if self._is_compile and not free_unbacked_symbols(x)
            )
        node.meta["capacities"] = self._capacities


def _target_platform() -> str:
    """As for a kernel's blocks, the ambient mesh says what the program is meant for."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform
