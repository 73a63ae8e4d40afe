"""Hooks on tensors and on modules. Each becomes a node between some tensors and all their uses."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.utils.hooks import RemovableHandle

from refimpl._torch_compat import Args, Kwargs, patches
from refimpl.tracing.autograd.bodies import BackwardBody, Untraceable, with_backward
from refimpl.tracing.autograd.deferring import deferred
from refimpl.tracing.calls.gradients import is_trained, leaf_node, may_get_gradient
from refimpl.tracing.recording.derivative_ops import derivatives
from refimpl.tracing.recording.graphs import ancestors, can_repeat
from refimpl.tracing.recording.opaque import marked
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.tape import Backward, Gradients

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
    hooked = recorder.tape.hooks.setdefault(node, TensorHooks(recorder, x, node))
    assert isinstance(hooked, TensorHooks)
    handle = RemovableHandle(hooked.hooks)
    hooked.hooks[handle.id] = hook
    return handle


class TensorHooks:
    """Attached late, as a hook may be removed, or may name a variable that isn't set yet."""

    def __init__(self, recorder: Recorder, tensor: Tensor, node: Node) -> None:
        self.tensor = tensor
        # On the caller's tensor they must see its uses outside the call too, so autograd gets them.
        self.are_callers = (
            recorder.knows_flags and node.op == "placeholder" and not recorder.graphs.body.parent
        )
        self.hooks: OrderedDict[int, Hook] = OrderedDict()
        self._recorder, self._node, self._source = recorder, node, recorder.source()
        self._attached: list[Hook] = []
        self._hooked = self._last = node

    def __call__(self, is_last: bool) -> Node:
        recorder, node, hooks = self._recorder, self._node, list(self.hooks.values())
        self.are_callers &= is_last
        if self.are_callers:
            return node
        with recorder.as_if_at(self._source):
            if hooks == self._attached:
                _redirect(recorder, [node], [self._hooked], lambda user: user > self._last)
            elif (hooks or not is_last) and self._was_passed():
                raise recorder.refusal(
                    "a tensor's hooks change after a gradient has passed through it",
                    "Register them before the first gradient, and remove them after the last.",
                )
            elif hooks:
                name = f"the tensor hook {getattr(hooks[0], '__name__', type(hooks[0]).__name__)}"
                backward = Backward(name, partial(_run_on_tensor, hooks))
                self._hooked = recorder.nodes(_interpose(recorder, [node], backward)[0])
                self._attached, self._last = hooks, _last_of(node.graph)
        return self._hooked

    def _was_passed(self) -> bool:
        taken: Any = self._node.graph.find_nodes(op="call_function", target=derivatives)
        return self._node in self._recorder.graphs.edges.reached_from(
            output for node in taken for output in node.args[0]
        )


def _run_on_tensor(hooks: Sequence[Hook], gradients: Sequence[Tensor], _: object) -> Gradients:
    (gradient,) = gradients
    for hook in hooks:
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

    def setup_input_hook(self, args: tuple[object, ...]) -> tuple[object, ...]:
        self._arguments = self._with_gradient(args) if self._hooks else [False] * len(args)
        # Of their own, so that the hook sees no gradient from the arguments' other uses.
        own = [torch.ops.aten.alias(x) for x in compress(args, self._arguments)]
        self._inputs = list(map(self._recorder.aliases.node, own))
        return _spread(own, self._arguments, args)

    def setup_output_hook(self, result: Any) -> object:
        outputs = result if isinstance(result, tuple) else (result,)
        if not any(chosen := self._with_gradient(outputs)):
            return result
        values, sides = list(compress(outputs, chosen)), (self._arguments, chosen)
        if self._inputs:
            backward = Backward(
                self._name, partial(_run_on_inputs, self._module, self._hooks, *sides)
            )
            values = _interpose(self._recorder, self._inputs, backward, values)[len(self._inputs) :]
        if self._pre_hooks or not self._inputs:
            hooks = self._pre_hooks, [] if self._inputs else self._hooks
            backward = Backward(self._name, partial(_run_on_outputs, self._module, *hooks, *sides))
            values = with_backward(self._recorder, values, values, backward)
        outputs = _spread(values, chosen, outputs)
        if not isinstance(result, tuple):
            return outputs[0]
        return outputs if type(result) is tuple else type(result)(*outputs)

    def _with_gradient(self, values: Sequence[object]) -> list[bool]:
        return [may_get_gradient(self._recorder, x) for x in values]


def _run_on_inputs(
    module: nn.Module,
    hooks: Sequence[Hook],
    arguments: Sequence[bool],
    outputs: Sequence[bool],
    gradients: Sequence[Tensor],
    _: object,
) -> Gradients:
    found, of_outputs = _spread(gradients, arguments), _spread(gradients[sum(arguments) :], outputs)
    for hook in hooks:
        found = _replaced(found, hook(module, found, of_outputs))
    return list(compress(found, arguments))


def _run_on_outputs(
    module: nn.Module,
    pre_hooks: Sequence[Hook],
    hooks: Sequence[Hook],
    arguments: Sequence[bool],
    outputs: Sequence[bool],
    gradients: Sequence[Tensor],
    _: object,
) -> Gradients:
    """`hooks` are those of a call in which no argument has a gradient."""
    found = _spread(gradients, outputs)
    for hook in pre_hooks:
        found = _replaced(found, hook(module, found))
    for hook in hooks:
        if any(x is not None for x in hook(module, _spread([], arguments), found) or ()):
            raise RuntimeError("it returns gradients, though no input requires one")
    return list(compress(found, outputs))


def call_with_old_hooks(
    recorder: Recorder, call: Callable[..., object], module: nn.Module, args: Args, kwargs: Kwargs
) -> object:
    """Torch hangs these on the module's last op, so what they are given depends on its kernel."""
    with patches.without_backward_hooks(module):
        outputs = call(module, *args, **kwargs)
    what = (
        f"the backward hook of {_name_of(recorder, module)}, which comes from "
        "register_backward_hook\n\nUse register_full_backward_hook."
    )
    return marked(recorder, outputs, outputs, what)


def _name_of(recorder: Recorder, module: nn.Module) -> str:
    return recorder.weights.path(module) or type(module).__name__


def _spread(
    values: Sequence[object], chosen: Sequence[bool], others: Sequence[object] | None = None
) -> tuple[Any, ...]:
    """`values` in the `chosen` places, and `others`, or None, in the rest."""
    rest, pairs = iter(values), zip(chosen, others or repeat(None), strict=False)
    return tuple(next(rest) if is_chosen else other for is_chosen, other in pairs)


def _replaced(old: tuple[Any, ...], new: Any) -> tuple[object, ...]:
    if new is not None and len(new) != len(old):
        raise RuntimeError(f"it returns {len(new)} gradients in place of {len(old)}")
    return old if new is None else tuple(new)


def _interpose(
    recorder: Recorder, nodes: list[Node], backward: Backward, later: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Puts `backward` between `nodes` and their uses so far, and gives the tensors after it.

    It also gets the gradients of the `later` tensors, whose replacements follow. Zeros that the
    node gives, and that are added to them, carry those back.
    """
    inputs, last = list(map(recorder.aliases.tensor, nodes)), _last_of(nodes[0].graph)

    def took_over(new: Sequence[Tensor]) -> bool:
        return _redirect(recorder, nodes, recorder.nodes(new[: len(nodes)]), last.__ge__)

    try:
        body = BackwardBody(recorder, [*inputs, *later], inputs, backward)
        zeros = [
            torch.full(x.shape, -0.0, dtype=x.dtype, device=x.device) if body.reads(place) else None
            for place, x in enumerate(later, len(inputs))
        ]
        if took_over(new := body.attached([*inputs, *zeros])):
            pairs = zip(later, new[len(nodes) :], strict=True)
            return new[: len(nodes)] + [x if zero is None else x + zero for x, zero in pairs]
        why = "whose backward pass reads what is computed from its own tensor", body.only_observes
    except Untraceable as error:
        why = str(error), error.only_observes
    took_over(new := deferred(recorder, inputs, inputs, backward, *why, later))
    return new


def _last_of(graph: Graph) -> Node:
    return next(node for node in reversed(graph.nodes) if node.op != "output")


def _uses(recorder: Recorder, node: Node) -> list[Node]:
    """Those that pass it a gradient. A `derivatives` node that differentiates by it doesn't."""
    edges = recorder.graphs.edges
    users: Any = node.users
    return [
        user
        for user in users
        if user.op == "output"
        or (node in user.args[0] if user.target is derivatives else node in edges(user))
    ]


def _redirect(
    recorder: Recorder, old: Sequence[Node], new: Sequence[Node], takes: Callable[[Node], bool]
) -> bool:
    """Gives `new` the uses of `old` that it `takes`, and the results, if it can come before them.

    It gets its own copy of whatever it reads that is computed from those uses.
    """
    uses = {
        user for node in old for user in _uses(recorder, node) if user.op == "output" or takes(user)
    }
    if not uses or list(old) == list(new):
        return True
    first = min(uses)
    moved = sorted(node for node in ancestors(new) if node >= first)
    repeated: set[Node] = set()
    for node in filter(takes, moved):
        if node in uses or not repeated.isdisjoint(node.all_input_nodes):
            repeated.add(node)
    if any("unbacked_bindings" in x.meta for x in moved) or not all(map(can_repeat, repeated)):
        return False
    copies: dict[Node, Node] = {}
    for node in moved:
        if node in repeated:
            with first.graph.inserting_before(first):
                copies[node] = recorder.graphs.repeated(node, lambda x: copies.get(x, x))
            continue
        first.prepend(node)
        for operand in copies.keys() & set(node.all_input_nodes):
            node.replace_input_with(operand, copies[operand])
    for user in uses:
        for pair in zip(old, new, strict=True):
            user.replace_input_with(*pair)
    return True
