"""Marks the places where eager's gradient isn't the derivative of the forward graph."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from refimpl._torch_compat import patches, pytree
from refimpl.tracing.recording import mutation
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.opaque import marked
from refimpl.tracing.recording.recorder import Recorder


def marking_forward(recorder: Recorder, function: type, forward: Callable[..., Any]) -> Any:
    """The `forward` of a custom `autograd.Function`, with its results marked."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # Called as a plain function, not by `apply`.
            return forward(*args, **kwargs)
        if any(torch.func.debug_unwrap(x) is not x for x in args if isinstance(x, Tensor)):
            # `vmap` calls this from a function of its own, and that one gets marked.
            return forward(*args, **kwargs)
        if function is CheckpointFunction:
            _, block, _, *inputs = args
            with torch.enable_grad():
                return block(*inputs)
        aliases, tensors = recorder.aliases, [x for x in args if isinstance(x, Tensor)]
        before = {id(x): aliases.node(x) for x in tensors}
        roots = [aliases.slot(x).root for x in tensors]
        outputs = forward(*args, **kwargs)

        def mark(output: Tensor) -> Tensor:
            result = marked(recorder, output, (args, kwargs), function.__name__)
            if result is output:
                return output
            if id(output) in before and before[id(output)] is not aliases.node(output):
                # It may be marked dirty, so it must come back itself. If not, `apply` takes a view.
                mutation.store(recorder, output, result)
                aliases.hand_on(output)
                return output
            if aliases.slot(output).root in roots:
                aliases.rebind(result, output, aliases.node(result))
            return result

        with torch.enable_grad():
            return pytree.tree_map_only(Tensor, mark, outputs)

    return run


def register_hook(recorder: Recorder, x: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    name = f"the tensor hook {getattr(hook, '__name__', type(hook).__name__)}"
    slot = recorder.aliases.slot(x)
    if (hooked := marked(recorder, x, x, name)) is not x:
        # Uses of `x` before this line reach the hook too.
        old, new = recorder.aliases.read(slot), recorder.aliases.node(hooked)
        if old.graph is new.graph:
            max([old, *old.graph.find_nodes(op="placeholder")]).append(new)
            old.replace_all_uses_with(new, lambda user: user is not new)
        recorder.aliases.assign(x, recorder.aliases.slot(hooked))
    return RemovableHandle(OrderedDict())


def requires_grad(recorder: Recorder, x: Tensor) -> bool:
    """What autograd would say, had it run: whether `x` descends from a tensor that does."""
    if x.requires_grad or not recorder.fakes.is_our_fake(x):
        return x.requires_grad
    return depends_on_trained(recorder, recorder.aliases.node(x))


def switch(recorder: Recorder, x: Tensor, requires_grad: bool = True) -> Any:
    """An input or a weight has a gradient from the uses while its flag is on. Torch sets that."""
    aliases, graphs = recorder.aliases, recorder.graphs
    if carries_gradient(x) and aliases.is_given(x):
        recorder.flags[id(x)] = requires_grad
        if requires_grad and not recorder.fakes.is_our_fake(x):
            leaf = recorder.weights.lift(x, graphs)
            if leaf not in graphs.requiring_grad:
                with recorder:
                    aliases.track(x, leaf)
                graphs.requiring_grad.add(leaf)
                recorder.unfrozen.add(leaf)
    return NotImplemented


def depends_on_trained(recorder: Recorder, node: Node) -> bool:
    graphs, pending = recorder.graphs, [node]
    seen = set()
    while recorder.grad and graphs.requiring_grad and pending:
        node = pending.pop()
        if node in graphs.differentiable and node not in seen:
            if node in graphs.requiring_grad:
                return True
            seen.add(node)
            pending += reversed(node.all_input_nodes)
    return False


def call_hooked_module(
    recorder: Recorder, call: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any
) -> Any:
    """Calls a module that has backward hooks, which torch would hang on autograd's nodes."""
    with patches.without_backward_hooks(module):
        outputs = call(module, *args, **kwargs)
    name = f"the backward hook of {recorder.weights.path(module) or type(module).__name__}"
    return marked(recorder, outputs, outputs, name)
