"""A custom `autograd.Function`, and a custom op's `register_autograd`."""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from refimpl._torch_compat import (
    OpOverload,
    arguments_of,
    backward_of,
    is_once_differentiable,
    pytree,
    registered_backward,
)
from refimpl.tracing.autograd.bodies import Backward, Body, Gradients, Untraceable, with_backward
from refimpl.tracing.calls.gradients import may_get_gradient
from refimpl.tracing.recording import mutation
from refimpl.tracing.recording.functional import by_name
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.opaque import marked
from refimpl.tracing.recording.recorder import Recorder


class Context(FunctionCtx):
    """Stands for `ctx`. Torch's base class fills these attributes."""

    to_save: Sequence[Tensor | None] = ()
    dirty_tensors: Sequence[Tensor] = ()
    non_differentiable: Sequence[Tensor] = ()
    materialize_grads = True

    def __init__(self, needs_input_grad: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(self.to_save)


def apply(
    recorder: Recorder, original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any
) -> Any:
    needs = [may_get_gradient(recorder, x) for x in (*args, *kwargs.values())]
    if not any(needs):
        return original(*args, **kwargs)
    takes_context = function.setup_context is Function.setup_context
    if kwargs:
        given = inspect.signature(function.forward).bind(*[None] * takes_context, *args, **kwargs)
        given.apply_defaults()
        return apply(recorder, original, function, *given.args[takes_context:])
    aliases, context = recorder.aliases, Context(needs)
    inputs = [
        aliases.tensor(recorder.nodes(x)) for x, need in zip(args, needs, strict=True) if need
    ]
    with torch.no_grad():
        result = function.forward(*[context] * takes_context, *args)
        if not takes_context:
            function.setup_context(context, args, result)
    outputs = list(result) if isinstance(result, tuple) else [result]
    call = _Call(recorder, function.__name__, backward_of(function), context, outputs)
    if not call.places:
        return result
    tracked = with_backward(recorder, call.values, inputs, call.backward(needs))
    roots = [aliases.slot(x).root for x in args if isinstance(x, Tensor)]
    for place, new in zip(call.places, tracked, strict=True):
        old = outputs[place]
        if any(old is x for x in context.dirty_tensors):
            mutation.store(recorder, old, new)
            continue
        if aliases.slot(old).root in roots:
            aliases.rebind(new, old, aliases.node(new))
        outputs[place] = new
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def custom_op(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any, result: Any) -> Any:
    """`result`, with the op's registered backward pass if that can be traced and lowered.

    Otherwise it keeps the derivative of the lowering or the transcription that the op was given.
    """
    registered = registered_backward(op)
    if registered is None:
        return result
    given = {x.name: x.default_value for x in arguments_of(op)} | by_name(op, args, kwargs)
    positional = tuple(given[x.name] for x in arguments_of(op) if not x.kwarg_only)
    keywords = {x.name: given[x.name] for x in arguments_of(op) if x.kwarg_only}
    leaves, spec = pytree.tree_flatten(positional, _is_not_tensors)
    needs = [may_get_gradient(recorder, x) for x in leaves]
    if not any(needs):
        return result
    (setup, backward), context = registered, Context(pytree.tree_unflatten(needs, spec))
    outputs, of_outputs = pytree.tree_flatten(result)
    with torch.no_grad():
        if setup is not None:
            more = {"keyword_only_inputs": keywords} if keywords else {}
            setup(ctx=context, inputs=positional, output=result, **more)

    def flat(context: Context, *gradients: Tensor | None) -> tuple[Any, ...]:
        nested = pytree.tree_unflatten(gradients, of_outputs)
        found = backward(context, *(nested if isinstance(result, tuple) else [nested]))
        found = (*(found if isinstance(found, tuple) else [found]), *[None] * len(positional))
        lists = (x if isinstance(x, list) else [x] * n for x, n in zip(found, widths, strict=False))
        return tuple(x for each in lists for x in each)

    widths = [child.num_leaves for child in spec.children()]
    call = _Call(recorder, op.name(), flat, context, outputs)
    inputs = [x for x, need in zip(leaves, needs, strict=True) if need]
    try:
        body = Body(recorder, call.values, inputs, call.backward(needs))
    except Untraceable:
        return result
    used = (node.target for node in body.subgraph.body.graph.nodes)
    foreign = {x for x in used if getattr(x, "namespace", "aten") not in ("aten", "refimpl")}
    if not (call.places and foreign <= set(getattr(recorder.table, "kept", ()))):
        return result
    for place, new in zip(call.places, body.attached(call.values), strict=True):
        outputs[place] = new
    return pytree.tree_unflatten(outputs, of_outputs)


def _is_not_tensors(value: object) -> bool:
    return isinstance(value, list) and not any(isinstance(x, Tensor) for x in value)


class _Call:
    """A forward pass that has run. `places` are those of its outputs that have a gradient."""

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        backward: Callable[..., Any],
        context: Context,
        outputs: Sequence[Any],
    ) -> None:
        self._recorder, self._name, self._backward = recorder, name, backward
        self._context, self._outputs = context, list(outputs)
        self.places = [
            place
            for place, x in enumerate(outputs)
            if carries_gradient(x) and not any(x is y for y in context.non_differentiable)
        ]
        self.values = [outputs[place] for place in self.places]

    def backward(self, needs: Sequence[bool]) -> Backward:
        def run(gradients: Sequence[Tensor], values: Sequence[Tensor]) -> Gradients:
            found = self._backward(self._context_with(values), *self._for_each_output(gradients))
            found = list(found) if isinstance(found, tuple) else [found]
            if len(found) < len(needs) or any(x is not None for x in found[len(needs) :]):
                raise RuntimeError(f"it returns {len(found)} gradients for {len(needs)} inputs")
            found = [x for x, need in zip(found, needs, strict=False) if need]
            if is_once_differentiable(self._backward):
                what = f"the gradient of {self._name}, which is once_differentiable"
                return marked(self._recorder, found, gradients, what)
            return found

        return Backward(self._name, run, [self._backward, *vars(self._context).values()])

    def _context_with(self, values: Sequence[Tensor]) -> Context:
        """A saved output has the node's own gradient, which a second derivative passes through."""
        recorder, context = self._recorder, copy(self._context)
        results = {id(old): new for old, new in zip(self.values, values, strict=True)}

        def saved(x: Tensor) -> Tensor:
            if id(x) in results:
                return results[id(x)].clone()
            # What only the backward pass holds is its own to write to.
            is_own = recorder.aliases.node(x) not in recorder.graphs.differentiable
            return x.clone() if is_own and not recorder.aliases.is_given(x) else x

        context.to_save = [None if x is None else saved(x) for x in context.to_save]
        return context

    def _for_each_output(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        fills = self._context.materialize_grads
        given = dict(zip(self.places, gradients, strict=True))
        return [
            given[place] if place in given
            else torch.zeros_like(x) if fills and isinstance(x, Tensor)
            else None
            for place, x in enumerate(self._outputs)
        ]  # fmt: skip
