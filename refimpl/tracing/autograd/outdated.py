"""Finds the backward passes whose state the model has changed since they were traced.

Eager's reads its state when the gradient comes. So each is traced once more at that point, or at
the end of the call, and one that now comes out otherwise is deferred.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from refimpl.tracing.autograd.bodies import BackwardBody, Untraceable
from refimpl.tracing.autograd.deferring import deferred
from refimpl.tracing.recording.backward_op import custom_backward
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.tape import Traced

_WHY = "whose backward pass reads state that changes after its forward pass"


def defer_outdated(recorder: Recorder, outputs: Sequence[Node] | None) -> None:
    """Before a gradient of `outputs` is taken, or with None, before the call ends."""
    graphs, tape = recorder.graphs, recorder.tape
    if not tape.traced or graphs.body is not graphs.root:
        return
    reached = None if outputs is None else graphs.edges.reached_from(outputs)
    for node in graphs.root.graph.find_nodes(op="call_function", target=custom_backward):
        traced = tape.traced.get(node)
        if traced is None or (traced.was_used if reached is None else node not in reached):
            continue
        if _is_current(recorder, traced):
            traced.was_used = True
        elif traced.was_used:
            raise recorder.refusal(
                f"a second gradient passes through {traced.backward.name}, {_WHY}",
                "Keep what it reads on ctx.",
            )
        else:
            _defer(recorder, node, tape.traced.pop(node))


def _is_current(recorder: Recorder, traced: Traced) -> bool:
    try:
        body = BackwardBody(recorder, traced.values, traced.inputs, traced.backward, traced.answers)
    except Untraceable:
        return False
    return body.outline() == traced.outline


def _defer(recorder: Recorder, node: Node, traced: Traced) -> None:
    """The model's tensors hold the node's results, which now pass on the deferred pass's."""
    source = {key: node.meta[key] for key in recorder.source() if key in node.meta}
    with node.graph.inserting_before(node), recorder.as_if_at(source), torch.enable_grad():
        new = deferred(recorder, traced.values, traced.inputs, traced.backward, _WHY, False)
    for item in list(node.users):
        place: Any = item.args[1]
        item.target, item.args = torch.ops.aten.alias.default, (recorder.nodes(new[place]),)
