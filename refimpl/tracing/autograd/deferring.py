"""A backward pass that no body can hold, as it branches on gradients or changes Python's state.

Under `compile` it waits for its gradients, and is then traced as any other code is: by `engine.py`
if the model differentiates itself, and otherwise as a compiled function of its own. Elsewhere, a
gradient that reaches it is refused.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import isbuiltin
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor

from refimpl._torch_compat import Args, patches, pytree
from refimpl.errors import TraceError
from refimpl.tracing.recording.derivative_ops import tap
from refimpl.tracing.recording.opaque import opaque_backward
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.tape import Backward, Deferred
from refimpl.tracing.side_effects.objects import Itself, Packer, Parts


def deferred(
    recorder: Recorder,
    values: Sequence[Tensor],
    inputs: Sequence[Tensor],
    backward: Backward,
    reason: str,
    only_observes: bool,
    later: Sequence[Tensor] = (),
) -> list[Tensor]:
    """`values`, and then `later` ones, whose gradients it is given too but can't change."""
    graphs, guide, what = recorder.graphs, recorder.sizes.guide, f"{backward.name}, {reason}"
    if not recorder.knows_flags or graphs.body is not graphs.root or guide.checkpoints:
        with recorder.calling(backward.name):
            return [*refused(values, inputs, what), *later]
    guide.before_differentiating()
    with recorder.calling(backward.name):
        taps = [tap(x if only_observes else x.detach(), list(inputs), what) for x in values]
        taps += [tap(x, [], what) for x in later]
        # Of their own, as the model may write to the others.
        own = [x.clone() for x in ([] if only_observes else inputs)]
    nodes = recorder.nodes(taps)
    kept = list(map(recorder.aliases.tensor, nodes))
    recorder.tape.deferred[nodes[0]] = Deferred(backward, recorder.origin().source, kept, own)
    return taps


def refused(values: Sequence[Tensor], inputs: Sequence[Tensor], what: str) -> list[Tensor]:
    return [opaque_backward(x.detach(), inputs, what) for x in values]


def waiting(recorder: Recorder) -> list[Deferred]:
    """Those that a gradient from outside the call may reach."""
    tape = recorder.tape
    return [each for node, each in tape.in_backward_order() if node not in tape.freed]


def with_deferred(outputs: object, passes: Sequence[Deferred], packer: Packer) -> Parts:
    """Stands for `outputs`, and hands each pass, with this call's tensors, to the call's node."""
    runs = [packed_callable(packer, each.backward.run) for each in passes]
    tensors = [(list(each.taps), list(each.inputs)) for each in passes]
    names = tuple((each.backward.name, each.place) for each in passes)
    return Parts([outputs, runs, tensors], _HandOver(names))


def packed_callable(packer: Packer, function: Callable[..., object]) -> Parts:
    """Its tensors lose their history, which would keep the node that holds them alive."""
    try:
        with patches.swapped((packer, "whole"), partial(_callable, packer)):
            leaves, spec = pytree.tree_flatten(packer.pack(function))
    except TraceError as error:
        return Parts([], Itself(partial(_raise, error)))
    return Parts(
        leaves, lambda now: spec.unflatten(pytree.tree_map_only(Tensor, Tensor.detach, now))
    )


def _raise(error: Exception, *_: object) -> None:
    raise TraceError(*error.args)


def _callable(
    packer: Packer, original: Callable[[Callable[..., object]], Parts], value: Any
) -> Parts:
    """A hook is often a closure that each call makes anew."""
    make: Callable[..., Any]
    if type(value) is CellType:
        make, parts = CellType, [value.cell_contents]
    elif isinstance(getattr(value, "__self__", None), list | dict | deque | set):
        make, parts = getattr, [value.__self__, value.__name__]
    elif type(value) is MethodType:
        make, parts = MethodType, [value.__func__, value.__self__]
    elif type(value) is partial:
        make, parts = _partial, [value.func, value.args, value.keywords]
    elif type(value) is FunctionType:
        make = partial(_function, value.__code__, value.__globals__)
        parts = [value.__defaults__, value.__kwdefaults__, value.__closure__]
    else:
        return Parts([], Itself(value)) if isbuiltin(value) else original(value)
    return Parts(list(map(packer.pack, parts)), lambda values: make(*values))


def _partial(function: Callable[..., Any], args: Args, keywords: Any) -> Callable[..., object]:
    return partial(function, *args, **keywords)


def _function(code: CodeType, names: Any, defaults: Any, keywords: Any, cells: Any) -> object:
    function = FunctionType(code, names, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function


@dataclass(frozen=True)
class _HandOver:
    names: tuple[tuple[str, str], ...]

    def __call__(self, values: Any) -> object:
        outputs, runs, tensors = values
        for (name, place), run, (taps, inputs) in zip(self.names, runs, tensors, strict=True):
            if (node := taps[0].grad_fn) is not None:
                node.defer(Deferred(Backward(name, run), place, taps, inputs))
        return outputs
