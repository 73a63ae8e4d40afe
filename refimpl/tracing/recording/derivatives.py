"""Records the ops of `derivative_ops.py`, whose operands are places in the graph, not values."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Target

from refimpl.tracing.recording.backward_op import custom_backward
from refimpl.tracing.recording.derivative_ops import derivatives, tap, tracked
from refimpl.tracing.recording.graphs import can_repeat
from refimpl.tracing.recording.recorder import Recorder

_REVERSE_ONLY = {
    custom_backward: "a hand-written backward pass",
    torch.ops.higher_order.while_loop: "a while_loop",
}


def _record_tap(recorder: Recorder, x: Tensor, inputs: Sequence[Tensor], what: str) -> Tensor:
    node, sources = recorder.nodes((x, inputs))
    val = recorder.fakes.like(node.meta["val"])
    return recorder.values(recorder.graphs.add(tap, (node, sources, what), {}, val))


def _record_derivatives(
    recorder: Recorder,
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
    directions: Sequence[Tensor],
    forward: bool,
    batch: int,
    create_graph: bool,
) -> list[Tensor]:
    graphs = recorder.graphs
    ends, starts, vectors = (
        [graphs.local(node) for node in recorder.nodes(list(each))]
        for each in (outputs, sources, directions)
    )
    ends = _with_ways_inside(recorder, ends, starts)
    for node in graphs.edges.between(ends, starts) if recorder.tape.deferred else ():
        if node.target is tap and node not in starts:
            raise recorder.refusal(
                f"torch.func can't differentiate {node.args[2]}", "Use torch.autograd.grad."
            )
    if forward:
        _reject_reverse_only(recorder, ends, starts)
    graphs.sources.update(starts)
    leading = directions[0].shape[:batch]
    vals = [
        recorder.fakes.run(torch.empty, (*leading, *x.shape), dtype=x.dtype, device=x.device)
        for x in (outputs if forward else sources)
    ]
    found = graphs.add(derivatives, (ends, starts, vectors, forward, batch, create_graph), {}, vals)
    return recorder.values(found if create_graph else list(map(graphs.detached, found)))


def _with_ways_inside(recorder: Recorder, outputs: list[Node], sources: list[Node]) -> list[Node]:
    """A body is differentiated by itself, so it repeats the part of the way that lies outside."""
    graphs, graph = recorder.graphs, recorder.graphs.body.graph
    outside = {graphs.outer[x] for x in sources if x in graphs.outer}
    if not outside:
        return outputs
    entries = {graphs.outer[x]: x for x in graphs.edges.reached_from(outputs) if x in graphs.outer}
    span = [x for x in graphs.edges.between(list(entries), outside) if x not in outside]
    beyond = {graphs.outermost(x) for x in outside if x in graphs.outer}
    others = graphs.edges.reached_from(entries) - outside
    if not all(map(can_repeat, span)) or beyond & graphs.reached_from(others & graphs.outer.keys()):
        raise recorder.refusal(
            "a gradient that is taken inside a branch, a loop or a backward pass goes through ops "
            "outside it that can't be repeated, such as a selection or a random draw",
            "Compute the whole way from the input to the output inside.",
        )
    copies: dict[Node, Node] = {}
    first = next((x for x in graph.nodes if x.op != "placeholder"), None)
    with graph.inserting_before(first) if first else nullcontext():
        for node in span:
            copies[node] = graphs.repeated(node, lambda x: copies.get(x) or graphs.local(x))
    for outer in copies.keys() & entries.keys():
        entries[outer].replace_all_uses_with(copies[outer])
    return [copies.get(graphs.outer.get(x, x), x) for x in outputs]


def _reject_reverse_only(recorder: Recorder, outputs: list[Node], sources: list[Node]) -> None:
    """Forward mode ignores `no_grad`, for which the graph already has a `detach`."""
    graphs, moving = recorder.graphs, set(sources)
    for node in graphs.body.graph.nodes:
        if not moving.isdisjoint(graphs.edges(node)):
            moving.add(node)
    kinds = [_REVERSE_ONLY[x.target] for x in moving if x.target in _REVERSE_ONLY]
    if any(user.meta.get("no_grad") for node in moving for user in node.users):
        kinds.append("code under no_grad")
    if kinds:
        raise recorder.refusal(
            f"forward-mode differentiation can't pass through {min(kinds)}",
            "Use torch.func.vjp or jacrev, or detach the tensors that enter it.",
        )


HANDLERS: dict[Target, Callable[..., object]] = {
    tracked: lambda recorder, x: recorder.values(recorder.new_leaf(recorder.nodes(x))),
    tap: _record_tap,
    derivatives: _record_derivatives,
}
