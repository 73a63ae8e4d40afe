"""Finds the tables whose gradient is sparse, and differentiates their lookups in their place.

JAX's gradient of a table is as large as the table. So each lookup gets a *probe*: zeros that are
added to its rows. The probe's gradient, with the lookup's indices, is the table's sparse gradient.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch.fx import GraphModule, Node, map_arg

from refimpl.frontends.lowered import Lowered
from refimpl.lowerings.dtypes import jax_dtype
from refimpl.padded import Padded, resized
from refimpl.planning.nodes import Builder, arguments, copy_of
from refimpl.planning.symbols import expr_of, tensors_of
from refimpl.runtime.frame import GRAPH_OPS, Frame
from refimpl.runtime.program import all_nodes
from refimpl.tracing.recording.edges import may_have_gradient

aten = torch.ops.aten


class Lookup(NamedTuple):
    """`table` is an operand's position."""

    node: Node
    table: int
    padding_idx: int
    scale_grad_by_freq: bool


class Lookups:
    """Eager gives each of the operands in `sparse` a sparse gradient.

    The `direct` lookups are those of the tables that the outermost graph alone reads, as they are.
    """

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self.sparse: set[int] = set()
        self._direct: list[Lookup] = []
        nodes = all_nodes(lowered.program.module)
        for position, table in enumerate(
            lowered.placeholders if any(map(_is_sparse, nodes)) else ()
        ):
            uses = list(_uses(table, len(lowered.mutated))) if tensors_of(table) else []
            if uses and None not in uses:
                self.sparse.add(position)
                is_direct = all(x and x.args[0] is table for x in uses)
                if is_direct and type(tensors_of(table)[0].shape[1]) is int:
                    self._direct += [_lookup(x, position) for x in uses if x]

    def direct(self, wanted: Sequence[int]) -> list[Lookup]:
        return [lookup for lookup in self._direct if lookup.table in wanted]

    @contextmanager
    def probed(
        self, lookups: Sequence[Lookup], probes: Sequence[jax.Array | None]
    ) -> Iterator[Lowered]:
        """With each lookup's indices as a further result. A probe of None is only zeros."""
        lowered, given = self._lowered, dict(enumerate(probes))
        if lookups:
            lowered = copy.copy(lowered)
            lowered.program = copy.copy(lowered.program)
            lowered.program.module = _with_probes(lowered.program.module, lookups, given)
        try:
            yield lowered
        finally:
            # The checks keep the graph, which mustn't keep JAX's tracers.
            given.clear()


def _with_probes(
    module: GraphModule, lookups: Sequence[Lookup], probes: Mapping[int, jax.Array | None]
) -> GraphModule:
    graph = copy_of(module.graph)
    copies, indices = dict(zip(module.graph.nodes, graph.nodes, strict=True)), []
    for place, lookup in enumerate(lookups):
        rows = copies[lookup.node]
        after, readers = Builder(rows.next, rows), list(rows.users)
        indices.append(arguments(rows)["indices"])
        zeros = after.like(rows, "probe", indices[-1], place)
        zeros.meta["probes"] = probes
        total = after.like(rows, aten.add.Tensor, rows, zeros)
        for reader in readers:
            reader.replace_input_with(rows, total)
    output: Any = graph.output_node()
    output.args = ((*output.args[0], *indices),)
    return GraphModule(module, graph)


def probe_for(lookup: Lookup, indices: jax.Array | Padded) -> jax.ShapeDtypeStruct:
    rows = tensors_of(lookup.node)[0]
    return jax.ShapeDtypeStruct((*indices.shape, rows.shape[-1]), jax_dtype(rows.dtype))


def _probe(frame: Frame, node: Node, indices: Padded, place: int) -> jax.Array:
    dtype, shape, _ = frame.layout(node, node.meta["val"])
    probe = node.meta["probes"][place]
    return jnp.zeros(shape, dtype) if probe is None else resized(probe, shape)


GRAPH_OPS["probe"] = _probe


def _is_sparse(node: Node) -> bool:
    return node.target is aten.embedding.default and arguments(node)["sparse"]


def _lookup(node: Node, table: int) -> Lookup:
    given = arguments(node)
    return Lookup(node, table, given["padding_idx"], given["scale_grad_by_freq"])


def _uses(table: Node, written: int = 0) -> Iterator[Node | None]:
    """The sparse lookups that a gradient comes from, and None for any other source.

    The graph's first results, which are `written` back, have none.
    """
    pending, seen = [table], set()
    while pending:
        value = pending.pop()
        for user in value.users:
            if user.op == "output":
                results: Any = user.args[0]
                yield from [None] * (value in results[written:])
            elif _is_sparse(user):
                yield user
            elif user in seen or not may_have_gradient(user.target, user.meta.get("val")):
                continue
            elif _keeps_rows(user, value):
                seen.add(user)
                pending.append(user)
            else:
                yield from _uses_inside(user, value)


def _keeps_rows(node: Node, table: Node) -> bool:
    """As the ops by which `max_norm` hands the gradient of the new table to the old."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    new, old = (list(map(expr_of, tensors_of(x)[0].shape)) for x in (node, table))
    return new == old and (is_pointwise or node.target is aten._to_copy.default)


def _uses_inside(node: Node, table: Node) -> Iterator[Node | None]:
    """A branch or a loop takes the operands that follow its bodies."""
    given: list[Node] = []
    map_arg(node.args, given.append)
    bodies = [x for x in given if x.op == "get_attr"]
    operands = given[given.index(bodies[-1]) + 1 :] if bodies else []
    if table not in operands:
        yield None
    for body in bodies:
        inner = getattr(node.graph.owning_module, str(body.target)).graph
        inputs = inner.find_nodes(op="placeholder")
        if len(inputs) != len(operands):
            yield None
        for operand, placeholder in zip(operands, inputs, strict=False):
            yield from _uses(placeholder) if operand is table else ()
