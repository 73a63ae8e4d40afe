"""A custom `autograd.Function`, and a custom op's `register_autograd`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from refimpl._torch_compat import (
    Args,
    Kwargs,
    OpOverload,
    arguments_of,
    backward_of,
    is_once_differentiable,
    pytree,
    registered_backward,
)
from refimpl.tracing.autograd.bodies import BackwardBody, Untraceable, with_backward
from refimpl.tracing.calls.gradients import may_get_gradient
from refimpl.tracing.recording import mutation
from refimpl.tracing.recording.functional import by_name
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.tape import Backward, Gradients


class Context(FunctionCtx):
    """Stands for `ctx`. Torch's base class fills these attributes."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    materialize_grads = True

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad, self.metadata = tuple(needs_input_grad), dict[Any, Any]()

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(self.to_save)


def apply(
    recorder: Recorder,
    original: Callable[..., object],
    function: Any,
    *args: object,
    **kwargs: object,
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
    if not (places := _with_gradient(context, outputs)):
        return result
    written = backward_of(function)
    run = _prepared(recorder, written, context, outputs, needs)
    backward = Backward(function.__name__, run, is_once_differentiable(written))
    tracked = with_backward(recorder, [outputs[place] for place in places], inputs, backward)
    roots = [aliases.slot(x).root for x in args if isinstance(x, Tensor)]
    for place, new in zip(places, tracked, strict=True):
        old = outputs[place]
        if any(old is x for x in context.dirty_tensors):
            mutation.store(recorder, old, new)
            continue
        if aliases.slot(old).root in roots:
            aliases.rebind(new, old, aliases.node(new))
        outputs[place] = new
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def custom_op(
    recorder: Recorder, op: OpOverload, args: Args, kwargs: Kwargs, result: object
) -> object:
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

    def flat(context: Context, *gradients: Tensor | None) -> tuple[object, ...]:
        nested = pytree.tree_unflatten(gradients, of_outputs)
        found = backward(context, *(nested if isinstance(result, tuple) else [nested]))
        found = (*(found if isinstance(found, tuple) else [found]), *[None] * len(positional))
        lists = (x if isinstance(x, list) else [x] * n for x, n in zip(found, widths, strict=False))
        return tuple(x for each in lists for x in each)

    widths = [child.num_leaves for child in spec.children()]
    places, run = (
        _with_gradient(context, outputs),
        _prepared(recorder, flat, context, outputs, needs),
    )
    values = [outputs[place] for place in places]
    inputs = [x for x, need in zip(leaves, needs, strict=True) if need]
    try:
        body = BackwardBody(recorder, values, inputs, Backward(op.name(), run))
    except Untraceable:
        return result
    used = (node.target for node in body.subgraph.body.graph.nodes)
    foreign = {x for x in used if getattr(x, "namespace", "aten") not in ("aten", "refimpl")}
    if not (places and foreign <= set(getattr(recorder.table, "kept", ()))):
        return result
    for place, new in zip(places, body.attached(values), strict=True):
        outputs[place] = new
    return pytree.tree_unflatten(outputs, of_outputs)


def _is_not_tensors(value: object) -> bool:
    return isinstance(value, list) and not any(isinstance(x, Tensor) for x in value)


def _with_gradient(context: Context, outputs: Sequence[object]) -> list[int]:
    return [
        place
        for place, x in enumerate(outputs)
        if carries_gradient(x) and not any(x is y for y in context.non_differentiable)
    ]


def _prepared(
    recorder: Recorder,
    backward: Callable[..., object],
    context: Context,
    outputs: Sequence[object],
    needs: Sequence[bool],
) -> Callable[..., Gradients]:
    """`Backward.run`. A saved output is named by its place, and so has the node's own gradient."""
    places, aliases = _with_gradient(context, outputs), recorder.aliases
    results = {id(outputs[place]): index for index, place in enumerate(places)}

    def saved(x: Tensor) -> tuple[Tensor | int, bool]:
        """With whether only the backward pass holds it, which may then write to it."""
        if id(x) in results:
            return results[id(x)], True
        is_input = aliases.is_given(x) or aliases.node(x) in recorder.graphs.differentiable
        return (x if aliases.is_given(x) else aliases.tensor(aliases.node(x))), not is_input

    attributes = {k: x for k, x in vars(context).items() if k not in vars(Context)}
    kept = [(None, False) if x is None else saved(x) for x in context.to_save]
    fills = context.materialize_grads
    blanks = [x if fills and isinstance(x, Tensor) else None for x in outputs]
    slots = [places.index(place) if place in places else x for place, x in enumerate(blanks)]
    return partial(_run, backward, attributes, kept, slots, list(needs))


def _run(
    backward: Callable[..., Any],
    attributes: dict[str, object],
    kept: Sequence[tuple[Any, bool]],
    slots: Sequence[Tensor | int | None],
    needs: Sequence[bool],
    gradients: Sequence[Tensor],
    values: Sequence[Tensor],
) -> Gradients:
    """For each output, `slots` has its gradient's place, or a tensor for zeros like it, or None."""
    context = Context(())
    vars(context).update(attributes)
    saved = ((values[x] if isinstance(x, int) else x, is_own) for x, is_own in kept)
    context.to_save = tuple(x.clone() if is_own else x for x, is_own in saved)
    given = (
        gradients[x] if isinstance(x, int) else None if x is None else torch.zeros_like(x)
        for x in slots
    )
    found = backward(context, *given)
    found = list(found) if isinstance(found, tuple) else [found]
    if len(found) < len(needs) or any(x is not None for x in found[len(needs) :]):
        raise RuntimeError(f"it returns {len(found)} gradients for {len(needs)} inputs")
    return [x for x, need in zip(found, needs, strict=False) if need]
