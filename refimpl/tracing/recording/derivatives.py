"""Records the ops of `derivative_ops.py`, whose operands are places in the graph, not values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from refimpl.tracing.recording.backward_op import custom_backward
from refimpl.tracing.recording.derivative_ops import derivatives, tap, tracked
from refimpl.tracing.recording.recorder import Recorder

_REVERSE_ONLY = {
    custom_backward: "a hand-written backward pass",
    torch.ops.higher_order.while_loop: "a while_loop",
}


def new_leaf(recorder: Recorder, x: Tensor) -> Node:
    graphs = recorder.graphs
    node = graphs.local(recorder.nodes(x))
    leaf = graphs.add(tracked, (node,), {}, recorder.fakes.like(node.meta["val"]))
    graphs.differentiable.add(leaf)
    return leaf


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
    _reject_ways_outside(recorder, ends, starts)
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


def _reject_ways_outside(recorder: Recorder, outputs: list[Node], sources: list[Node]) -> None:
    """A body is differentiated by itself, so no part of the way may lie in the graph around it."""
    graphs = recorder.graphs
    entries = [x for x in graphs.edges.reached_from(outputs) if x in graphs.outer]
    outside = {graphs.outermost(x) for x in sources if x in graphs.outer}
    for entry in entries if outside else ():
        if outside & graphs.reached_from([entry]) - {graphs.outermost(entry)}:
            raise recorder.refusal(
                "a gradient that is taken inside a branch or a loop passes through ops outside it",
                "Compute the whole way from the input to the output inside, or take it outside.",
            )


def _reject_reverse_only(recorder: Recorder, outputs: list[Node], sources: list[Node]) -> None:
    """Forward mode ignores `no_grad`, for which the graph already has a `detach`."""
    graphs, moving = recorder.graphs, set(sources)
    for node in graphs.body.graph.nodes:
        if not moving.isdisjoint(graphs.edges(node)):
            moving.add(node)
    kinds = [_REVERSE_ONLY[x.target] for x in moving if x.target in _REVERSE_ONLY]
    if not moving.isdisjoint(graphs.body.detached):
        kinds.append("code under no_grad")
    if kinds:
        raise recorder.refusal(
            f"forward-mode differentiation can't pass through {min(kinds)}",
            "Use torch.func.vjp or jacrev, or detach the tensors that enter it.",
        )


HANDLERS: dict[Any, Callable[..., Any]] = {
    tracked: lambda recorder, x: recorder.values(new_leaf(recorder, x)),
    tap: _record_tap,
    derivatives: _record_derivatives,
}
