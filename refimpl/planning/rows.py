"""Finds where a run-time size lies in an op's tensors, and what the op does along it.

Each step along that size is a row.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from refimpl.errors import UnsupportedError
from refimpl.lowerings.facts import labels, terms
from refimpl.planning.nodes import facts_of, stated, tensor_of, tensor_operands, used_results
from refimpl.planning.symbols import Shaped, SizeExpr, tensors_of, without_factor
from refimpl.tracing.origin import origin_of

# The role of an op that gives each row of its results from the same row of its operands alone.
APART = "apart"


class RowDim(NamedTuple):
    """The dimension that holds the rows. After `flatten`, a row spans `factor` of its entries."""

    dim: int
    factor: int


class _Labelled(NamedTuple):
    tensor: Shaped
    labels: list[Hashable]


@dataclass(frozen=True)
class Rows:
    size: sympy.Basic

    def dims(self, x: Shaped) -> list[int]:
        """The dimensions of `x` whose sizes depend on the number of rows."""
        return [dim for dim, size in enumerate(x.shape) if self.are_in(size)]

    def are_in(self, size: SizeExpr) -> bool:
        """If the rows are the edges and the nodes of a graph, the nodes alone are another size."""
        if isinstance(size, int):
            return False
        return self.size in size.free_symbols if self.size.is_Symbol else size == self.size

    def place(self, x: Shaped) -> RowDim | None:
        """Where the rows are, if exactly one dimension holds them, and holds nothing else."""
        dims = self.dims(x)
        if len(dims) != 1 or without_factor(x.shape[dims[0]]) != self.size:
            return None
        # sympy doesn't cancel every expression against itself.
        size = x.shape[dims[0]]
        return RowDim(dims[0], 1 if size == self.size else int(size / self.size))

    def shape(self, node: Any) -> bool:
        """Whether the number of rows shapes a result of `node`."""
        return isinstance(node, Node) and any(map(self.dims, tensors_of(node)))

    def touch(self, node: Node) -> bool:
        return self.shape(node) or any(map(self.shape, node.all_input_nodes))

    def role(self, node: Node) -> str | None:
        """`APART`, or how the op's results for some rows each combine, or None if it mixes them."""
        operands, results = _labelled(node)
        holders = [each for each in (*operands, *results) if self.dims(each.tensor)]
        places = [self.place(each.tensor) for each in holders]
        found = {x and each.labels[x.dim] for each, x in zip(holders, places, strict=True)}
        if len(found) != 1 or (label := found.pop()) is None:
            return None
        spans = {
            size
            for each in operands
            for size, own in zip(each.tensor.shape, each.labels, strict=True)
            if own == label and not (size == 1 and isinstance(label, int))
        }
        if len(spans) > 1 or not all(map(self.are_in, spans)):
            return None
        if all(self.dims(each.tensor) for each in results):
            return APART
        if any(label in each.labels for each in results):
            return None
        return stated(facts_of(node).combine, node)


def dropped_dims(node: Node) -> list[int]:
    """The dimensions of its first operand that a reduction works along."""
    operands, results = _labelled(node)
    return [dim for dim, label in enumerate(operands[0].labels) if label not in results[0].labels]


def _labelled(node: Node) -> tuple[list[_Labelled], list[_Labelled]]:
    """An op's operands, and the results that are used. A side's last term holds for the rest."""
    operands = dict(enumerate(map(tensor_of, tensor_operands(node))))
    dims = stated(facts_of(node).dims, node) or "* -> *"
    try:
        before, after = (
            [_Labelled(x, labels(side[min(i, len(side) - 1)], x.ndim)) for i, x in tensors.items()]
            for side, tensors in zip(terms(dims), (operands, used_results(node)), strict=True)
        )
    except ValueError as error:
        origin = origin_of(node)
        raise UnsupportedError(
            f"the dims of {origin.place} don't fit it: {error}\n  {origin.source}\n"
            "Correct dims= where its lowering is registered."
        ) from error
    return before, after
