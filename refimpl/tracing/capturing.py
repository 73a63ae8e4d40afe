"""Runs a model once under the recorder, from its arguments to its program."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from refimpl._torch_compat import OpOverload, pytree
from refimpl.decomps import decomposition_table
from refimpl.decomps.registry import Rule
from refimpl.errors import TraceError
from refimpl.tracing import mutation, program, scope
from refimpl.tracing.effects import Change
from refimpl.tracing.fakes import SYMBOLIC
from refimpl.tracing.inputs import CONSTANTS, Inputs
from refimpl.tracing.origin import origin_of
from refimpl.tracing.recorder import Recorder
from refimpl.tracing.sizes import Sizes
from refimpl.tracing.state import State, Weights


@dataclass(frozen=True)
class Capture:
    """A program, the real tensor behind each of its state placeholders, and the modules it met."""

    program: ExportedProgram
    state: dict[str, State]
    modules: tuple[nn.Module, ...]


def capture(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    decompositions: Mapping[OpOverload, Rule] | None = None,
    grad: bool = True,
    shape_env: Sizes | None = None,
) -> Capture:
    """Traces `model`. With `grad=False` it runs under `no_grad`, and no `detach` is added."""
    _check_arguments(model, args, kwargs, decompositions)
    table = decomposition_table() if decompositions is None else decompositions
    with scope.alone():
        inputs = Inputs(model, tuple(args), dict(kwargs or {}), dynamic_shapes)
        weights = Weights(model)
        recorder = Recorder(table, shape_env or Sizes(), weights, grad)
        recorder.outermost = sys._getframe()
        inputs.add_to(recorder)
        try:
            with scope.recording(recorder):
                leaves, spec = pytree.tree_flatten(_run(recorder, model, inputs))
                for change in list(weights.snapshot.changes()):
                    _settle(recorder, change)
                results = [_result(recorder, leaf) for leaf in leaves]
                written = program.mutations(recorder, inputs)
        finally:
            weights.snapshot.restore()
        exported, state = program.export(recorder, inputs, written, results, spec)
    return Capture(exported, state, tuple(weights.modules.values()))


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
    try:
        return recorder.sizes.run(lambda: model(*args, **kwargs))
    except Exception as error:
        # torch's argument parser swaps the error of an int that it couldn't read for its own.
        undecided = recorder.sizes.undecided
        if undecided is not None and not isinstance(error, TraceError):
            raise undecided from None
        raise


def _result(recorder: Recorder, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return recorder.graphs.local(recorder.aliases.node(leaf))
    if isinstance(leaf, (*SYMBOLIC, *CONSTANTS)):
        return recorder.graphs.operand(leaf)
    raise TraceError(
        f"the model returns a {type(leaf).__name__}, which torch can't take apart into tensors. "
        "Return its tensors, or register it with torch.export.register_dataclass or "
        "torch.utils._pytree.register_pytree_node."
    )


def _settle(recorder: Recorder, change: Change) -> None:
    """Turns a change to the model into part of the graph, or refuses it."""
    old, new = change.old, change.new
    if change.owner is not None and change.is_recomputed_by_hook:
        return
    if isinstance(old, Tensor) and isinstance(new, Tensor) and change.owner is not None:
        if not isinstance(old, nn.Parameter) and _same_type(old, new):
            mutation.store(recorder, old, new.detach())
            return
    origin = recorder.weights.assignments.get((id(change.owner), change.attribute))
    tensors = [leaf for leaf in pytree.tree_leaves(new) if recorder.fakes.is_our_fake(leaf)]
    if origin is None and tensors:
        node: Node = recorder.aliases.slot(tensors[0]).node
        origin = origin_of(node)
    what = "stores a tensor in" if tensors else "changes"
    raise TraceError(
        f"the model {what} {change.name}, and a graph can't repeat that on each call\n"
        + (f"  {origin.source}\n" if origin else "")
        + "Return the value instead, or keep it in a buffer (register_buffer) of a fixed shape."
    )


def _same_type(old: Tensor, new: Tensor) -> bool:
    return old.dtype == new.dtype and str(old.shape) == str(new.shape)
