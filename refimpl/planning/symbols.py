"""Reads the symbolic sizes that tracing left on a graph's nodes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node

from refimpl._torch_compat import SymNumber, first_expr_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A size in a plan.
SizeExpr: TypeAlias = int | sympy.Expr


@dataclass(frozen=True)
class Shaped:
    """What stands for a tensor in a plan."""

    shape: tuple[SizeExpr, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, shape: Iterable[SizeExpr | torch.SymInt], dtype: torch.dtype) -> "Shaped":
        sizes = (size if isinstance(size, int) else expr_of(size) for size in shape)
        return cls(tuple(int(x) if isinstance(x, sympy.Integer) else x for x in sizes), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> SizeExpr:
        return math.prod(self.shape)

    def where(self, sizes: dict[sympy.Basic, SizeExpr]) -> "Shaped":
        """With other values for some symbols."""
        shape = (x if isinstance(x, int) else x.xreplace(sizes) for x in self.shape)
        return Shaped.of(shape, self.dtype)


TENSORS = (torch.Tensor, Shaped)
TracedTensor = torch.Tensor | Shaped
# A node's `meta["val"]`: what stands for its results.
TracedValue = TracedTensor | SymNumber | int | float | None | Sequence["TracedValue"]


def expr_of(size: SizeExpr | SymNumber | float) -> sympy.Basic:
    """The size as it stood when it was traced: `.expr` would apply what later checks showed."""
    return first_expr_of(size) if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def traced_values(node: Node) -> list[Any]:
    """The fake tensors and symbolic scalars that stand for a node's results."""
    value = node.meta.get("val")
    return list(value) if isinstance(value, tuple | list) else [value]


def tensors_of(node: Node) -> list[Any]:
    return [value for value in traced_values(node) if isinstance(value, TENSORS)]


def run_time_sizes(node: Node) -> list[sympy.Basic]:
    """The sizes of a node's results, other than the static ones."""
    sizes = (size for x in tensors_of(node) for size in x.shape if not isinstance(size, int))
    return [expr for expr in map(expr_of, sizes) if expr.free_symbols]


def symbols_of(node: Node) -> set[sympy.Symbol]:
    scalars = [expr_of(value) for value in traced_values(node) if isinstance(value, SYMBOLIC)]
    return {symbol for expr in (*run_time_sizes(node), *scalars) for symbol in expr.free_symbols}


def new_symbols(node: Node) -> set[sympy.Symbol]:
    return set(node.meta.get("unbacked_bindings") or ())


def without_factor(size: sympy.Basic) -> sympy.Basic:
    factor, rest = size.as_coeff_Mul()
    return rest if factor.is_Integer and factor > 0 and rest.is_Symbol else size


def asserted(node: Node) -> sympy.Basic | None:
    """The condition on sizes that `node` checks, if it is such a check."""
    if node.target is not torch.ops.aten._assert_scalar.default:
        return None
    condition = node.args[0]
    value = condition.meta.get("val") if isinstance(condition, Node) else None
    return expr_of(value) if isinstance(value, SYMBOLIC) else None
