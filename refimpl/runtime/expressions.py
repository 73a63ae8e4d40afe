"""The value and the range of a size expression, such as `2*u0 + 1`, from those of its parts."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import sympy

from refimpl._torch_compat import PythonReferenceAnalysis, apply_outermost
from refimpl.runtime.scalars import as_written, divide, round_decimal


class Interval(NamedTuple):
    low: float
    high: float

    def meet(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))


ANYTHING = Interval(-math.inf, math.inf)

# torch has its own sympy functions. They are matched by name, as their classes are private.
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "FloorToInt": math.floor,
    "floor": math.floor,
    "CeilToInt": math.ceil,
    "ceiling": math.ceil,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
}

_ON_FLOATS = "exp log log2 cos cosh sin sinh tan tanh acos asin asinh atan"


def _arithmetic(xp: ModuleType) -> PythonReferenceAnalysis:
    """What torch's interpreter calls. Python's own operators stay where arrays have them too."""

    def on_floats(name: str) -> Callable[..., object]:
        return lambda x: getattr(xp, name)(x * 1.0)

    def piecewise(*cases: tuple[object, object]) -> object:
        return reduce(lambda rest, case: xp.where(case[1], case[0], rest), cases[::-1], 0)

    rules = PythonReferenceAnalysis()
    vars(rules).update(
        {name: on_floats(name) for name in _ON_FLOATS.split()},
        truediv=divide if xp is jnp else operator.truediv,
        int_truediv=divide if xp is jnp else operator.truediv,
        sqrt=lambda x: x**0.5,
        to_dtype=lambda x, dtype: x * 1.0,
        floor_to_int=lambda x, dtype: xp.floor(x).astype(int),
        ceil_to_int=lambda x, dtype: xp.ceil(x).astype(int),
        trunc_to_int=lambda x, dtype: xp.trunc(x).astype(int),
        round_to_int=lambda x, dtype: xp.rint(x).astype(int),
        round_decimal=lambda x, digits: round_decimal(xp.asarray(x), digits, xp),
        identity=as_written,
        minimum=xp.minimum,
        maximum=xp.maximum,
        ne=operator.ne,
        not_=lambda x: x ^ True,
        where=xp.where,
        expr_cond_pair=lambda value, condition: (value, condition),
        piecewise=piecewise,
    )
    return rules


_ARITHMETIC = {xp: _arithmetic(xp) for xp in (np, jnp)}


def constant(expr: sympy.Basic) -> bool | int | float:
    if isinstance(expr, sympy.logic.boolalg.BooleanAtom):
        return bool(expr)
    return int(expr) if expr.is_Integer else float(expr)


def uses_floats(expr: sympy.Basic) -> bool:
    return any(type(part).__name__ in _ROUNDINGS for part in sympy.preorder_traversal(expr))


def evaluate(expr: sympy.Basic, part: Callable[[sympy.Basic], object], xp: ModuleType) -> Any:
    """Applies the outermost function of `expr` to its parts. `xp` is numpy or jax.numpy."""
    values = [part(arg) for arg in expr.args]
    try:
        return apply_outermost(_ARITHMETIC[xp], values, expr)
    except (KeyError, AttributeError) as error:
        raise NotImplementedError(f"sizes that use {expr.func} can't be computed") from error


def enclose(expr: sympy.Basic, part: Callable[[sympy.Basic], Interval]) -> Interval:
    """An interval that holds `expr`, given intervals that hold its parts.

    torch's `bound_sympy` knows the ranges of symbols alone, and gives `a // b` and `a % b` no bound
    where `b` may be 0, as a run-time size may.
    """
    name = type(expr).__name__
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
        case "FloorDiv" | "CleanDiv", [(low, high), (least, most)] if least >= 0 and most >= 1:
            return _hull(*(_floor_divide(x, y) for x in (low, high) for y in (max(least, 1), most)))
        case "IntTrueDiv" | "FloatTrueDiv", [numerator, (least, most)] if least > 0:
            quotient = _times(numerator, Interval(1 / most, 1 / least))
            return Interval(*(end + way * abs(end) * 1e-12 for end, way in zip(quotient, (-1, 1))))  # noqa: B905
        case "Mod" | "PythonMod", [(low, high), (least, most)] if least >= 0:
            return Interval(0, min(most - 1, high) if low >= 0 else most - 1)
        case "Pow" | "PowByNatural" | "FloatPow", [base, power] if (
            base.low >= 0 and 0 <= power.low <= power.high <= 64
        ):
            return _hull(*(x**y for x, y in product(base, power)))
        case "BitwiseFn_bitwise_and", _ if any(low >= 0 for low, _ in parts):
            return Interval(0, min(high for low, high in parts if low >= 0))
        case "BitwiseFn_bitwise_or" | "BitwiseFn_bitwise_xor", [a, b] if min(a.low, b.low) >= 0:
            return Interval(0, a.high + b.high)
        case "Abs", [(low, high)]:
            return Interval(max(low, -high, 0), max(-low, high))
        case "OpaqueUnaryFn_sqrt", [(low, high)] if high >= 0:
            return Interval(math.sqrt(max(low, 0)), math.sqrt(high))
        case "ToFloat" | "Identity", [inner]:
            return inner
        case "RoundDecimal", [(low, high), (digits, _)]:
            return Interval(low - 10.0**-digits, high + 10.0**-digits)
        case _, [inner] if name in _ROUNDINGS:
            return Interval(*(end if math.isinf(end) else _ROUNDINGS[name](end) for end in inner))
    return ANYTHING


def _hull(*points: float) -> Interval:
    return Interval(min(points), max(points))


def _times(a: Interval, b: Interval) -> Interval:
    return _hull(*(x * y if x and y else 0 for x, y in product(a, b)))


def _floor_divide(x: float, y: float) -> float:
    return x if math.isinf(x) else x // y
