"""The value and the range of a size expression, such as `2*u0 + 1`, from those of its parts."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
import sympy

from refimpl.runtime.scalars import as_written, divide, round_decimal


class Interval(NamedTuple):
    low: float
    high: float

    def meet(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))


ANYTHING = Interval(-math.inf, math.inf)

# torch has its own sympy functions. They are matched by name, as their classes are private.
_SYNONYMS = {
    "CleanDiv": "FloorDiv",
    "PythonMod": "Mod",
    "PowByNatural": "Pow",
    "FloatPow": "Pow",
    "IntTrueDiv": "TrueDiv",
    "FloatTrueDiv": "TrueDiv",
    "floor": "FloorToInt",
    "ceiling": "CeilToInt",
    "OpaqueUnaryFn_sqrt": "sqrt",
}

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "TrueDiv": operator.truediv,
    "Pow": operator.pow,
    "Abs": abs,
    "ToFloat": lambda x: x * 1.0,
    "Identity": as_written,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "BitwiseFn_bitwise_xor": operator.xor,
    "sqrt": lambda x: x**0.5,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": lambda *parts: reduce(operator.and_, parts),
    "Or": lambda *parts: reduce(operator.or_, parts),
    "Not": lambda x: x ^ True,
    "ExprCondPair": lambda value, condition: (value, condition),
}
_ROUNDINGS = {
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "rint",
}


def _name(expr: sympy.Basic) -> str:
    return _SYNONYMS.get(type(expr).__name__, type(expr).__name__)


def constant(expr: sympy.Basic) -> Any:
    if isinstance(expr, sympy.logic.boolalg.BooleanAtom):
        return bool(expr)
    return int(expr) if expr.is_Integer else float(expr)


def uses_floats(expr: sympy.Basic) -> bool:
    return any(_name(part) in _ROUNDINGS for part in sympy.preorder_traversal(expr))


def evaluate(expr: sympy.Basic, part: Callable[[sympy.Basic], Any], xp: Any) -> Any:
    """Applies the outermost function of `expr` to its parts. `xp` is numpy or jax.numpy."""
    name, values = _name(expr), [part(arg) for arg in expr.args]
    if name == "TrueDiv" and xp is jnp:
        return divide(*values)
    if name in _OPERATORS:
        return _OPERATORS[name](*values)
    if name in _ROUNDINGS:
        return getattr(xp, _ROUNDINGS[name])(values[0]).astype(int)
    if name == "RoundDecimal":
        return round_decimal(xp.asarray(values[0]), int(expr.args[1]), xp)
    if name in ("Max", "Min"):
        return reduce(xp.maximum if name == "Max" else xp.minimum, values)
    if name == "Where":
        return xp.where(*values)
    if name == "Piecewise":
        return reduce(lambda rest, case: xp.where(case[1], case[0], rest), values[::-1], 0)
    if name.startswith("OpaqueUnaryFn_"):
        return getattr(xp, name.removeprefix("OpaqueUnaryFn_"))(values[0] * 1.0)
    raise NotImplementedError(f"sizes that use {name} can't be computed")


def enclose(expr: sympy.Basic, part: Callable[[sympy.Basic], Interval]) -> Interval:
    """An interval that holds `expr`, given intervals that hold its parts."""
    name = _name(expr)
    if name == "Piecewise":
        return _hull(*(end for value, _ in expr.args for end in part(value)))
    if name == "Where":
        return _hull(*part(expr.args[1]), *part(expr.args[2]))
    parts = [part(arg) for arg in expr.args]
    match name, parts:
        case "Add", _:
            return Interval(sum(low for low, _ in parts), sum(high for _, high in parts))
        case "Mul", _:
            return reduce(_times, parts)
        case "Max" | "Min", _:
            return Interval(*map(max if name == "Max" else min, zip(*parts, strict=True)))
        case "FloorDiv", [(low, high), (least, most)] if least >= 0 and most >= 1:
            return _hull(*(_floor_divide(x, y) for x in (low, high) for y in (max(least, 1), most)))
        case "TrueDiv", [numerator, (least, most)] if least > 0:
            quotient = _times(numerator, Interval(1 / most, 1 / least))
            return Interval(*(end + way * abs(end) * 1e-12 for end, way in zip(quotient, (-1, 1))))  # noqa: B905
        case "Mod", [(low, high), (least, most)] if least >= 0:
            return Interval(0, min(most - 1, high) if low >= 0 else most - 1)
        case "Pow", [base, power] if base.low >= 0 and 0 <= power.low <= power.high <= 64:
            return _hull(*(x**y for x, y in product(base, power)))
        case "BitwiseFn_bitwise_and", _ if any(low >= 0 for low, _ in parts):
            return Interval(0, min(high for low, high in parts if low >= 0))
        case "BitwiseFn_bitwise_or" | "BitwiseFn_bitwise_xor", [a, b] if min(a.low, b.low) >= 0:
            return Interval(0, a.high + b.high)
        case "Abs", [(low, high)]:
            return Interval(max(low, -high, 0), max(-low, high))
        case "sqrt", [(low, high)] if high >= 0:
            return Interval(math.sqrt(max(low, 0)), math.sqrt(high))
        case "ToFloat" | "Identity", [inner]:
            return inner
        case "RoundDecimal", [(low, high), (digits, _)]:
            return Interval(low - 10.0**-digits, high + 10.0**-digits)
        case _, [inner] if name in _ROUNDINGS:
            rounding = round if name == "RoundToInt" else getattr(math, _ROUNDINGS[name])
            return Interval(*(end if math.isinf(end) else rounding(end) for end in inner))
    return ANYTHING


def _hull(*points: float) -> Interval:
    return Interval(min(points), max(points))


def _times(a: Interval, b: Interval) -> Interval:
    return _hull(*(x * y if x and y else 0 for x, y in product(a, b)))


def _floor_divide(x: float, y: float) -> float:
    return x if math.isinf(x) else x // y
