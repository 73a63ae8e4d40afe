"""Spells a size expression with the Python operators that an exported graph may hold."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from refimpl.errors import TraceError

# By class name, since torch has its own Max, Min and Mod beside sympy's.
_OPERATORS: dict[str, Callable[..., object]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "Where": torch.sym_ite,
    "RoundToInt": round,
    "RoundDecimal": round,
}
_ASSOCIATIVE = ("Add", "Mul", "And", "Or", "Max", "Min")

Apply = Callable[..., Any]


class Identity(sympy.Function):
    """A float that has been rounded, so that algebra may not merge it with what is around it.

    It has the name of torch's own, as which a saved program loads it. That one stays around a
    constant, and hides it.
    """

    _torch_handler_name = "identity"
    is_real = True

    @classmethod
    def eval(cls, x: sympy.Basic) -> sympy.Basic | None:
        return x if x.is_Atom or isinstance(x, cls) else None

    def _sympystr(self, printer: Any) -> str:
        """sympy would print every one as the matrix `I`, and shapes are compared by their text."""
        return f"({printer.doprint(self.args[0])})"


def sealed(x: object) -> object:
    if not isinstance(x, torch.SymFloat):
        return x
    return torch.SymFloat(SymNode(Identity(x.node.expr), x.node.shape_env, float, x.node.hint))


def constant(expr: sympy.Basic) -> bool | int | float | None:
    if expr in (sympy.true, sympy.false) and not expr.is_number:
        return bool(expr)
    if not expr.is_number:
        return None
    return int(expr) if expr.is_Integer else float(expr)


def spell(expr: sympy.Basic, operand: Callable[[sympy.Basic], object], apply: Apply) -> Any:
    """Builds the outermost operation of `expr` by `apply(operator, *operands)`."""
    name = type(expr).__name__
    if name == "Piecewise":
        (value, condition), *others = expr.args
        otherwise = operand(sympy.Piecewise(*others))
        return apply(torch.sym_ite, operand(condition), operand(value), otherwise)
    if name == "Mul" and expr.args[0].is_Rational and expr.args[0].q != 1 and expr.is_integer:
        return apply(operator.floordiv, operand(expr * expr.args[0].q), expr.args[0].q)
    operands = [operand(argument) for argument in expr.args]
    if name == "Pow" and expr.args[1] == 2:
        # torch's power of a float demands that it isn't negative.
        return apply(operator.mul, operands[0], operands[0])
    if name in _ASSOCIATIVE:
        return reduce(lambda a, b: apply(_OPERATORS[name], a, b), reversed(operands))
    if name in _OPERATORS:
        return apply(_OPERATORS[name], *operands)

    # torch.export.save knows no floor, ceil or abs.
    def floor(x: object) -> object:
        whole = apply(math.trunc, x)
        return apply(operator.sub, whole, apply(torch.sym_ite, apply(operator.lt, x, whole), 1, 0))

    x = operands[0]
    match name:
        case "Identity":
            if isinstance(x, torch.fx.Node):
                x.meta["val"] = sealed(x.meta["val"])
            return x
        case "Abs":
            return apply(torch.sym_max, x, apply(operator.neg, x))
        case "FloorToInt" | "floor":
            return floor(x)
        case "CeilToInt" | "ceiling":
            return apply(operator.neg, floor(apply(operator.neg, x)))
        case "TruncToFloat":
            return apply(torch.sym_float, apply(math.trunc, x))
    raise TraceError(
        f"{name.removeprefix('OpaqueUnaryFn_')} of a run-time number can't be put in a graph. "
        "Apply it to a tensor instead, as in torch.tensor(n).log()."
    )
