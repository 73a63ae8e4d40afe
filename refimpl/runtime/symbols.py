"""Reads the symbolic sizes that tracing left on a graph's nodes."""

from typing import Any

import sympy
import torch
from torch.fx import Node

from refimpl._torch_compat import first_expr_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expr_of(size: Any) -> sympy.Basic:
    """The size as it stood when it was traced: `.expr` would apply what later checks showed."""
    return first_expr_of(size) if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def traced_values(node: Node) -> list[Any]:
    """The fake tensors and symbolic scalars that stand for a node's results."""
    value = node.meta.get("val")
    return list(value) if isinstance(value, tuple | list) else [value]


def symbols_of(node: Node) -> set[sympy.Symbol]:
    sizes = [
        size
        for value in traced_values(node)
        for size in (value.shape if isinstance(value, torch.Tensor) else [value])
    ]
    return {s for size in sizes if isinstance(size, SYMBOLIC) for s in expr_of(size).free_symbols}


def new_symbols(node: Node) -> set[sympy.Symbol]:
    return set(node.meta.get("unbacked_bindings") or ())


def asserted(node: Node) -> sympy.Basic | None:
    """The condition on sizes that `node` checks, if it is such a check."""
    if node.target is not torch.ops.aten._assert_scalar.default:
        return None
    condition = node.args[0]
    value = condition.meta.get("val") if isinstance(condition, Node) else None
    return expr_of(value) if isinstance(value, SYMBOLIC) else None
