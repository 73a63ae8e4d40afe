"""Which operands a result's gradient reaches.

Eager leaves `.grad` as None for the others, and an optimiser treats that unlike zeros.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from refimpl.planning.symbols import traced_values
from refimpl.tracing.blocks.cutting import SKIPPED

aten = torch.ops.aten

# These read only the shape of their first operand.
_NO_GRADIENT = {aten.detach.default, aten.full_like.default, aten.empty_like.default}
_NO_GRADIENT |= {aten.rand_like.default, aten.randn_like.default}


class Reach:
    """Adds the condition of each outermost block to the results of `module`, after its own."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._read_when_skipped: dict[Node, list[Node]] = {}
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            _, _, other_side, operands = node.args
            if other_side.target.startswith(SKIPPED):
                inputs = getattr(module, other_side.target).graph.find_nodes(op="placeholder")
                pairs = zip(operands, inputs, strict=True)
                self._read_when_skipped[node] = [outer for outer, inner in pairs if inner.users]
        if self._read_when_skipped:
            output = module.graph.output_node()
            own: Any = output.args[0]
            output.args = ((*own, *(node.args[0] for node in self._read_when_skipped)),)
        self._sources = _sources(module, {})
        self.operands = sorted(frozenset().union(*self._sources))
        self.conditions = len(self._read_when_skipped)

    def results_of(self, operands: Sequence[int]) -> list[int]:
        return [i for i, sources in enumerate(self._sources) if not sources.isdisjoint(operands)]

    def sources(self, conditions: Sequence[Any]) -> list[frozenset[int]]:
        """Those of each result, in a call that ran only the blocks whose condition is true."""
        blocks = zip(self._read_when_skipped.items(), conditions, strict=True)
        read = {node: operands for (node, operands), ran in blocks if not ran}
        return _sources(self._module, read) if read else self._sources


def _sources(module: GraphModule, read: Mapping[Node, list[Node]]) -> list[frozenset[int]]:
    """For each result, the positions of the placeholders that its gradient can reach.

    `read` overrides the operands of some nodes.
    """
    bits = {node: 1 << i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    reached: dict[Node, int] = {}
    for node in module.graph.nodes:
        reached[node] = 0
        if any(map(_is_differentiable, traced_values(node))) and node.target not in _NO_GRADIENT:
            reached[node] = bits.get(node, 0)
            for operand in read.get(node, node.all_input_nodes):
                reached[node] |= reached[operand]
    results: Any = module.graph.output_node().args[0]
    masks = [reached[result] if isinstance(result, Node) else 0 for result in results]
    return [frozenset(i for i in range(mask.bit_length()) if mask >> i & 1) for mask in masks]


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
