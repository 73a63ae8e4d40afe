"""Python's arithmetic for the model's run-time numbers.

torch's symbols follow sympy, which reorders sums, has no NaN and never raises. So each float
result is sealed against algebra, what sympy would fold is computed on a tensor, and each error is
a condition on the operands. Anything else is done by Python itself, on the numbers' values.
"""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from refimpl._torch_compat import SymNumber
from refimpl.tracing.recording.size_expressions import sealed
from refimpl.tracing.recording.sizes import Sizes

PLAIN_TYPES: dict[type, type] = {SymInt: int, SymFloat: float, SymBool: bool}

Operator = Callable[..., Any]

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_BITWISE = (operator.and_, operator.or_, operator.xor)
_SHIFTS = (operator.lshift, operator.rshift)
_INT64_END = 2**63
_LARGEST_LOGARITHM = math.log(sys.float_info.max)
_LARGEST_EXACT_POWER_OF_TEN = 22
# For each function: the operands that it rejects, as a comparison with a limit.
_DOMAINS: dict[str, tuple[Operator, float]] = {
    **dict.fromkeys(("log", "log2", "log10"), (operator.le, 0)),
    "log1p": (operator.le, -1),
    "sqrt": (operator.lt, 0),
}
_PERIODIC = ("sin", "cos")
_TESTS = ("isnan", "isinf", "isfinite")
MATH = (*_DOMAINS, *_PERIODIC, *_TESTS, "exp", "tanh")


def is_number(x: object) -> bool:
    return type(x) in PLAIN_TYPES or isinstance(x, int | float)


def plain(x: object) -> Any:
    """The value of a run-time number, which is a path."""
    return PLAIN_TYPES[type(x)](x) if type(x) in PLAIN_TYPES else x


def binary(op: Operator, a: Any, b: Any) -> object:
    if _is_bool(a) and _is_bool(b) and op in (*_BITWISE, operator.eq, operator.ne):
        if op in (operator.and_, operator.or_):
            return op(a, b)
        op = operator.ne if op is operator.xor else op
    a, b = _simplest(a), _simplest(b)
    if not _is_symbolic(a, b):
        return op(a, b)
    if op in _COMPARISONS:
        return _compare(op, a, b)
    if op is divmod:
        return binary(operator.floordiv, a, b), binary(operator.mod, a, b)
    if _is_float(a) or _is_float(b):
        if op in (*_BITWISE, *_SHIFTS):
            return op(_example(a), _example(b))
    elif op in _SHIFTS and not _never(operator.lt, b, 0, "negative shift count", ValueError):
        return op(1, -1)
    if op in _DIVISIONS and not _never(operator.eq, b, 0, "division by zero", ZeroDivisionError):
        return op(_example(a), 0 * _example(b))
    if op is operator.pow:
        return _power(a, b)
    if _is_float(a) or _is_float(b):
        return _float_arithmetic(op, a, b)
    return op(a, b) if op is operator.truediv else _int_arithmetic(op, a, b)


def unary(op: Operator, x: SymNumber | int | float) -> Any:
    x = _simplest(x)
    if op is operator.pos:
        return x
    return -x - 1 if op is operator.invert and type(x) is SymInt else op(x)


def truth(x: SymNumber | int | float) -> bool:
    return bool(binary(operator.ne, x, 0))


def to_int(rounding: Operator, x: SymNumber | int | float) -> Any:
    x = _simplest(x)
    if type(x) is not SymFloat:
        return x if type(x) is SymInt else rounding(x)
    if _is_data(x):
        size = unary(abs, x)
        if not _never(operator.ne, x, x, "cannot convert float NaN to integer", ValueError):
            return rounding(math.nan)
        if not _never(
            operator.eq, size, math.inf, "cannot convert float infinity to integer", OverflowError
        ):
            return rounding(math.inf)
        if not _never(operator.ge, size, 2.0**63, "an int needs more than 64 bits"):
            return rounding(plain(x))
    return rounding(x)


def rounded(x: SymNumber | int | float, digits: Any = None) -> object:
    if digits is None:
        return to_int(round, x)
    x, digits = _simplest(x), operator.index(digits)
    if type(x) is SymInt:
        unit = 10 ** max(-digits, 0)
        if unit == 1:
            return x
        to_even = x // unit % 2
        return binary(operator.add, x, unit // 2 - 1 + to_even) // unit * unit
    return round(x if abs(digits) <= _LARGEST_EXACT_POWER_OF_TEN else plain(x), digits)


def extreme(is_max: bool, a: Any, b: Any) -> object:
    """`max(a, b)` is `a` unless `b > a`, so it keeps a NaN only if that comes first."""
    beats, symbolic = (operator.gt, torch.sym_max) if is_max else (operator.lt, torch.sym_min)
    if not _is_symbolic(a, b):
        return b if beats(b, a) else a
    if _is_special(a) or _is_special(b):
        wins = _compare(beats, b, a)
        if type(wins) is bool:
            return b if wins else a
        return torch.where(beats(_tensor(b), _tensor(a)), _tensor(b), _tensor(a)).item()
    if _is_data(b):
        bounds = sizes_of(b).bound_sympy(b.node.expr)
        b = torch.where(_tensor(b).isnan(), _tensor(a), _tensor(b)).item()
        # The new symbol keeps the old one's bound, which a size may be computed from.
        if math.isfinite(end := float(bounds.upper if is_max else bounds.lower)):
            b = torch.sym_min(b, end) if is_max else torch.sym_max(b, end)
    return symbolic(a, b)


def function(original: Operator, x: SymNumber | int | float, *base: Any) -> Any:
    """One of `MATH`. A graph has no operator for most on numbers, but it has on tensors."""
    name, x = original.__name__, _simplest(x)
    if base:
        return binary(operator.truediv, function(original, x), function(original, *base))
    if not _is_symbolic(x):
        return original(x)
    if name in _TESTS and not _is_data(x):
        return original(0)
    if name in _DOMAINS:
        outside, limit = _DOMAINS[name]
        if not _never(outside, x, limit, "math domain error", ValueError):
            return original(limit - 1)
    if name == "exp":
        is_finite = _compare(operator.lt, x, math.inf)
        if not _never(
            operator.gt, x, _LARGEST_LOGARITHM, "math range error", OverflowError, given=is_finite
        ):
            return original(_LARGEST_LOGARITHM + 1)
    if name in _PERIODIC and not _never(
        operator.eq, abs(x), math.inf, "math domain error", ValueError
    ):
        return original(math.inf)
    return torch.sym_sqrt(x) if name == "sqrt" else getattr(torch, name)(_tensor(x)).item()


def float_power(a: SymNumber | int | float, b: SymNumber | int | float) -> Any:
    """`math.pow`, which raises where `**` would give a complex number or divide by zero."""
    return _power(torch.sym_float(_simplest(a)), _simplest(b), math.pow)


def _compare(op: Operator, a: Any, b: Any) -> object:
    if not (_is_data(a) or _is_data(b)):
        if _is_special(a) or _is_special(b) or _is_wide(a) or _is_wide(b):
            return op(*(0 if _is_symbolic(x) else x for x in (a, b)))
        return op(a, b)
    number, other = (a, b) if _is_data(a) else (b, a)
    if number.node.expr.is_Symbol and not (_is_symbolic(other) or _is_special(other)):
        return op(a, b)
    return _on_tensors(op, a, b)


def _int_arithmetic(op: Operator, a: Any, b: Any) -> object:
    if _is_wide(a) or _is_wide(b) or not _fits(op, a, b):
        return op(plain(a), plain(b))
    if op in _SHIFTS:
        if not _never(operator.gt, b, 62, "an int needs more than 64 bits"):
            return op(plain(a), plain(b))
        return a * 2**b if op is operator.lshift else a // 2**b
    result = (a | b) - (a & b) if op is operator.xor else op(a, b)
    constants = result.node.expr.atoms(sympy.Integer) if _is_symbolic(result) else ()
    return op(plain(a), plain(b)) if any(_is_wide(int(x)) for x in constants) else result


def _fits(op: Operator, a: SymNumber | int | float, b: SymNumber | int | float) -> bool:
    """The runtime checks for overflow, so this is asked only of a model that has overflowed."""
    if op is operator.lshift:
        return _fits(operator.mul, a, 2 ** torch.sym_min(b, 62))
    grows = op in (operator.add, operator.sub, operator.mul, operator.pow)
    if not (grows and _is_symbolic(a, b) and sizes_of(a, b).guide.overflows):
        return True
    return bool((op(_tensor(a), _tensor(b)).abs() < _INT64_END - 4096).item())


def _float_arithmetic(op: Operator, a: SymNumber | int | float, b: Any) -> object:
    if op in (operator.floordiv, operator.mod):
        # torch takes the floor of the rounded quotient, by which `1 // 0.1` would be 10.
        is_exact = not _is_symbolic(b) and (
            math.frexp(b)[0] == 0.5 or (type(a) is SymInt and (b * 1024.0).is_integer())
        )
        if op is operator.floordiv and is_exact and not _is_data(a):
            return op(a, b)
        return _on_tensors(_remainder if op is operator.mod else op, a, b)
    is_constant = [not _is_symbolic(x) for x in (a, b)]
    cancels = a == 0 if is_constant[0] else b == 0 if is_constant[1] else _share_a_symbol(a, b)
    if _is_special(a) or _is_special(b) or (cancels and (_is_data(a) or _is_data(b))):
        # Adding 0 starts every `sum`, and folds to the right answer.
        if op is operator.add and any(is_constant) and cancels:
            return b if is_constant[0] else a
        return _on_tensors(op, a, b)
    return sealed(op(a, b))


def _power(a: SymNumber | int | float, b: Any, python: Operator = operator.pow) -> object:
    of_ints = not (_is_float(a) or _is_float(b))
    if of_ints and _never(operator.lt, b, 0, "an int's power is negative, and so a float"):
        return _int_arithmetic(operator.pow, a, b)
    error = ZeroDivisionError if python is operator.pow else ValueError
    if not _never(
        operator.eq, a, 0, "0 is raised to a negative power", error, given=_is_negative(b)
    ):
        return python(0.0, -1.0)
    is_whole = not _is_float(b) or (not _is_symbolic(b) and b.is_integer())
    if not is_whole and not _never(operator.lt, a, 0, "a power of a negative number"):
        return python(plain(a), plain(b))
    if _is_data(a) or _is_data(b) or _is_special(a) or _is_special(b) or not _is_positive(a):
        operands = _tensor(a), _tensor(b)
        result = torch.pow(*operands)
        fits = ~(result.isinf() & operands[0].isfinite() & operands[1].isfinite())
        if not sizes_of(a, b).guide.usually(
            fits.item(), "a float's power is out of range", OverflowError
        ):
            return python(10.0, 400.0)
        return result.item()
    return torch.sym_float(a) ** torch.sym_float(b)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """Python's has the divisor's sign even where it is 0."""
    return (a % b).copysign(b)


def _is_negative(x: SymNumber | int | float) -> object:
    return _compare(operator.lt, x, 0)


def _is_positive(x: Any) -> bool:
    """Whether `x` is known to be at least 0, which torch's own power demands."""
    if not _is_symbolic(x):
        return x >= 0
    return sizes_of(x).static_value(x.node.expr >= 0) is sympy.true


def _never(
    op: Operator,
    a: SymNumber | int | float,
    b: SymNumber | int | float,
    message: str,
    error: type[Exception] | None = None,
    given: object = True,
) -> bool:
    """False only on a path where `given` and `op(a, b)` hold. Elsewhere the graph checks that."""
    if given is False:
        return True
    if _is_data(a) or _is_data(b):
        absent = _on_tensors(op, a, b, negated=True)
    else:
        absent = torch.sym_not(_compare(op, a, b))
    if given is not True:
        absent = torch.sym_not(given) | absent
    return (
        absent if type(absent) is bool else sizes_of(absent).guide.usually(absent, message, error)
    )


def _on_tensors(op: Operator, a: Any, b: Any, negated: bool = False) -> object:
    """Asked twice, it gives one symbol, so that what is checked of the first holds for both."""
    known = sizes_of(a, b).derived_sizes
    key = op, negated, *(x.node.expr if _is_symbolic(x) else repr(x) for x in (a, b))
    if key not in known:
        result = op(_tensor(a), _tensor(b))
        known[key] = (~result if negated else result).item()
    return known[key]


def _tensor(x: Any) -> Tensor:
    return torch.scalar_tensor(x if _is_symbolic(x) else float(x), dtype=torch.float64)


def _simplest(x: Any) -> Any:
    """A bool as an int, and a number whose value is known as that value."""
    if type(x) is SymBool:
        x = torch.sym_ite(x, 1, 0)
    if _is_symbolic(x):
        return plain(x) if x.node.expr.is_Number else x
    return float(x) if isinstance(x, float) else int(x)


def _example(x: SymNumber | int | float) -> int | float:
    return 1.0 if _is_float(x) else 1


def sizes_of(*numbers: Any) -> Sizes:
    return next(x.node.shape_env for x in numbers if _is_symbolic(x))


def _share_a_symbol(a: Any, b: Any) -> bool:
    return not a.node.expr.free_symbols.isdisjoint(b.node.expr.free_symbols)


def _is_symbolic(*numbers: SymNumber | int | float) -> bool:
    return any(type(x) in PLAIN_TYPES for x in numbers)


def _is_bool(x: SymNumber | int | float) -> bool:
    return type(x) in (bool, SymBool)


def _is_float(x: SymNumber | int | float) -> bool:
    return type(x) in (float, SymFloat)


def _is_data(x: SymNumber | int | float) -> bool:
    """Whether `x` comes from a tensor's floats, and so may be NaN or infinite."""
    return type(x) is SymFloat and not all(s.is_integer for s in x.node.expr.free_symbols)


def _is_special(x: SymNumber | int | float) -> bool:
    return type(x) is float and not math.isfinite(x)


def _is_wide(x: SymNumber | int | float) -> bool:
    return type(x) is int and not -_INT64_END <= x < _INT64_END


def _reflected(op: Operator, a: object, b: object) -> object:
    return binary(op, b, a)


def _dunder(op: Operator, prefix: str = "") -> str:
    return f"__{prefix}{op.__name__.rstrip('_')}__"


_ARITHMETIC = (
    *(operator.add, operator.sub, operator.mul, operator.pow, divmod),
    *(*_DIVISIONS, *_BITWISE, *_SHIFTS),
)
BINARY_METHODS: dict[str, Operator] = {
    **{_dunder(op): partial(binary, op) for op in (*_ARITHMETIC, *_COMPARISONS)},
    **{_dunder(op, "r"): partial(_reflected, op) for op in _ARITHMETIC},
}
UNARY_METHODS: dict[str, Operator] = {
    **{
        _dunder(op): partial(unary, op) for op in (operator.neg, operator.pos, operator.invert, abs)
    },
    **{_dunder(op): partial(to_int, op) for op in (math.floor, math.ceil, math.trunc)},
    "__round__": rounded,
    "is_integer": lambda x: binary(operator.eq, binary(operator.mod, x, 1), 0),
}
