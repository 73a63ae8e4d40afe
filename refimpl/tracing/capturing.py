"""Runs a model under the recorder, from its arguments to its program."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refimpl._torch_compat import FakeTensorMode, OpOverload, pytree
from refimpl.decomps import decomposition_table
from refimpl.decomps.registry import Rule
from refimpl.errors import TraceError
from refimpl.tracing import mutation, objects, program, scope
from refimpl.tracing.aliases import Slot
from refimpl.tracing.arguments import Arguments
from refimpl.tracing.effects import Change, Snapshot
from refimpl.tracing.fakes import SYMBOLIC
from refimpl.tracing.inputs import Inputs
from refimpl.tracing.origin import is_library, origin_of
from refimpl.tracing.recorder import Recorder
from refimpl.tracing.sizes import Sizes
from refimpl.tracing.state import State, Weights


@dataclass(frozen=True)
class Capture:
    """A program, the real tensor behind each of its state placeholders, and the modules it met.

    `specialised` names the dimensions that `dynamic_shapes` wanted free, but the model fixed.
    """

    program: ExportedProgram
    state: dict[str, State]
    modules: tuple[nn.Module, ...]
    specialised: tuple[str, ...] = ()


def capture(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    decompositions: Mapping[OpOverload, Rule] | None = None,
    grad: bool = True,
    shape_env: Sizes | None = None,
    stores: bool = False,
    owners: Sequence[nn.Module] = (),
) -> Capture:
    """Traces `model`. With `grad=False` it runs under `no_grad`, and no `detach` is added.

    With `stores` it may change the objects that it is given, and set tensors as attributes of
    `owners`: see `arguments.unflatten`.
    """
    _check_arguments(model, args, kwargs, decompositions)
    table = decomposition_table() if decompositions is None else decompositions
    sizes = shape_env or Sizes()
    inputs = partial(Inputs, model, tuple(args), dict(kwargs or {}), dynamic_shapes)
    with scope.alone():
        weights = Weights(model)
        try:
            first, refusal = _capture(
                model, inputs(), Recorder(table, sizes, weights, grad), stores, owners
            )
            if refusal is not None:
                # The model set a plain Python value. If that only finished setting it up, a second
                # call sets nothing more and computes the same, and the value may stay.
                recorder = Recorder(table, sizes.again(), Weights(model), grad)
                second, changed_again = _capture(model, inputs(), recorder, stores, owners)
                if changed_again or _code(first.program) != _code(second.program):
                    raise refusal
        except BaseException:
            weights.snapshot.restore()
            raise
    if shape_env is None:
        # The program outlives the trace, and torch's own passes may work on it.
        del sizes.recorder
        sizes.__class__ = ShapeEnv  # type: ignore[assignment]
    return first


def _capture(
    model: Any, inputs: Inputs, recorder: Recorder, stores: bool, owners: Sequence[nn.Module]
) -> tuple[Capture, TraceError | None]:
    """Also returns the error for a Python value that the model set, which is left in place."""
    recorder.outermost = sys._getframe()
    weights = recorder.weights
    inputs.add_to(recorder)
    arguments = Arguments([leaf.example for leaf in inputs.leaves] if stores else [], owners)
    with scope.recording(recorder):
        outputs = _run(recorder, model, inputs)
        arguments.claim(weights.snapshot)
        leaves, spec = objects.flatten(outputs, weights.snapshot.holds, arguments)
        changes = list(weights.snapshot.changes())
        updates = [change for change in changes if _replaces_buffer(change)]
        # Rebinding a buffer leaves its old tensor as it was, but the graph will write over it.
        doomed = [recorder.aliases.slot(change.old) for change in updates]
        results = [_result(recorder, leaf, doomed) for leaf in leaves]
        for change, value in [(change, change.new.detach().clone()) for change in updates]:
            mutation.store(recorder, change.old, value)
            change.undo()
        refusals = [_refusal(recorder, c) for c in changes if not _replaces_buffer(c)]
        written = program.mutations(recorder, inputs)
    # A frame would keep the variables of all its callers alive for as long as the program.
    recorder.outermost = None
    exported, state = program.export(recorder, inputs, written, results, spec)
    recorder.fakes.__class__ = FakeTensorMode  # type: ignore[assignment]
    fixed = tuple(name for name, size in inputs.dynamic if size.node.expr.is_number)
    captured = Capture(exported, state, tuple(weights.modules.values()), fixed)
    return captured, next(filter(None, refusals), None)


def _check_arguments(model: Any, args: Any, kwargs: Any, decompositions: Any) -> None:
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


def _run(recorder: Recorder, model: Any, inputs: Inputs) -> Any:
    args, kwargs = inputs.for_model()
    containers = Snapshot()
    for name, argument in zip(inputs.names, (*args, *kwargs.values()), strict=True):
        if type(argument) in (list, dict):
            containers.watch(name, argument)
    for leaf in inputs.leaves:
        recorder.weights.snapshot.watch(leaf.name, leaf.example)
    try:
        outputs = recorder.sizes.run(lambda: model(*args, **kwargs))
    except Exception as error:
        # torch's argument parser swaps the error of an int that it couldn't read for its own.
        undecided = recorder.sizes.undecided
        if undecided is not None and not isinstance(error, TraceError):
            raise undecided from None
        raise
    if (undecided := recorder.sizes.undecided) is not None and _caught_by_model(undecided):
        raise undecided
    _check_containers(recorder, containers, outputs)
    return outputs


def _caught_by_model(error: Exception) -> bool:
    """If so, the model went on down a path that eager wouldn't have taken."""
    catcher = error.__traceback__
    return catcher is not None and not is_library(catcher.tb_frame.f_code.co_filename)


def _check_containers(recorder: Recorder, containers: Snapshot, outputs: Any) -> None:
    """The model gets copies of its lists and dicts, so what it adds must come back as a result."""
    returned = {id(leaf) for leaf in pytree.tree_leaves(outputs)}
    for change in containers.changes():
        tensors = filter(recorder.fakes.is_our_fake, change.leaves())
        if any(
            id(x) not in returned and recorder.aliases.node(x).op != "placeholder" for x in tensors
        ):
            _refusal(recorder, change)


def _result(recorder: Recorder, leaf: Any, doomed: list[Slot]) -> Any:
    if isinstance(leaf, Tensor):
        leaf = leaf.clone() if recorder.aliases.slot(leaf).root in doomed else leaf
        return recorder.graphs.local(recorder.aliases.node(leaf))
    return recorder.graphs.operand(leaf)


def _refusal(recorder: Recorder, change: Change) -> TraceError | None:
    """The error for a change to the model, raised at once if the change holds traced values."""
    if change.is_recomputed_by_hook:
        change.undo()
        return None
    origin = recorder.weights.assignments.get((id(change.owner), change.key))
    tensors = [leaf for leaf in change.leaves() if recorder.fakes.is_our_fake(leaf)]
    if origin is None and tensors:
        origin = origin_of(recorder.aliases.slot(tensors[0]).node)
    what = "stores a tensor in" if tensors else "changes"
    refusal = TraceError(
        f"the model {what} {change.name}, and a graph can't repeat that on each call\n"
        + (f"  {origin.source}\n" if origin else "")
        + "Return the value instead, or keep it in a buffer (register_buffer) of a fixed shape."
    )
    if tensors or any(isinstance(leaf, SYMBOLIC) for leaf in change.leaves()):
        raise refusal
    # A tally outside the model counts traces, as it would under `jax.jit`.
    return None if change.outside else refusal


def _replaces_buffer(change: Change) -> bool:
    """Whether this is `self.total = self.total + x`, which the graph can do in place."""
    old, new = change.old, change.new
    if change.owner is None or change.is_recomputed_by_hook:
        return False
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or isinstance(old, nn.Parameter):
        return False
    return old.dtype == new.dtype and str(old.shape) == str(new.shape)


def _code(exported: ExportedProgram) -> list[str]:
    return [module.code for module in exported.graph_module.modules()]
