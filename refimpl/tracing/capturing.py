"""Runs a model under the recorder, from its arguments to its program."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refimpl._torch_compat import FakeTensorMode, OpOverload, patches
from refimpl.decomps import decomposition_table
from refimpl.decomps.registry import Rule
from refimpl.errors import TraceError
from refimpl.tracing import program, scope
from refimpl.tracing.autograd import finishing
from refimpl.tracing.autograd.outdated import defer_outdated
from refimpl.tracing.calls import quantisers
from refimpl.tracing.dynamic_shapes import DynamicShapes
from refimpl.tracing.inputs import Inputs
from refimpl.tracing.origin import is_library
from refimpl.tracing.recording.one_path import OnePath
from refimpl.tracing.recording.ops import OpRecorder
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.sizes import Sizes
from refimpl.tracing.recording.weights import StateTensor, Weights
from refimpl.tracing.side_effects.changes import SideEffects
from refimpl.tracing.state.heap import Heap
from refimpl.tracing.state.holders import holders_with_flags
from refimpl.tracing.state.usage import StateUsage, Variables
from refimpl.tracing.stores import Stores


@dataclass(frozen=True)
class Capture:
    """A program, the real tensor behind each of its state placeholders, and the modules it met.

    `specialised` names the dimensions that `dynamic_shapes` wanted free, but the model fixed.
    `counters` has the place that each counter's placeholder stands for. A program that `stores`
    writes to Python objects, and one that `is_single` stores something that suits only one call.
    Autograd must learn of the writes to the `outdated` placeholders. The `unfrozen` ones have a
    gradient though they came without `requires_grad`.
    """

    program: ExportedProgram
    state: dict[str, StateTensor]
    modules: tuple[nn.Module, ...]
    specialised: tuple[str, ...] = ()
    counters: dict[str, str] = field(default_factory=dict)
    stores: bool = False
    is_single: bool = False
    outdated: frozenset[str] = frozenset()
    unfrozen: frozenset[str] = frozenset()


def capture(
    model: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: DynamicShapes = None,
    decompositions: Mapping[OpOverload, Rule] | None = None,
    grad: bool = True,
    shape_env: Sizes | None = None,
    usage: StateUsage | None = None,
    variables: Variables = Variables(),  # noqa: B008 (it is immutable)
) -> Capture:
    """Traces `model`. With `grad=False` it runs under `no_grad`, and no `detach` is added.

    With `usage`, the caller watches the state of the model and its `variables`, and repeats what
    it writes there: see `replay.unflatten`. The trace itself then leaves that state as it was.
    """
    _check_arguments(model, args, kwargs, decompositions)
    table = decomposition_table() if decompositions is None else decompositions
    sizes = shape_env or Sizes()

    def start(sizes: Sizes) -> SideEffects:
        inputs = Inputs(model, tuple(args), dict(kwargs or {}), dynamic_shapes)
        heap = _heap_of(model, inputs) if usage is None else usage.walk(model)
        heap.add(variables.objects)
        recorder = OpRecorder(table, sizes, Weights(model, heap), grad)
        sizes.guide = OnePath(recorder)
        if usage is None:
            return SideEffects(recorder, inputs)
        return Stores(recorder, inputs, usage, variables)

    with _alone():
        run = _once if usage is not None else partial(_until_settled, start)
        captured = copy_context().run(run, model, start(sizes))
    if shape_env is None:
        release(sizes)
    return captured


def release(sizes: Sizes) -> None:
    """Cuts the program loose from the trace, and so from the model. torch's passes may then run."""
    for name in vars(sizes).keys() - _shape_envs_own():
        delattr(sizes, name)
    sizes.__class__ = ShapeEnv  # type: ignore[assignment]


@cache
def _shape_envs_own() -> set[str]:
    return set(vars(ShapeEnv()))


@contextmanager
def _alone() -> Iterator[None]:
    """A trace turns inference mode off, but the model must find it as its caller has it."""

    def is_enabled(original: Callable[[], bool]) -> bool:
        return original() or not is_library(sys._getframe(2).f_code.co_filename)

    with ExitStack() as stack:
        is_on = torch.is_inference_mode_enabled()
        stack.enter_context(scope.alone())
        if is_on:
            stack.enter_context(patches.swapped(patches.IS_INFERENCE_MODE, is_enabled))
        yield


def _heap_of(model: Callable[..., object], inputs: Inputs) -> Heap:
    heap = Heap([("self", model)], lambda found: holders_with_flags(found.value))
    heap.add((x.name, x.example) for x in inputs.leaves if not isinstance(x.example, torch.Tensor))
    return heap


def _once(model: Callable[..., object], effects: SideEffects) -> Capture:
    try:
        return _capture(model, effects)
    finally:
        effects.take_back()


def _until_settled(
    start: Callable[[Sizes], SideEffects], model: Callable[..., object], effects: SideEffects
) -> Capture:
    """A plain value that the model sets may stay, if a second call computes the same."""
    try:
        first = _capture(model, effects)
        if effects.doubt is not None:
            again = start(Sizes(effects.recorder.sizes.drive))
            second = _once(model, again)
            if again.changes_itself or _code_of(first.program) != _code_of(second.program):
                raise effects.doubt
    except BaseException:
        effects.take_back()
        raise
    return first


def _capture(model: Callable[..., object], effects: SideEffects) -> Capture:
    recorder, inputs = effects.recorder, effects.inputs
    recorder.outermost = sys._getframe()
    inputs.add_to(recorder)
    with effects.reads, scope.recording(recorder):
        results, spec = effects.finish(_run(recorder, model, effects))
        written = program.mutations(recorder, inputs)
        written, results = finishing.with_last_gradients(recorder, written, results)
    # A frame would keep the variables of all its callers alive for as long as the program.
    recorder.outermost = None
    exported, state = program.export(recorder, inputs, written, results, spec)
    recorder.fakes.__class__ = FakeTensorMode  # type: ignore[assignment]
    fixed = tuple(name for name, size in inputs.dynamic if size.node.expr.is_number)
    modules = tuple(recorder.weights.modules.values())
    outdated = frozenset(each.placeholder.name for each in written if each.outdates)
    unfrozen = frozenset(node.name for node in recorder.unfrozen)
    of_effects = effects.counters, effects.changes_itself, effects.is_single
    return Capture(exported, state, modules, fixed, *of_effects, outdated, unfrozen)


def _check_arguments(model: object, args: object, kwargs: object, decompositions: object) -> None:
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be an nn.Module or a function, got {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (x,), got {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, got {type(kwargs).__name__}")
    if decompositions is not None and not (
        hasattr(decompositions, "items")
        and all(callable(op) and callable(rule) for op, rule in decompositions.items())
    ):
        raise TypeError("decompositions must map operators to functions, as decomposition_table()")


def _run(recorder: Recorder, model: Callable[..., object], effects: SideEffects) -> object:
    def call_model() -> object:
        args, kwargs = effects.begin()
        restated = quantisers.restated(recorder, repeats_stores=isinstance(effects, Stores))
        with effects.around_model(), restated:
            outputs = model(*args, **kwargs)
            defer_outdated(recorder, None)
            recorder.attach_hooks(is_last=True)
            return outputs

    call, drive = partial(recorder.refusals.despite_handlers, call_model), recorder.sizes.drive
    try:
        return call() if drive is None else drive(recorder, call)
    except Exception as error:
        # torch's argument parser swaps the error of an int that it couldn't read for its own.
        undecided = recorder.refusals.undecided
        if undecided is not None and not isinstance(error, TraceError):
            raise undecided from None
        raise


def _code_of(exported: ExportedProgram) -> list[str]:
    """Without the nodes' names, whose numbers also count the ops that only set the model up."""
    nodes = [node for module in exported.graph_module.modules() for node in module.graph.nodes]
    places = {node: f"%{place}" for place, node in enumerate(nodes)}
    calls = (node for node in nodes if node.op != "placeholder")
    code = [repr((x.target, map_arg((x.args, x.kwargs), places.get))) for x in calls]
    return code + [str(spec.target) for spec in exported.graph_signature.input_specs]
