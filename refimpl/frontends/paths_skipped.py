"""Which blocks a call skipped. Eager leaves `.grad` as None for weights that only those read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from refimpl.tracing.paths.cutting import SKIPPED


class SkippedBlocks:
    """Adds the condition of each outermost block to the results of `module`, after its own."""

    def __init__(self, module: GraphModule) -> None:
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

    def operands_read(self, results: Sequence[Any]) -> dict[Node, list[Node]]:
        """For each block that the call with these results skipped, what its `cond` passed on."""
        blocks = self._read_when_skipped.items()
        conditions = results[len(results) - len(blocks) :]
        return {node: read for (node, read), ran in zip(blocks, conditions, strict=True) if not ran}
