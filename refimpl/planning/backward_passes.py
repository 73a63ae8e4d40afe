"""Lets a `custom_backward` node join a loop, if its body can run on each tile by itself.

The tiles' gradients add up. So that of a tensor without rows, such as a weight, must be a sum over
the rows, or linear in such sums.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning.nodes import Builder, copy_of, is_random, items_of, tensor_of
from refimpl.planning.rows import APART, Rows
from refimpl.planning.symbols import SYMBOLIC, new_symbols, run_time_sizes, tensors_of
from refimpl.tracing.origin import as_traced
from refimpl.tracing.recording.backward_op import BackwardOperands, custom_backward

aten = torch.ops.aten

_LINEAR = {
    *(aten.view, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand, aten.select, aten.slice),
    *(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.neg, aten.sum, aten.mean),
}


def detach_totals(graph: Graph) -> None:
    """`f(total)` becomes `total + f(0)`, so that the node needn't wait for the end of a loop."""
    for node in graph.find_nodes(op="call_function", target=custom_backward):
        values, inputs, _ = BackwardOperands.of(*node.args)
        results = _body(node).find_nodes(op="placeholder")[len(values) : 2 * len(values)]
        is_total = any(map(run_time_sizes, inputs)) and not run_time_sizes(node)
        if not is_total or any(x.users for x in results):
            continue
        like = map(tensor_of, values)
        zeros = [Builder(node).full(x.shape, -0.0, x.dtype) for x in like]
        node.args = (*node.args[:4], *zeros, *node.args[4 + len(values) :])
        for item, index in items_of(node).items():
            users = list(item.users)
            total = Builder(item.next, item).like(item, aten.add.Tensor, values[index], item)
            for user in users:
                user.replace_input_with(item, total)


def role(node: Node, rows: Rows) -> str | None:
    """As `Rows.role`."""
    values, inputs, _ = BackwardOperands.of(*node.args)
    body = copy_of(_body(node))
    if not rows.size.is_Symbol or (sums := _sums_over(rows, body)) is None:
        return None
    gradients: Any = body.output_node().args[0]
    if not all(rows.shape(x) or g in sums for x, g in zip(inputs, gradients, strict=True)):
        return None
    if all(rows.place(tensor_of(x)) for x in values):
        return APART
    are_zeros = all(x.target is aten.full.default and x.args[1] == 0 for x in values)
    return "sum" if are_zeros else None


def body_in_loop(node: Node) -> Graph:
    """As in the loop itself, a size that is used as a number is that of the whole."""
    body = copy_of(_body(node))
    for each in body.nodes:
        if isinstance(each.meta["val"], SYMBOLIC):
            each.meta["val"] = None
    return body


def makes_no_size(node: Node) -> bool:
    ops = (x for x in _body(node).nodes if x.op == "call_function" and tensors_of(x))
    return all(
        x.target is operator.getitem or (x.target in LOWERINGS and not is_random(x)) for x in ops
    ) and not any(map(new_symbols, _body(node).nodes))


def _body(node: Node) -> Graph:
    traced: Any = as_traced(node)
    return getattr(traced.graph.owning_module, traced.args[0].target).graph


def _sums_over(rows: Rows, body: Graph) -> set[Node] | None:
    """The nodes that are linear in sums over the rows, or None if the body mixes rows otherwise."""
    sums: set[Node] = set()
    for node in (x for x in body.nodes if x.op == "call_function"):
        if not sums.isdisjoint(node.all_input_nodes):
            if rows.touch(node) or not _is_linear(node, sums):
                return None
            sums.add(node)
        elif rows.touch(node) and node.target is not operator.getitem:
            if (found := rows.role(node)) not in (APART, "sum"):
                return None
            sums.update([node] * (found == "sum"))
    return sums


def _is_linear(node: Node, sums: set[Node]) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    given = [isinstance(x, Node) and x in sums for x in node.args[:2]]
    if packet in (aten.add, aten.sub):
        return all(given)
    if packet in (aten.mul, aten.mm):
        return not all(given)
    return packet in _LINEAR or (packet is aten.div and given == [True, False] and not node.kwargs)
