"""The last changes to a graph, once its results are known."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from refimpl.tracing.autograd.deferring import refused
from refimpl.tracing.program import Mutation
from refimpl.tracing.recording.recorder import Recorder

_FREED = "a result whose graph backward() has freed\n\nPass retain_graph=True to that call."


def with_last_gradients(
    recorder: Recorder, written: Sequence[Mutation], results: Sequence[Any]
) -> tuple[list[Mutation], list[object]]:
    graph = recorder.graphs.root.graph
    output = graph.output(([each.value for each in written], list(results)))
    with graph.inserting_before(output), torch.enable_grad():
        recorder.attach_hooks(is_last=True)
        values, results = output.args[0]
        if recorder.tape.freed and recorder.knows_flags:
            results = [_unless_freed(recorder, x) if isinstance(x, Node) else x for x in results]
    graph.erase_node(output)
    pairs = zip(written, values, strict=True)
    return [each._replace(value=value) for each, value in pairs], list(results)


def _unless_freed(recorder: Recorder, result: Node) -> Node:
    """As in eager, it requires a gradient and gives none, so the call saves nothing for it."""
    graphs, tensor = recorder.graphs, recorder.aliases.tensor
    reached = graphs.edges.reached_from([result]) & graphs.differentiable
    leaves = [node for node in graphs.requiring_grad if node in reached]
    needs_saved = (
        graphs.edges.read_by_gradient(x, reached.__contains__)
        for x in reached & recorder.tape.freed
    )
    if not (leaves and any(needs_saved)):
        return result
    with recorder.as_if_at(
        {key: result.meta[key] for key in recorder.source() if key in result.meta}
    ):
        return recorder.nodes(refused([tensor(result)], [tensor(leaves[0])], _FREED)[0])
