"""The op that stands where eager has a gradient that the graph doesn't, and refuses it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from refimpl._torch_compat import pytree
from refimpl.errors import UnsupportedError
from refimpl.tracing.recording.derivative_ops import tap
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.recorder import Recorder

_WAY_OUT = (
    "Write that backward pass in torch ops, with torch.where for its branches, and let it change "
    "nothing else. Outside a checkpoint, a cond and a loop op, refimpl.compile also takes one that "
    "branches or stores. Or detach what enters it."
)


@torch.library.custom_op("refimpl::opaque_backward", mutates_args=())
def opaque_backward(value: Tensor, inputs: Sequence[Tensor], name: str) -> Tensor:
    """`value`, whose gradient with respect to `inputs` is refused. `name` says whose it is."""
    return value.clone()


def _remember_name(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.name = inputs[2]


def refusal_of(name: str) -> tuple[str, str]:
    """The cause and the way out. A name may end with a way out of its own, after a blank line."""
    what, _, way_out = name.partition("\n\n")
    return f"a gradient is asked of {what}", way_out or _WAY_OUT


def _refuse(ctx: Any, gradient: Tensor) -> None:
    raise UnsupportedError("\n".join(refusal_of(ctx.name)))


opaque_backward.register_fake(lambda value, inputs, name: torch.empty_like(value))
opaque_backward.register_autograd(_refuse, setup_context=_remember_name)


def opaque_gradients(graph: GraphModule) -> list[str]:
    """The names of those in a graph, or in its branches and loops."""
    ops = torch.ops.refimpl.opaque_backward.default, tap
    graphs = (each.graph for each in graph.modules() if isinstance(each, GraphModule))
    return [str(x.args[2]) for each in graphs for x in each.nodes if x.target in ops]


def marked(recorder: Recorder, outputs: object, inputs: object, name: str) -> Any:
    """`outputs`, passed through `opaque_backward` if a gradient can flow to `inputs`."""
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor)]
    sources = [x for x in tensors if recorder.aliases.node(x) in recorder.graphs.differentiable]
    if not (sources and recorder.grad and torch.is_grad_enabled()):
        return outputs
    with recorder.calling(name.partition(",")[0]):
        return pytree.tree_map_only(
            carries_gradient, lambda value: opaque_backward(value, sources, name), outputs
        )
