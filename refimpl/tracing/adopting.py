"""Brings a program that `torch.export` made to the form that `trace` gives."""

from collections.abc import Mapping

import torch
from torch import SymInt, Tensor
from torch.export import Dim, ExportedProgram

from refimpl._torch_compat import OpOverload, drop_forward_pre_hooks, int_oo, pytree
from refimpl.decomps.registry import Rule
from refimpl.tracing.capturing import capture
from refimpl.tracing.inputs import LeafDims
from refimpl.tracing.recording.fakes import FakeValue


def adopt(
    program: ExportedProgram, decompositions: Mapping[OpOverload, Rule] | None = None
) -> ExportedProgram:
    """Traces `program` again. Its nodes keep their source lines, and its weights their names."""
    placeholders = program.graph.find_nodes(op="placeholder")
    vals = [
        node.meta["val"]
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind.name == "USER_INPUT"
    ]
    named: dict[object, object] = {}
    shapes = LeafDims(
        [_dim(program, size, named) for size in val.shape]
        if isinstance(val, Tensor)
        else (Dim.AUTO if isinstance(val, SymInt) else None)
        for val in vals
    )
    examples = [_example(program, val) for val in vals]
    args, kwargs = pytree.tree_unflatten(examples, program.call_spec.in_spec)
    module = program.module(check_guards=False)
    # Its hook would compare our symbols with the program's own.
    drop_forward_pre_hooks(module)
    return capture(
        module, args, kwargs, dynamic_shapes=shapes, decompositions=decompositions
    ).program


def _example(program: ExportedProgram, val: FakeValue) -> object:
    if isinstance(val, Tensor):
        sizes = [_example_size(program, size) for size in val.shape]
        return torch.empty(sizes, dtype=val.dtype, device=val.device)
    return _example_size(program, val) if isinstance(val, SymInt) else val


def _example_size(program: ExportedProgram, size: int | SymInt) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return size.node.hint
    expr, ranges = size.node.expr, program.range_constraints
    return int(expr.subs({symbol: max(ranges[symbol].lower, 2) for symbol in expr.free_symbols}))


def _dim(program: ExportedProgram, size: int | SymInt, dims: dict[object, object]) -> object:
    if isinstance(size, int) or size.node.expr.is_number:
        return None
    expr = size.node.expr
    if expr not in dims:
        bounds = program.range_constraints.get(expr) or size.node.shape_env.bound_sympy(expr)
        # Export writes 2 for a lower bound that it doesn't enforce.
        least = int(bounds.lower) if bounds.lower > 2 else 0
        most = None if bounds.upper == int_oo else int(bounds.upper)
        dims[expr] = Dim(f"dim{len(dims)}", min=least, max=most)
    return dims[expr]
