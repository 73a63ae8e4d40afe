"""Moves the nodes that a block recorded into a `cond`, or those of a loop's step into a `scan`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from refimpl._torch_compat import FAKE_MEMOS, without_dispatch_modes
from refimpl.tracing.recording.edges import SKIPPED
from refimpl.tracing.recording.fakes import SYMBOLIC, FakeValue
from refimpl.tracing.recording.graphs import finish
from refimpl.tracing.recording.recorder import Recorder

higher_order = torch.ops.higher_order


class _Zeros(NamedTuple):
    shape: list[Node | int]
    val: Tensor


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
        self, after: Sequence[object], before: Sequence[Any], vals: Sequence[FakeValue]
    ) -> list[Node]:
        """The nodes that are `after` if the block ran, and otherwise `before`.

        `before` holds outer nodes and numbers, or the fake of a tensor that is then all zeros.
        """
        graphs, inside = self._recorder.graphs, self.inside()
        self._restore_caches()
        before = [
            _Zeros([*map(graphs.operand, x.shape)], x) if isinstance(x, Tensor) else x
            for x in before
        ]
        sizes = [n for x in before if type(x) is _Zeros for n in x.shape if isinstance(n, Node)]
        operands = list(dict.fromkeys([*self._operands(inside, [*after, *before]), *sizes]))
        ran, skipped = self._body(operands, inside, after), self._body(operands, [], before)
        self._erase(inside)
        if not vals and len(ran.graph.nodes) == len(skipped.graph.nodes):
            return []
        bodies = self._named("ran", ran), self._named(SKIPPED, skipped)
        arguments = self.condition, *bodies, tuple(operands)
        return self._results(higher_order.cond, arguments, vals, zip(after, before, strict=True))

    def finish_as_step(
        self, inputs: Mapping[Node, Node], results: Sequence[Node], vals: Sequence[Tensor]
    ) -> list[Node]:
        """The results of a `scan` whose step this is.

        `inputs` maps the nodes of its carries, and last of its row, to the outer operands.
        """
        inside = [node for node in self.inside() if node not in inputs]
        operands = self._operands(inside, results)
        step = self._body([*inputs, *operands], inside, results)
        self.discard()
        *first, rows = inputs.values()
        arguments = self._named("step", step), first, [rows], tuple(operands)
        return self._results(higher_order.scan, arguments, vals, zip(results))

    def discard(self) -> None:
        self._restore_caches()
        self._erase(self.inside())

    def _restore_caches(self) -> None:
        body = self._recorder.graphs.body
        body.scalars, body.detached = self._caches

    def _erase(self, inside: list[Node]) -> None:
        for operand in self._operands(inside, []):
            self._forget_inner_sizes(operand.meta.get("val"))
        for node in reversed(inside):
            node.graph.erase_node(node)

    def _operands(self, inside: list[Node], results: Sequence[object]) -> list[Node]:
        used = [*(x for node in inside for x in node.all_input_nodes), *results]
        return [*dict.fromkeys(x for x in used if isinstance(x, Node) and self.is_outside(x))]

    def _named(self, role: str, body: GraphModule) -> Node:
        outer = self._recorder.graphs.body
        name = f"{role}_graph_{len(outer.children)}"
        outer.children[name] = body
        return outer.graph.get_attr(name)

    def _results(
        self,
        op: Callable[..., object],
        arguments: Any,
        vals: Sequence[FakeValue],
        sources: Iterable[Sequence[Any]],
    ) -> list[Node]:
        graphs = self._recorder.graphs
        with without_dispatch_modes():
            results = graphs.add(op, arguments, {}, tuple(vals))
            # Or a count in a buffer would take on the history of the block's other results.
            return [
                graphs.detached(node)
                if self._recorder.grad and not any(map(self._has_gradient, sides))
                else node
                for node, sides in zip(results, sources, strict=True)
            ]

    def _has_gradient(self, side: object) -> bool:
        return isinstance(side, Node) and side in self._recorder.graphs.differentiable

    def _body(
        self, operands: list[Node], nodes: list[Node], results: Sequence[object]
    ) -> GraphModule:
        graphs, graph = self._recorder.graphs, Graph()
        copies: dict[Node, Node] = {}
        for operand in operands:
            copies[operand] = graph.placeholder(operand.name)
            copies[operand].target = copies[operand].name
            copies[operand].meta["val"] = operand.meta["val"]
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)

        def result(value: Any) -> Any:
            if not isinstance(value, _Zeros):
                return copies[value] if isinstance(value, Node) else value
            options: Any = {"dtype": value.val.dtype, "device": value.val.device}
            shape = [*map(result, value.shape)]
            zeros = graph.call_function(torch.ops.aten.full.default, (shape, 0), options)
            zeros.meta.update(self._recorder.source(), val=value.val)
            return zeros

        graph.output(tuple(map(result, results)))
        finish(graph)
        inner = [str(node.target) for node in nodes if node.op == "get_attr"]
        return GraphModule({name: graphs.body.children[name] for name in inner}, graph)

    def _forget_inner_sizes(self, val: FakeValue) -> None:
        """A fake remembers the size of its `nonzero`, which a later one would use again."""
        for memo in FAKE_MEMOS if isinstance(val, Tensor) else ():
            if not self.is_visible(getattr(val, memo, None)):
                setattr(val, memo, None)


def blank(
    recorder: Recorder, shape: Sequence[object], like: Tensor, strides: object = None
) -> Tensor:
    """A fake that no node has yet."""
    options = {"dtype": like.dtype, "device": like.device}
    with without_dispatch_modes():
        if strides is None:
            return recorder.fakes.run(torch.empty, shape, **options)
        return recorder.fakes.run(torch.empty_strided, shape, strides, **options)
