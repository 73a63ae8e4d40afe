"""Along which of a graph's edges a gradient flows. Where none does, eager's gradient is None."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from refimpl._torch_compat import OpOverload
from refimpl.tracing.recording.backward_op import BackwardOperands, custom_backward
from refimpl.tracing.recording.derivative_ops import derivatives, tap, tracked

aten = torch.ops.aten

# Starts the name of the side of a `cond` on which a merged block doesn't run.
SKIPPED = "skipped"

# The gradients of these read no operand's values.
_LINEAR = {
    *(aten.add, aten.sub, aten.neg, aten.sum, aten.mean, aten.cumsum, aten.where, aten.cat),
    *(aten.alias, aten.clone, aten._to_copy, aten.view, aten.permute, aten.expand, aten.repeat),
    *(aten.squeeze, aten.unsqueeze, aten.slice, aten.select, aten.split_with_sizes, aten.flip),
    *(aten.index, aten.index_select, aten.gather, aten.embedding, aten.constant_pad_nd),
    *(aten.index_put, aten.index_add, aten.scatter_add, aten.slice_scatter, aten.select_scatter),
    *(aten.masked_fill, aten.avg_pool2d, aten._adaptive_avg_pool2d, tracked.overloadpacket),
}
# Where the two factors are among the arguments. The gradient of each reads only the other.
_PRODUCTS = dict.fromkeys([aten.mul, aten.mm, aten.bmm, aten.linear, aten.convolution], (0, 1))
_PRODUCTS |= dict.fromkeys([aten.addmm, aten.baddbmm], (1, 2))
# Where the bias is, which only adds to the result.
_NORMS = {aten.native_layer_norm: 3, aten._native_batch_norm_legit_functional: 2}
# Only the first operand of these gets a gradient: their boxes get none.
_BOX_POOLS = {
    f"torchvision::{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
}


def may_have_gradient(op: object, val: object) -> bool:
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    name = op.overloadpacket.__name__ if is_aten else ""  # type: ignore[attr-defined]
    if name == "detach" or name.endswith("_like") or name.startswith("new_"):
        return False
    if isinstance(val, Tensor):
        return val.dtype.is_floating_point or val.dtype.is_complex
    return isinstance(val, list | tuple)


class Edges:
    """`edges(node)` are the nodes that its gradient goes to."""

    def __init__(self) -> None:
        self._of_derivatives: dict[Node, list[Node]] = {}

    def __call__(self, node: Node) -> Sequence[Node]:
        if not may_have_gradient(node.target, node.meta.get("val")):
            return ()
        if node.target is custom_backward:
            return BackwardOperands.of(*node.args).inputs
        if isinstance(node.target, OpOverload) and node.target.name() in _BOX_POOLS:
            return node.all_input_nodes[:1]
        if node.target is not derivatives:
            return node.all_input_nodes
        if node not in self._of_derivatives:
            self._of_derivatives[node] = self._read_by_derivatives(*node.args)  # type: ignore[arg-type]
        return self._of_derivatives[node]

    def reached_from(self, outputs: Iterable[Node]) -> set[Node]:
        found: set[Node] = set()
        pending = list(outputs)
        while pending:
            node = pending.pop()
            if node not in found and may_have_gradient(node.target, node.meta.get("val")):
                found.add(node)
                pending += self(node)
        return found

    def between(self, outputs: Sequence[Node], sources: Collection[Node]) -> list[Node]:
        """The nodes on the ways from `sources` to `outputs`, in order. All are in one graph."""
        found: dict[Node, None] = {}
        for node in sorted(self.reached_from(outputs)):
            if node in sources or any(x in found for x in self(node)):
                found[node] = None
        return list(found)

    def read_by_gradient(self, node: Node, is_wanted: Callable[[Node], bool]) -> Sequence[Node]:
        """The operands whose values it takes to pass a gradient on to those that are wanted."""
        if node.target is derivatives:
            return self(node)
        packet: Any = getattr(node.target, "overloadpacket", None)
        args = node.args
        is_scaling = packet is aten.div and not (isinstance(args[1], Node) and is_wanted(args[1]))
        if packet in _LINEAR or node.target is operator.getitem:
            return []
        if packet in _NORMS:
            return [x for x in node.all_input_nodes if x is not args[_NORMS[packet]]]
        if packet not in _PRODUCTS and not is_scaling:
            return node.all_input_nodes
        a, b = (args[place] for place in _PRODUCTS.get(packet, (0, 1)))
        pairs = ((a, b), (b, a))
        return [x for x, y in pairs if isinstance(x, Node) and isinstance(y, Node) and is_wanted(y)]

    def _read_by_derivatives(
        self, outputs: list[Node], sources: list[Node], directions: list[Node], *_: object
    ) -> list[Node]:
        span = self.between(outputs, set(sources))
        is_inside = set(span).__contains__
        passed = (node for node in span if any(map(is_inside, self(node))))
        read = (x for node in passed for x in self.read_by_gradient(node, is_inside))
        return list(dict.fromkeys([*directions, *read]))


def read_when_skipped(node: Node, bodies: Mapping[str, Any]) -> list[Node] | None:
    """If `node` is a merged block, the operands that it passes on when it doesn't run."""
    args: Any = node.args
    if node.target is not torch.ops.higher_order.cond or not args[2].target.startswith(SKIPPED):
        return None
    inputs = bodies[args[2].target].graph.find_nodes(op="placeholder")
    return [outer for outer, inner in zip(args[3], inputs, strict=True) if inner.users]


def mark_sources(graph: Graph) -> None:
    """Puts a `tracked` after each source, so that no plan fuses it into the ops that use it."""
    nodes = graph.find_nodes(op="call_function", target=derivatives)
    sources: Any = dict.fromkeys(x for node in nodes for x in node.args[1])
    first = next((node for node in graph.nodes if node.op != "placeholder"), None)
    for source in (x for x in sources if x.target not in (tracked, tap)):
        with graph.inserting_before(first if source.op == "placeholder" else source.next):
            mark = graph.call_function(tracked, (source,))
        user = next(x for x in source.users if x.target is derivatives)
        mark.meta = {k: x for k, x in user.meta.items() if k != "custom"}
        mark.meta["val"] = source.meta["val"]
        for user in [x for x in source.users if x is not mark and x.op != "output"]:
            user.replace_input_with(source, mark)
