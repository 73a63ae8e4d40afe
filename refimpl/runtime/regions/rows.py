"""Finds where a run-time size lies in a tensor's shape. Each step along it is a row."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from refimpl._torch_compat import arguments_of
from refimpl.runtime.symbols import expr_of, traced_values


class Place(NamedTuple):
    """The dimension that holds the rows. After `flatten`, a row spans `factor` of its entries."""

    dim: int
    factor: int


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [value for value in traced_values(node) if isinstance(value, torch.Tensor)]


def tensor_operands(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if tensors_of(operand)]


def run_time_sizes(node: Node) -> list[sympy.Basic]:
    """The sizes of a node's results, other than the static ones."""
    sizes = (size for x in tensors_of(node) for size in x.shape if not isinstance(size, int))
    return [expr for expr in map(expr_of, sizes) if expr.free_symbols]


def without_factor(size: sympy.Basic) -> sympy.Basic:
    factor, rest = size.as_coeff_Mul()
    return rest if factor.is_Integer and factor > 0 and rest.is_Symbol else size


def arguments(node: Node) -> dict[str, Any]:
    """An ATen node's arguments by name, defaults included."""
    parameters = arguments_of(node.target)  # type: ignore[arg-type]
    given = {each.name: each.default_value for each in parameters} | dict(node.kwargs)
    return given | dict(zip(given, node.args, strict=False))


def op_name(node: Node) -> str:
    """The name of an ATen op without its overload, and "" for any other node."""
    target: Any = node.target
    return target.__name__.split(".")[0] if getattr(target, "namespace", "") == "aten" else ""


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    # Attention and recurrent layers carry the tag even when they drop nothing out.
    return all(given.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))


@dataclass(frozen=True)
class Rows:
    """A number of rows. `names` are the size expressions that are known to equal it."""

    names: frozenset[sympy.Basic]

    @property
    def symbols(self) -> frozenset[sympy.Symbol]:
        return frozenset().union(*(name.free_symbols for name in self.names))

    def dims(self, x: torch.Tensor) -> list[int]:
        """The dimensions of `x` whose sizes depend on the number of rows."""
        return [
            dim
            for dim, size in enumerate(x.shape)
            if not isinstance(size, int) and expr_of(size).free_symbols & self.symbols
        ]

    def place(self, x: torch.Tensor) -> Place | None:
        """Where the rows are, if exactly one dimension holds them, and holds nothing else."""
        dims = self.dims(x)
        if len(dims) != 1:
            return None
        size = expr_of(x.shape[dims[0]])
        name = without_factor(size)
        if name not in self.names:
            return None
        return Place(dims[0], 1 if name == size else int(size.as_coeff_Mul()[0]))

    def place_in(self, node: Any) -> Place | None:
        """Where the rows are in a node's first result."""
        results = tensors_of(node) if isinstance(node, Node) else []
        return self.place(results[0]) if results else None

    def shape(self, node: Any) -> bool:
        """Whether the number of rows shapes a result of `node`."""
        return isinstance(node, Node) and any(map(self.dims, tensors_of(node)))

    def touch(self, node: Node) -> bool:
        return self.shape(node) or any(map(self.shape, node.all_input_nodes))

    def determine(self, node: Node) -> bool:
        """Whether each size that depends on these rows follows from their number."""
        if all(name.is_Symbol for name in self.names):
            return True
        sizes = (size for each in (node, *node.all_input_nodes) for size in run_time_sizes(each))
        return all(size in self.names for size in sizes if size.free_symbols & self.symbols)
