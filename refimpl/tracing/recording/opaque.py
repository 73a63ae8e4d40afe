"""The op that stands where eager has a gradient that the graph doesn't, and refuses it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from refimpl._torch_compat import pytree
from refimpl.errors import UnsupportedError
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.recorder import Recorder


@torch.library.custom_op("refimpl::opaque_backward", mutates_args=())
def opaque_backward(value: Tensor, inputs: Sequence[Tensor], name: str) -> Tensor:
    """`value`, whose gradient with respect to `inputs` only the Python code `name` knows."""
    return value.clone()


def _remember_name(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.name = inputs[2]


def _refuse(ctx: Any, gradient: Tensor) -> None:
    raise UnsupportedError(f"the gradient of {ctx.name} is Python code that the trace doesn't hold")


opaque_backward.register_fake(lambda value, inputs, name: torch.empty_like(value))
opaque_backward.register_autograd(_refuse, setup_context=_remember_name)


def opaque_gradients(graph: GraphModule) -> list[str]:
    """The names of those in a graph, or in its branches and loops."""
    op = torch.ops.refimpl.opaque_backward.default
    graphs = (each.graph for each in graph.modules() if isinstance(each, GraphModule))
    return [
        str(x.args[2]) for each in graphs for x in each.find_nodes(op="call_function", target=op)
    ]


def marked(recorder: Recorder, outputs: Any, inputs: Any, name: str) -> Any:
    """`outputs`, passed through `opaque_backward` if a gradient can flow to `inputs`."""
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor)]
    sources = [x for x in tensors if recorder.aliases.node(x) in recorder.graphs.differentiable]
    if not (sources and recorder.grad and torch.is_grad_enabled()):
        return outputs
    with recorder.calling(name):
        return pytree.tree_map_only(
            carries_gradient, lambda value: opaque_backward(value, sources, name), outputs
        )
