"""`requires_grad`, as autograd would have it had it run."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from refimpl.errors import TraceError
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.recorder import Recorder


def requires_grad(recorder: Recorder, x: Tensor) -> bool:
    """Whether `x` descends from a tensor that does."""
    if torch.is_grad_enabled() and not recorder.grad:
        recorder.sizes.guide.before_differentiating()
    if x.requires_grad or not recorder.fakes.is_our_fake(x):
        return x.requires_grad
    return depends_on_trained(recorder, recorder.nodes(x))


def is_trained(recorder: Recorder, x: Tensor) -> bool:
    return requires_grad(recorder, torch.func.debug_unwrap(x))


def may_get_gradient(recorder: Recorder, x: object) -> bool:
    """For the operand of an op. A graph that serves any flags may be asked for any gradient."""
    if not (recorder.grad and torch.is_grad_enabled() and carries_gradient(x)):
        return False
    assert isinstance(x, Tensor)
    node, graphs = recorder.nodes(torch.func.debug_unwrap(x)), recorder.graphs
    if recorder.knows_flags and graphs.body is graphs.root:
        return depends_on_trained(recorder, node)
    return node in graphs.differentiable


def depends_on_trained(recorder: Recorder, node: Node) -> bool:
    graphs, pending = recorder.graphs, [node]
    seen = set()
    while recorder.grad and graphs.requiring_grad and pending:
        node = pending.pop()
        if node in graphs.differentiable and node not in seen:
            if node in graphs.requiring_grad:
                return True
            seen.add(node)
            pending += [graphs.outer[node]] if node in graphs.outer else graphs.edges(node)[::-1]
    return False


def leaf_node(recorder: Recorder, x: Tensor) -> Node:
    """Where the gradient of `x` gathers. A leaf's place outlasts the writes under `no_grad`."""
    node = recorder.nodes(x)
    if node in recorder.graphs.requiring_grad:
        return node
    return next((at for at, leaf in recorder.graphs.requiring_grad.items() if leaf is x), node)


def is_leaf(recorder: Recorder, x: Tensor) -> bool:
    if not recorder.fakes.is_our_fake(x) or recorder.aliases.is_given(x):
        return NotImplemented
    leaves = recorder.graphs.requiring_grad
    return leaves.get(leaf_node(recorder, x)) is x or not requires_grad(recorder, x)


def grad_fn(recorder: Recorder, x: Tensor) -> object:
    return _GradFn(recorder) if is_leaf(recorder, x) is False else NotImplemented


class _GradFn:
    """It tells that a tensor has a history, and no more."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise without_nodes(self._recorder, f"grad_fn.{name}")


def without_nodes(recorder: Recorder, what: str) -> TraceError:
    return recorder.refusal(
        f"the model uses {what}, and a trace has none of autograd's nodes",
        "Put a hook on the tensor itself, or write an autograd.Function.",
    )


def retain_grad(recorder: Recorder, x: Tensor) -> None:
    recorder.tape.retained[leaf_node(recorder, x)] = x


def switch(recorder: Recorder, x: Tensor, requires_grad: bool = True) -> Tensor:
    """An input or a weight has a gradient from the uses while its flag is on. Torch sets that."""
    aliases, graphs = recorder.aliases, recorder.graphs
    if not carries_gradient(x) or torch.func.debug_unwrap(x) is not x:
        return NotImplemented
    if not aliases.is_given(x):
        return _switch_own(recorder, x, requires_grad)
    recorder.flags[id(x)] = requires_grad
    inputs = (
        node for node in graphs.root.graph.find_nodes(op="placeholder") if node.meta["val"] is x
    )
    leaf = next(inputs, None) or recorder.weights.lift(x, graphs)
    if requires_grad and leaf not in graphs.requiring_grad:
        # A graph that serves any flags gives an input the gradient of all its uses.
        if recorder.knows_flags or not recorder.fakes.is_our_fake(x):
            with recorder:
                aliases.track(x, leaf)
        graphs.requiring_grad[leaf] = x
        recorder.unfrozen.add(leaf)
    return NotImplemented


def _switch_own(recorder: Recorder, x: Tensor, requires_grad: bool) -> Any:
    """For a tensor that the model has made."""
    if recorder.graphs.requiring_grad.get(leaf_node(recorder, x)) is x:
        recorder.flags[id(x)] = requires_grad
    elif depends_on_trained(recorder, recorder.aliases.node(x)):
        return x
    elif requires_grad:
        if recorder.grad:
            recorder.sizes.guide.before_differentiating()
        recorder.make_leaf(x)
    return NotImplemented
