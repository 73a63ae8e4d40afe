"""Which operands a result's gradient reaches.

Eager leaves `.grad` as None for the others, and an optimiser treats that unlike zeros.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from operator import getitem, or_
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from refimpl.planning.nodes import arguments, is_random
from refimpl.planning.symbols import new_symbols, tensors_of
from refimpl.runtime.program import all_nodes
from refimpl.tracing.recording.derivative_ops import tap
from refimpl.tracing.recording.edges import (
    Edges,
    may_have_gradient,
    read_when_skipped,
)

aten = torch.ops.aten

_BATCH_NORM = aten._native_batch_norm_legit_functional


class GradientReach:
    """Adds the condition of each outermost block to the results of `module`, after its own.

    The first results are the new values of the operands that are `written` to.
    """

    def __init__(self, module: GraphModule, written: int) -> None:
        self._module, self._written = module, written
        bodies = dict(module.named_children())
        read = ((node, read_when_skipped(node, bodies)) for node in module.graph.nodes)
        self._read_when_skipped = {node: each for node, each in read if each is not None}
        if self._read_when_skipped:
            output = module.graph.output_node()
            own: Any = output.args[0]
            output.args = ((*own, *(node.args[0] for node in self._read_when_skipped)),)
        # What a deferred pass gives a gradient is a result itself.
        taps = module.graph.find_nodes(op="call_function", target=tap)
        self._tapped = {node: node.all_input_nodes[:1] for node in taps}
        self._sources = _sources(module, {})
        self.operands = sorted(frozenset().union(*self._sources))
        self._passed: dict[tuple[Node, ...], list[frozenset[int]]] = {}
        self.conditions = len(self._read_when_skipped)

    def results_of(self, operands: Sequence[int]) -> list[int]:
        return [i for i, sources in enumerate(self._sources) if not sources.isdisjoint(operands)]

    def sources(self, conditions: Sequence[Any]) -> list[frozenset[int]]:
        """Those of each result, in a call that ran only the blocks whose condition is true."""
        read = self._read_if(conditions)
        return _sources(self._module, read) if read else self._sources

    def passed(
        self, nodes: Sequence[Node], conditions: Sequence[bool | Tensor]
    ) -> list[frozenset[int]]:
        """For each result, the places among `nodes` of those that its gradient passes."""
        if read := self._read_if(conditions):
            return _sources(self._module, read, nodes)
        if (key := tuple(nodes)) not in self._passed:
            self._passed[key] = _sources(self._module, {}, nodes)
        return self._passed[key]

    def _read_if(self, conditions: Sequence[bool | Tensor]) -> dict[Node, list[Node]]:
        blocks = zip(self._read_when_skipped.items(), conditions, strict=True)
        return self._tapped | {node: operands for (node, operands), ran in blocks if not ran}

    @cached_property
    def curved(self) -> frozenset[int]:
        """The operands that a gradient may change with. A last layer's bias is not among them."""
        reached = _reached(self._module, {})
        ops = (node for node, mask in reached.items() if mask and node.op == "call_function")
        edges = Edges()
        read = (x for node in ops for x in edges.read_by_gradient(node, lambda x: bool(reached[x])))
        return _positions(reached[operand] for operand in read)

    @cached_property
    def unrecorded(self) -> dict[int, Node]:
        """The operands that reach a result through `no_grad`, which tangents ignore, and where."""
        graph, found = self._module.graph, dict[Node, Node | None]()
        found |= dict.fromkeys(filter(None, _results(self._module)[self._written :]))
        for node in reversed(graph.nodes):
            mark = _under_no_grad(node, self._module) if node in found else None
            if mark or (node in found and may_have_gradient(node.target, node.meta.get("val"))):
                for operand in node.all_input_nodes:
                    found[operand] = found.get(operand) or found[node] or mark
        inputs = enumerate(graph.find_nodes(op="placeholder"))
        return {i: mark for i, x in inputs if (mark := found.get(x)) and tensors_of(x)}

    @cached_property
    def reads(self) -> list[frozenset[int]]:
        """For each result, the operands that its value depends on. The seed counts as the last."""
        return [_positions([self._read.get(result, 0)]) for result in _results(self._module)]

    @cached_property
    def needed(self) -> frozenset[int]:
        """The operands that a size, a check or a result with a gradient depends on."""
        nodes = (x for x in self._module.graph.nodes if x.op == "call_function")
        sizes = _positions(self._read[x] for x in nodes if new_symbols(x) or not x.users)
        return sizes.union(*(self.reads[i] for i in self.results_of(self.operands)))

    @cached_property
    def _read(self) -> dict[Node | None, int]:
        graph = self._module.graph
        read: dict[Node | None, int] = {
            x: 1 << i for i, x in enumerate(graph.find_nodes(op="placeholder"))
        }
        seed = 1 << len(read)
        for node in graph.nodes:
            read.setdefault(node, seed if node.op == "get_attr" or is_random(node) else 0)
            for operand in _read_by(node):
                read[node] |= read[operand]
        return read


def _sources(
    module: GraphModule, read: Mapping[Node, list[Node]], nodes: Sequence[Node] = ()
) -> list[frozenset[int]]:
    """For each result, the places of the `nodes`, or placeholders, that its gradient can reach."""
    reached = _reached(module, read, nodes)
    return [_positions([reached.get(result, 0)]) for result in _results(module)]


def _reached(
    module: GraphModule, read: Mapping[Node, list[Node]], nodes: Sequence[Node] = ()
) -> dict[Any, int]:
    """Those of each node, as bits. `read` overrides the operands of some nodes."""
    marked = nodes or module.graph.find_nodes(op="placeholder")
    bits = {node: 1 << i for i, node in enumerate(marked)}
    reached, edges = dict[Node, int](), Edges()
    for node in module.graph.nodes:
        reached[node] = 0
        if may_have_gradient(node.target, node.meta.get("val")):
            reached[node] = bits.get(node, 0)
            for operand in read.get(node, edges(node)):
                reached[node] |= reached[operand]
    return reached


def _results(module: GraphModule) -> list[Node | None]:
    results: Any = module.graph.output_node().args[0]
    return [result if isinstance(result, Node) else None for result in results]


def _positions(masks: Iterable[int]) -> frozenset[int]:
    mask = reduce(or_, masks, 0)
    return frozenset(i for i in range(mask.bit_length()) if mask >> i & 1)


def _under_no_grad(node: Node, module: GraphModule) -> Node | None:
    """The `detach` that stands for a `no_grad`, if `node` is one or has one in its bodies."""
    bodies = (getattr(module, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr")
    nodes = (node, *(x for body in bodies for x in all_nodes(body)))
    return next((x for x in nodes if x.meta.get("no_grad")), None)


def _read_by(node: Node) -> list[Node]:
    """In training, only the last two results of a batch norm depend on its running statistics."""
    of, index = node.args if node.target is getitem else (None, None)
    if isinstance(of, Node) and of.target is _BATCH_NORM.default and index in (0, 1, 2):
        given = arguments(of)
        if given["training"]:
            return [given[name] for name in ("input", "weight", "bias") if given[name]]
    return node.all_input_nodes
