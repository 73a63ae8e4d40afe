"""Gives selections one spelling, and equal sizes one name.

`x[mask]` becomes `nonzero`, which makes the size, and a gather, which is then like any other op on
the rows. Users write `y > 0` twice, and tracing makes two masks and two sizes of it.
"""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning.nodes import (
    Builder,
    arguments,
    changed,
    erase_unread,
    is_aten,
    is_random,
    tensor_of,
)
from refimpl.planning.symbols import asserted, new_symbols, symbols_of, tensors_of

aten = torch.ops.aten

READS = (aten.index.Tensor, aten._unsafe_index.Tensor)
WRITES = (aten.index_put.default, aten._unsafe_index_put.default)
_ALONG_DIM = (aten.index_select.default, aten.index_add.default, aten.index_copy.default)


class Selection(NamedTuple):
    """`operand` is a mask for the dimensions from `dim` on.

    `mask` is its name, which equal masks share. It may have left the graph, so no node reads it.
    """

    mask: Node
    dim: int
    operand: Node


class Selections:
    """Rewrites `graph`, and then tells which of its nodes select, and by which mask."""

    def __init__(self, graph: Graph) -> None:
        self.counts: dict[Node, sympy.Symbol] = {}
        self._nonzeros: dict[Node, Node] = {}
        self._recipes: dict[Hashable, Node] = {}
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        for node in list(graph.nodes):
            self._rewrite(node)

    def of(self, node: Node) -> Selection | None:
        """The mask of `x[mask]` or `x[mask] = y`, even if spelled `x[torch.where(mask)]`."""
        indices = _indices(node) if node.target in (*READS, *WRITES) else {}
        if not indices:
            return None
        dim, first = min(indices.items())
        if len(indices) == 1 and is_mask(first):
            mask, operand = _name(first), first
        elif (column := self._column(first)) is None:
            return None
        else:
            mask, operand = column[0], _nonzero_of(first).all_input_nodes[0]
            wanted = {dim + i: (mask, i) for i in range(tensor_of(mask).ndim)}
            if {at: self._column(index) for at, index in indices.items()} != wanted:
                return None
        shape = tensor_of(mask).shape
        fits = shape and tensor_of(node.args[0]).shape[dim : dim + len(shape)] == shape
        return Selection(mask, dim, operand) if fits else None

    def written_by(self, node: Node) -> Selection | None:
        """The mask of `x[mask] = y`, if `y` broadcasts to it and `x` isn't sized by its count."""
        if node.target not in WRITES or (selection := self.of(node)) is None:
            return None
        x, _, values, *_ = arguments(node).values()
        (mask, dim, _), whole = selection, tensor_of(x).shape
        count = self.counts.get(mask)
        given = tensor_of(values).shape
        wanted = (*whole[:dim], count, *whole[dim + tensor_of(mask).ndim :])
        pairs = zip(reversed(given), reversed(wanted), strict=False)
        fits = len(given) <= len(wanted) and all(own in (1, size) for own, size in pairs)
        return selection if fits and count not in symbols_of(x) else None

    def operand(self, mask: Node) -> Node:
        """A node that has the value of a mask in `counts`, before any op on its selection."""
        return self._nonzeros[mask].all_input_nodes[0]

    def columns(self, mask: Node, build: Builder) -> list[Node]:
        """The coordinates of the true elements of a mask in `counts`."""
        nonzero, shape = self._nonzeros[mask], [self.counts[mask]]
        return [
            build.op(shape, torch.int64, aten.select.int, nonzero, 1, column)
            for column in range(tensor_of(mask).ndim)
        ]

    def _rewrite(self, node: Node) -> None:
        if node.target is aten._assert_tensor_metadata.default:
            return node.graph.erase_node(node)
        if node.target in (aten.sym_size.int, aten.sym_numel.default):
            return self._read_size(node)
        if self._names and node.op == "call_function":
            self._rename(node)
        node.meta["same_as"] = self._first_like(node)
        if node.target is aten.nonzero.default:
            self._count(node)
        elif node.target in READS:
            self._gather(node)
        elif node.target in WRITES:
            self._accumulate(node)
        elif isinstance(equal := asserted(node), sympy.Eq) and all(x.is_Symbol for x in equal.args):
            self._equate(*sorted(equal.args, key=lambda name: (len(name.name), name.name)))
        # A check that can't fail would still keep its indices, and cost each output a pass.
        node.meta["in_range"] = self._is_in_range(node)

    def _read_size(self, node: Node) -> None:
        """A size doesn't wait for the values of the tensor that it is read from."""
        x, *dim = list[Any](node.args)
        size = tensor_of(x).shape[dim[0]] if dim else tensor_of(x).numel()
        node.op, node.target, node.args = "call_method", "size", (sympy.sympify(size),)
        node.meta["same_as"] = self._recipes.setdefault(size, node)

    def _equate(self, kept: sympy.Symbol, other: sympy.Symbol) -> None:
        kept, other = self._names.get(kept, kept), self._names.get(other, other)
        if kept != other:
            self._names = {old: kept if new == other else new for old, new in self._names.items()}
            self._names[other] = kept

    def _rename(self, node: Node) -> None:
        def renamed(x: Any) -> Any:
            return x.where(self._names)

        node.meta["val"] = changed(node.meta.get("val"), renamed)
        for operand in node.all_input_nodes if node.target in LOWERINGS else ():
            if tensors_of(operand) and not symbols_of(operand).isdisjoint(self._names):
                alias = Builder(node).add(renamed(tensor_of(operand)), aten.alias.default, operand)
                alias.meta["same_as"] = _name(operand)
                node.replace_input_with(operand, alias)

    def _count(self, nonzero: Node) -> None:
        mask, count = _name(nonzero.all_input_nodes[0]), tensor_of(nonzero).shape[0]
        if not isinstance(count, sympy.Symbol):
            return
        self._nonzeros.setdefault(mask, nonzero)
        if self.counts.setdefault(mask, count) != count:
            self._equate(self._names.get(self.counts[mask], self.counts[mask]), count)
            nonzero.replace_all_uses_with(self._nonzeros[mask])

    def _gather(self, node: Node) -> None:
        selection, index = self.of(node), next(iter(_indices(node).values()))
        if selection is None or not is_mask(index):
            return
        mask, dim, _ = selection
        count, build = tensor_of(node).shape[dim], Builder(node)
        if not isinstance(count, sympy.Symbol):
            return
        if new_symbols(node) or self.counts.get(mask) != count:
            # Even a second one has a key in `bounds`, and a symbol that scalars may use.
            nonzero = build.op(
                [count, tensor_of(mask).ndim], torch.int64, aten.nonzero.default, index
            )
            nonzero.meta["unbacked_bindings"] = node.meta.pop("unbacked_bindings", None)
            nonzero.meta["same_as"] = nonzero
            self._count(nonzero)
        columns = self.columns(mask, build)
        for column in columns:
            column.meta["same_as"] = self._first_like(column)
        node.args = node.args[0], [None] * dim + columns
        self._rename(node)

    def _accumulate(self, node: Node) -> None:
        """Tracing spells `x[mask] += y` as `x[mask] = x[mask] + y`."""
        base, indices, total, accumulates, *_ = arguments(node).values()
        selection = self.of(node)
        if not selection or accumulates or total.target is not aten.add.Tensor:
            return
        old, new, alpha = arguments(total).values()
        if not (isinstance(new, Node) and tensors_of(new) and alpha == 1):
            return
        alike = tensor_of(total) == tensor_of(old) and tensor_of(new).dtype == tensor_of(old).dtype
        read = self.of(old) if old.target in READS and old.args[0] is base else None
        if alike and read and read[:2] == selection[:2]:
            node.args, node.kwargs = (base, indices, new, True), {}
            erase_unread([old, total] if old.meta["in_range"] else [total])

    def _is_in_range(self, node: Node) -> bool:
        """Whether each of an op's indices is a column of a `nonzero`, in a dimension that fits."""
        indices = _indices(node)
        found = {dim: self._column(index) for dim, index in indices.items()}
        return bool(found) and all(
            column and tensor_of(node.args[0]).shape[dim] == tensor_of(column[0]).shape[column[1]]
            for dim, column in found.items()
        )

    def _column(self, index: Node) -> tuple[Node, int] | None:
        """The mask and the column, if `index` is one column of a `nonzero`."""
        index, source = _unaliased(index), _nonzero_of(index)
        if source.target is not aten.nonzero.default or tensor_of(index).ndim != 1:
            return None
        mask, columns = _name(source.all_input_nodes[0]), tensor_of(source).shape[1]
        if index.target is not aten.select.int:
            flattens = index.target in (aten.view.default, aten.squeeze.dim, aten.squeeze.dims)
            return (mask, 0) if flattens and columns == 1 else None
        dim, column = list[Any](index.args[1:])
        return (mask, column % columns) if dim % 2 and isinstance(column, int) else None

    def _first_like(self, node: Node) -> Node:
        """Only names it: to merge equal nodes would lose a `nonzero`'s symbol and `bounds` key."""
        if not (node.target is operator.getitem or (is_aten(node) and not is_random(node))):
            return node
        # As text, so that 1, 1.0 and True differ, and lists can be hashed.
        recipe = node.target, repr(map_arg((node.args, node.kwargs), _name))
        return self._recipes.setdefault(recipe, node)


def _name(node: Node) -> Node:
    """The first node that is computed in the same way. One that replaces a node inherits it."""
    return node.meta.get("same_as", node)


def _unaliased(node: Node) -> Node:
    return _unaliased(node.all_input_nodes[0]) if node.target is aten.alias.default else node


def _nonzero_of(column: Node) -> Node:
    return _unaliased(next(iter(_unaliased(column).all_input_nodes), column))


def _indices(node: Node) -> dict[int, Node]:
    """For each dimension that an op indexes, the index."""
    args = list[Any](node.args)
    if node.target in (*READS, *WRITES):
        return {dim: index for dim, index in enumerate(args[1]) if index is not None}
    if node.target in _ALONG_DIM and (rank := tensor_of(args[0]).ndim):
        return {args[1] % rank: args[2]}
    return {}


def is_mask(index: Node) -> bool:
    return tensor_of(index).dtype in (torch.bool, torch.uint8)
