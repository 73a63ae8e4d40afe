"""Moves the nodes that a block recorded into a `cond`, whose other side changes nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from refimpl._torch_compat import FAKE_MEMOS, without_dispatch_modes
from refimpl.tracing.recording.edges import SKIPPED
from refimpl.tracing.recording.fakes import SYMBOLIC
from refimpl.tracing.recording.graphs import finish
from refimpl.tracing.recording.recorder import Recorder


class Cut:
    """Made where a block starts. All that is recorded from then on is inside it."""

    def __init__(self, recorder: Recorder, condition: Node) -> None:
        self._recorder, self.condition = recorder, condition
        body = recorder.graphs.body
        self._last_outside = next(iter(reversed(body.graph.nodes)))
        self._caches = dict(body.scalars), dict(body.detached)
        self._outer_symbols = set(recorder.sizes.var_to_range)

    def is_outside(self, node: Node) -> bool:
        return node.op == "placeholder" or node <= self._last_outside

    def is_visible(self, size: Any) -> bool:
        """Whether a size means anything outside the block."""
        symbols = size.node.expr.free_symbols if isinstance(size, SYMBOLIC) else set()
        return symbols <= self._outer_symbols

    def inside(self) -> list[Node]:
        nodes = []
        for node in reversed(self._recorder.graphs.body.graph.nodes):
            if self.is_outside(node):
                break
            nodes.append(node)
        return nodes[::-1]

    def finish(
        self, after: Sequence[Any], before: Sequence[Any], vals: Sequence[Any]
    ) -> list[Node]:
        """The nodes that are `after` if the block ran, and otherwise `before`.

        `before` holds outer nodes and numbers, or the fake of a tensor that is then all zeros.
        """
        graphs, inside = self._recorder.graphs, self.inside()
        used = [*(x for node in inside for x in node.all_input_nodes), *after, *before]
        operands = [x for x in dict.fromkeys(used) if isinstance(x, Node) and self.is_outside(x)]
        bodies = self._body(operands, inside, after), self._body(operands, [], before)
        for node in reversed(inside):
            node.graph.erase_node(node)
        graphs.body.scalars, graphs.body.detached = self._caches
        for operand in operands:
            self._forget_inner_sizes(operand.meta["val"])
        if not vals and len(bodies[0].graph.nodes) == len(bodies[1].graph.nodes):
            return []
        names = []
        for side, body in zip(("ran", SKIPPED), bodies, strict=True):
            name = f"{side}_graph_{len(graphs.body.children)}"
            graphs.body.children[name] = body
            names.append(graphs.body.graph.get_attr(name))
        with without_dispatch_modes():
            arguments = self.condition, *names, tuple(operands)
            results = graphs.add(torch.ops.higher_order.cond, arguments, {}, tuple(vals))
            # Or a count in a buffer would take on the history of the block's other results.
            return [
                graphs.detached(node)
                if self._recorder.grad and not any(map(self._has_gradient, sides))
                else node
                for node, *sides in zip(results, after, before, strict=True)
            ]

    def _has_gradient(self, side: Any) -> bool:
        return isinstance(side, Node) and side in self._recorder.graphs.differentiable

    def _body(self, operands: list[Node], nodes: list[Node], results: Sequence[Any]) -> GraphModule:
        graphs, graph = self._recorder.graphs, Graph()
        copies: dict[Node, Node] = {}
        for operand in operands:
            copies[operand] = graph.placeholder(operand.name)
            copies[operand].target = copies[operand].name
            copies[operand].meta["val"] = operand.meta["val"]
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)

        def result(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copies[value] if isinstance(value, Node) else value
            options: Any = {"dtype": value.dtype, "device": value.device}
            zeros = graph.call_function(torch.ops.aten.full.default, ([*value.shape], 0), options)
            zeros.meta.update(self._recorder.source(), val=value)
            return zeros

        graph.output(tuple(map(result, results)))
        finish(graph)
        inner = [str(node.target) for node in nodes if node.op == "get_attr"]
        return GraphModule({name: graphs.body.children[name] for name in inner}, graph)

    def _forget_inner_sizes(self, val: Any) -> None:
        """A fake remembers the size of its `nonzero`, which a later one would use again."""
        for memo in FAKE_MEMOS if isinstance(val, Tensor) else ():
            if not self.is_visible(getattr(val, memo, None)):
                setattr(val, memo, None)


def blank(recorder: Recorder, shape: Sequence[Any], like: Tensor, strides: Any = None) -> Tensor:
    """A fake that no node has yet."""
    options = {"dtype": like.dtype, "device": like.device}
    with without_dispatch_modes():
        if strides is None:
            return recorder.fakes.run(torch.empty, shape, **options)
        return recorder.fakes.run(torch.empty_strided, shape, strides, **options)
