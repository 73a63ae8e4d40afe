"""Hooks on tensors and on modules. Each becomes a node between some tensors and all their uses."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.hooks import RemovableHandle

from refimpl._torch_compat import patches
from refimpl.tracing.autograd.bodies import (
    Backward,
    Body,
    Gradients,
    Untraceable,
    refused,
    with_backward,
)
from refimpl.tracing.calls.gradients import is_trained, leaf_node, may_get_gradient
from refimpl.tracing.recording.derivative_ops import derivatives
from refimpl.tracing.recording.graphs import ancestors
from refimpl.tracing.recording.opaque import marked
from refimpl.tracing.recording.recorder import Recorder

Hook = Callable[..., Any]


def register_hook(recorder: Recorder, x: Tensor, hook: Hook) -> RemovableHandle:
    if not is_trained(recorder, x):
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    recorder.sizes.guide.before_differentiating()
    node = leaf_node(recorder, x)
    if node.graph is not recorder.graphs.body.graph:
        raise recorder.refusal(
            "a hook is put, inside a branch or a loop, on a tensor from outside",
            "Register it outside, or on a tensor that the body makes.",
        )
    hooked = recorder.hooks.setdefault(node, _TensorHooks(recorder, node))
    assert isinstance(hooked, _TensorHooks)
    handle = RemovableHandle(hooked.hooks)
    hooked.hooks[handle.id] = hook
    return handle


class _TensorHooks:
    """Attached late, as a hook may be removed, or may name a variable that isn't set yet."""

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self.hooks: OrderedDict[int, Hook] = OrderedDict()
        self._recorder, self._node, self._source = recorder, node, recorder.source()
        self._attached: tuple[list[Hook], Node] | None = None

    def __call__(self, is_last: bool) -> Node:
        recorder, node, hooks = self._recorder, self._node, list(self.hooks.values())
        if self._attached is not None and self._attached[0] == hooks:
            _redirect(recorder, [node], [self._attached[1]], after=self._attached[1])
        elif (hooks or (self._attached and not is_last)) and self._was_passed():
            with recorder.as_if_at(self._source):
                raise recorder.refusal(
                    "a tensor's hooks change after a gradient has passed through it",
                    "Register them before the first gradient, and remove them after the last.",
                )
        elif hooks and _uses(recorder, node):
            name = getattr(hooks[0], "__name__", type(hooks[0]).__name__)
            backward = Backward(f"the tensor hook {name}", self._run, hooks)
            with recorder.as_if_at(self._source):
                self._attached = hooks, _interpose(recorder, [node], backward)[0]
        return self._attached[1] if self._attached else node

    def _was_passed(self) -> bool:
        taken: Any = self._node.graph.find_nodes(op="call_function", target=derivatives)
        return self._node in self._recorder.graphs.edges.reached_from(
            output for node in taken for output in node.args[0]
        )

    def _run(self, gradients: Sequence[Tensor], values: Sequence[Tensor]) -> Gradients:
        (gradient,) = gradients
        for hook in list(self.hooks.values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return [gradient]


class ModuleHooks:
    """Stands for torch's `BackwardHook`, which a module's call gives its arguments and results."""

    def __init__(
        self, recorder: Recorder, module: nn.Module, hooks: list[Hook], pre_hooks: list[Hook]
    ) -> None:
        self._recorder, self._module = recorder, module
        self._hooks, self._pre_hooks = hooks, pre_hooks
        self._name = f"the backward hook of {_name_of(recorder, module)}"

    def setup_input_hook(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        recorder = self._recorder
        self._count, self._places = len(args), self._with_gradient(args) if self._hooks else []
        # Of their own, so that the hook sees no gradient from the arguments' other uses.
        own = {place: torch.ops.aten.alias(args[place]) for place in self._places}
        self._inputs = [recorder.graphs.local(recorder.aliases.node(x)) for x in own.values()]
        return tuple(own.get(place, x) for place, x in enumerate(args))

    def setup_output_hook(self, result: Any) -> Any:
        outputs = list(result) if isinstance(result, tuple) else [result]
        if not (places := self._with_gradient(outputs)):
            return result
        values = [outputs[place] for place in places]
        if self._inputs:
            values = self._hook_inputs(values, places, len(outputs))

        def run(gradients: Sequence[Tensor], _: object) -> Gradients:
            found = _spread(gradients, places, len(outputs))
            for hook in self._pre_hooks:
                found = _replaced(found, hook(self._module, found))
            for hook in () if self._inputs else self._hooks:
                if any(
                    x is not None for x in hook(self._module, (None,) * self._count, found) or ()
                ):
                    raise RuntimeError("it returns gradients, though no input requires one")
            return [found[place] for place in places]

        if self._pre_hooks or not self._inputs:
            backward = Backward(self._name, run, [*self._hooks, *self._pre_hooks])
            values = with_backward(self._recorder, values, values, backward)
        for place, value in zip(places, values, strict=True):
            outputs[place] = value
        if not isinstance(result, tuple):
            return outputs[0]
        return tuple(outputs) if type(result) is tuple else type(result)(*outputs)

    def _with_gradient(self, values: Sequence[Any]) -> list[int]:
        return [place for place, x in enumerate(values) if may_get_gradient(self._recorder, x)]

    def _hook_inputs(self, outputs: list[Tensor], places: list[int], count: int) -> list[Tensor]:
        """Zeros that are taken from the outputs carry their gradients back to the inputs' node."""
        recorder, own = self._recorder, len(self._inputs)

        def run(gradients: Sequence[Tensor], _: object) -> Gradients:
            found = _spread(gradients[:own], self._places, self._count)
            for hook in self._hooks:
                given = hook(self._module, found, _spread(gradients[own:], places, count))
                found = _replaced(found, given)
            return [found[place] for place in self._places]

        backward = Backward(self._name, run, self._hooks)
        carriers = _interpose(recorder, self._inputs, backward, outputs)[own:]
        return [
            x if carrier is None else x + recorder.aliases.tensor(carrier)
            for x, carrier in zip(outputs, carriers, strict=True)
        ]


def call_with_old_hooks(
    recorder: Recorder, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    """Torch hangs these on the module's last op, so what they are given depends on its kernel."""
    with patches.without_backward_hooks(module):
        outputs = call(module, *args, **kwargs)
    what = (
        f"the backward hook of {_name_of(recorder, module)}, which comes from "
        "register_backward_hook: use register_full_backward_hook"
    )
    return marked(recorder, outputs, outputs, what)


def _name_of(recorder: Recorder, module: nn.Module) -> str:
    return recorder.weights.path(module) or type(module).__name__


def _spread(gradients: Gradients, places: Sequence[int], count: int) -> tuple[Tensor | None, ...]:
    return tuple(map(dict(zip(places, gradients, strict=True)).get, range(count)))


def _replaced(old: tuple[Any, ...], new: Any) -> tuple[Any, ...]:
    if new is not None and len(new) != len(old):
        raise RuntimeError(f"it returns {len(new)} gradients in place of {len(old)}")
    return old if new is None else tuple(new)


def _interpose(
    recorder: Recorder, nodes: list[Node], backward: Backward, later: Sequence[Tensor] = ()
) -> list[Any]:
    """Puts `backward` between `nodes` and their uses so far, and gives the nodes after it.

    It also gets the gradient of zeros like each of the `later` tensors. Their nodes follow, with
    None for those whose gradient it doesn't use.
    """
    graph, inputs = nodes[0].graph, list(map(recorder.aliases.tensor, nodes))
    last = next(x for x in reversed(graph.nodes) if x.op != "output")
    try:
        body = Body(recorder, [*inputs, *later], inputs, backward)
        zeros = [
            torch.full(x.shape, -0.0, dtype=x.dtype, device=x.device) if body.reads(place) else None
            for place, x in enumerate(later, len(inputs))
        ]
        new = recorder.nodes(body.attached([*inputs, *zeros]))
        if not _redirect(recorder, nodes, new[: len(nodes)], before=last):
            raise Untraceable("whose backward pass reads what is computed from its own tensor")
    except Untraceable as error:
        new = recorder.nodes(refused(recorder, inputs, inputs, f"{backward.name}, {error}"))
        _redirect(recorder, nodes, new, before=last)
        new += [None] * len(later)
    return new


def _uses(recorder: Recorder, node: Node) -> list[Node]:
    """Those that pass it a gradient. A `derivatives` node that differentiates by it doesn't."""
    edges = recorder.graphs.edges
    return [
        user
        for user in node.users
        if user.op == "output"
        or (node in user.args[0] if user.target is derivatives else node in edges(user))
    ]


def _redirect(
    recorder: Recorder,
    old: Sequence[Node],
    new: Sequence[Node],
    before: Node | None = None,
    after: Node | None = None,
) -> bool:
    """Gives `new` the uses of `old` up to `before`, or from `after`, if none leads to `new`."""
    uses = {
        user
        for node in old
        for user in _uses(recorder, node)
        if (user.op == "output" or (user <= before if before else user > after))
    }
    if not uses:
        return True
    first = min(uses)
    moved = sorted(node for node in ancestors(new) if node >= first)
    if not uses.isdisjoint(moved) or any("unbacked_bindings" in node.meta for node in moved):
        return False
    for node in moved:
        first.prepend(node)
    for user in uses:
        for pair in zip(old, new, strict=True):
            user.replace_input_with(*pair)
    return True
