"""Packs a recorded graph as a `torch.export.ExportedProgram`."""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import GraphModule, Node

from refimpl._torch_compat import address_of
from refimpl.errors import TraceError
from refimpl.tracing.inputs import Input, Inputs
from refimpl.tracing.recording.graphs import finish
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.weights import StateTensor

_ARGUMENTS = {
    Tensor: TensorArgument,
    SymInt: SymIntArgument,
    SymFloat: SymFloatArgument,
    SymBool: SymBoolArgument,
}
_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Mutation(NamedTuple):
    """One that `outdates` its tensor fails a backward pass that saved the old value."""

    placeholder: Node
    value: Node
    outdates: bool


def mutations(recorder: Recorder, inputs: Inputs) -> list[Mutation]:
    """The weights and inputs that the model wrote to."""
    aliases, states = recorder.aliases, recorder.weights.states
    given = [
        Input(name, states[name].tensor, node=node, value=states[name].tensor, first=node)
        for name, node in recorder.weights.placeholders.items()
    ]
    given += [leaf for leaf in inputs.leaves if leaf.first is not None]
    now = {each: aliases.read(aliases.slot(each.value).root) for each in given}
    written = [each for each in given if now[each] is not each.first]
    spans = {each: span_of(each.example) for each in given} if written else {}
    for a, b in product(written, given):
        if a is not b and spans[a].start < spans[b].stop and spans[b].start < spans[a].stop:
            raise TraceError(
                f"{a.name} and {b.name} share memory, and the model writes to {a.name}. "
                "A graph's inputs are separate tensors: pass a clone, or take the view inside."
            )
    return [
        Mutation(x.node, now[x], aliases.slot(x.value).root in recorder.outdated) for x in written
    ]


def span_of(x: Tensor) -> range:
    """The addresses from the first element of `x` to its last."""
    if x.is_meta or not (x.numel() and (start := address_of(x))):
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(start, start + (last + 1) * x.element_size())


def export(
    recorder: Recorder, inputs: Inputs, written: list[Mutation], results: list[Any], spec: Any
) -> tuple[ExportedProgram, dict[str, StateTensor]]:
    graph = recorder.graphs.root.graph
    states = _states(recorder, written, results)
    order = [*states, *(leaf.node for leaf in inputs.leaves)]
    written = sorted(written, key=lambda each: order.index(each.placeholder))
    for node in reversed(order):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    graph.output((*(each.value for each in written), *results))
    finish(graph)
    for node in [n for n in recorder.graphs.literals if not n.users]:
        graph.erase_node(node)
        del states[node]

    input_specs = [_input_spec(node, state) for node, state in states.items()]
    input_specs += [InputSpec(InputKind.USER_INPUT, _argument(x.node), None) for x in inputs.leaves]
    output_specs = [_mutation_spec(node, value, states.get(node)) for node, value, _ in written]
    output_specs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(x), None) for x in results]

    stored = {s.name: s.tensor for s in states.values()}
    saved = {s.target for s in input_specs if s.kind is InputKind.PARAMETER or s.persistent}
    signature = ModuleCallSignature([], [], inputs.spec, spec, inputs.names)
    paths = sorted(set(recorder.weights.paths()) - {""})
    # The graph's checks already hold what these would tell `ExportedProgram.module()`.
    recorder.sizes.guards.clear()
    program = ExportedProgram(
        root=GraphModule(recorder.graphs.root.children, graph),
        graph=graph,
        graph_signature=ExportGraphSignature(input_specs, output_specs),
        state_dict={name: tensor for name, tensor in stored.items() if name in saved},
        range_constraints=_ranges(recorder, inputs),
        module_call_graph=[ModuleCallEntry("", signature), *map(ModuleCallEntry, paths)],
        example_inputs=inputs.examples,
        constants={name: tensor for name, tensor in stored.items() if name not in saved},
    )
    return program, {node.name: state for node, state in states.items()}


def _states(
    recorder: Recorder, written: list[Mutation], results: list[object]
) -> dict[Node, StateTensor]:
    """Every parameter and buffer, used or not, then the other tensors that were used."""
    weights, graphs = recorder.weights, recorder.graphs
    states = {
        weights.placeholder(name, graphs): state
        for name, state in weights.states.items()
        if name in weights.placeholders or (state.owner is not None and state.kind in _KINDS[:2])
    }
    for index, (node, value) in enumerate(graphs.literals.items()):
        states[node] = StateTensor(value, name=f"lifted_tensor_{index}")
    mutated = {each.placeholder for each in written}
    for node in mutated & states.keys():
        states[node] = states[node].as_mutable()
    return dict(sorted(states.items(), key=lambda item: _KINDS.index(item[1].kind)))


def _input_spec(node: Node, state: StateTensor) -> InputSpec:
    persistent = state.persistent if state.kind is InputKind.BUFFER else None
    return InputSpec(state.kind, TensorArgument(node.name), state.name, persistent)


def _mutation_spec(node: Node, value: Node, state: StateTensor | None) -> OutputSpec:
    if state is None:
        return OutputSpec(OutputKind.USER_INPUT_MUTATION, TensorArgument(value.name), node.name)
    parameter = state.kind is InputKind.PARAMETER
    kind = OutputKind.PARAMETER_MUTATION if parameter else OutputKind.BUFFER_MUTATION
    return OutputSpec(kind, TensorArgument(value.name), state.name)


def _argument(value: Any) -> Any:
    if not isinstance(value, Node):
        return ConstantArgument("", value)
    val = value.meta["val"]
    kinds = [kind for base, kind in _ARGUMENTS.items() if isinstance(val, base)]
    return kinds[0](value.name) if kinds else ConstantArgument(value.name, val)


def _ranges(recorder: Recorder, inputs: Inputs) -> dict[Any, Any]:
    sizes = recorder.sizes
    ranges = {s: bounds for s, bounds in sizes.var_to_range.items() if recorder.graphs.made(s)}
    for val in (leaf.node.meta["val"] for leaf in inputs.leaves):
        for size in val.shape if isinstance(val, torch.Tensor) else ():
            if isinstance(size, SymInt) and not size.node.expr.is_number:
                ranges[size.node.expr] = sizes.bound_sympy(size.node.expr)
    return ranges
