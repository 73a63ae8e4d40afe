"""The range of a JAX primitive's integer results, from the ranges of its operands."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from refimpl.runtime.expressions import ANYTHING, Interval
from refimpl.runtime.jaxprs import Atom

Rule = Callable[..., Interval | list[Interval]]

# These copy their first operand's elements, and nothing else.
MOVES = ("broadcast_in_dim", "copy", "reshape", "rev", "slice", "squeeze", "tile", "transpose")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def range_of_dtype(dtype: jnp.dtype) -> Interval:
    if dtype == jnp.bool_:
        return Interval(0, 1)
    if not jnp.issubdtype(dtype, jnp.integer):
        return ANYTHING
    return Interval(int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


def range_of_constant(value: ArrayLike) -> Interval:
    array = np.asarray(value)
    if array.dtype.kind not in "biu":
        return ANYTHING
    return Interval(int(array.min()), int(array.max())) if array.size else Interval(0, 0)


def is_within(inner: Interval, outer: Interval) -> bool:
    return outer.low <= inner.low and inner.high <= outer.high


def hull(*ranges: Interval) -> Interval:
    return Interval(min(low for low, _ in ranges), max(high for _, high in ranges))


def result_ranges(equation: JaxprEqn, operands: Sequence[Interval]) -> list[Interval]:
    """A result that may wrap around, or that has no rule, may be any value of its dtype."""
    limits = [range_of_dtype(_aval(x).dtype) for x in equation.outvars]
    rule = RULES.get(equation.primitive.name)
    if rule is None or all(each == ANYTHING for each in limits):
        return limits
    found = rule(equation, *operands)
    each = found if isinstance(found, list) else [found] * len(limits)
    return [x if is_within(x, most) else most for x, most in zip(each, limits, strict=True)]


def _aval(atom: Atom) -> Any:
    return atom.aval


def _shape(equation: JaxprEqn, operand: int = 0) -> tuple[int, ...]:
    return _aval(equation.invars[operand]).shape


def _corners(function: Callable[[Any, Any], Any]) -> Rule:
    """For a function that is monotonic in each operand."""

    def rule(equation: JaxprEqn, a: Interval, b: Interval) -> Interval:
        values = [function(x, y) for x, y in product(a, b)]
        return Interval(min(values), max(values))

    return rule


def _magnitude(x: Interval) -> float:
    return max(-x.low, x.high)


def _sums(x: Interval, terms: int) -> Interval:
    """Of any number of elements, up to `terms`."""
    return Interval(min(x.low * terms, 0), max(x.high * terms, 0))


def _quotient(equation: JaxprEqn, a: Interval, b: Interval) -> Interval:
    if b.low > 0:
        return hull(*(Interval(x // y, -(-x // y)) for x, y in product(a, b)))
    # XLA's x / 0 is -1.
    return Interval(-max(_magnitude(a), 1), _magnitude(a))


def _remainder(equation: JaxprEqn, a: Interval, b: Interval) -> Interval:
    # XLA's x % 0 is x.
    most = math.inf if b.low <= 0 <= b.high else _magnitude(b) - 1
    return Interval(max(min(a.low, 0), -most), min(max(a.high, 0), most))


def _power(equation: JaxprEqn, x: Interval) -> Interval:
    most = _magnitude(x) ** equation.params["y"]
    return Interval(0 if x.low >= 0 else -most, most)


def _bitwise(equation: JaxprEqn, a: Interval, b: Interval) -> Interval:
    masks = [x.high for x in (a, b) if x.low >= 0]
    if equation.primitive.name == "and" and masks:
        return Interval(0, min(masks))
    limit = 1 << int(max(max(~int(x.low), x.high) for x in (a, b))).bit_length()
    return Interval(0 if len(masks) == 2 else -limit, limit - 1)


def _shifted(left: bool) -> Rule:
    def rule(equation: JaxprEqn, x: Interval, by: Interval) -> Interval:
        if not is_within(by, Interval(0, 31)):
            return ANYTHING
        return _corners(lambda x, by: x << by if left else x >> by)(equation, x, by)  # type: ignore[return-value]

    return rule


def _clamped(equation: JaxprEqn, low: Interval, x: Interval, high: Interval) -> Interval:
    return Interval(*(min(max(*ends[:2]), ends[2]) for ends in zip(low, x, high, strict=True)))


def _extreme(equation: JaxprEqn, x: Interval) -> Interval:
    """That of no elements is the end of the dtype's range."""
    return ANYTHING if 0 in _shape(equation) else x


def _gathered(equation: JaxprEqn, x: Interval, indices: Interval) -> Interval:
    if equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return x
    return hull(x, range_of_constant(equation.params["fill_value"]))


def _scattered(equation: JaxprEqn, x: Interval, indices: Interval, new: Interval) -> Interval:
    """`scatter_apply` is this primitive too, with a function of its own."""
    update = equation.params["update_jaxpr"]
    return ANYTHING if update is not None and update.eqns else hull(x, new)


def _scatter_added(equation: JaxprEqn, x: Interval, indices: Interval, added: Interval) -> Interval:
    low, high = _sums(added, math.prod(_shape(equation, 1)[:-1]))
    return Interval(x.low + low, x.high + high)


def _positions(count: int) -> Interval:
    return Interval(0, max(count - 1, 0))


def _table(rules: dict[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


# A primitive in this table gives the same values in any integer type that holds them all.
RULES = _table(
    {
        " ".join(MOVES): lambda e, x: x,
        "convert_element_type cummax cummin split unstack stop_gradient pvary": lambda e, x: x,
        " ".join(COMPARISONS): lambda e, a, b: Interval(0, 1),
        "dynamic_slice": lambda e, x, *starts: x,
        "dynamic_update_slice": lambda e, x, part, *starts: hull(x, part),
        "concatenate stack pad": lambda e, *parts: hull(*parts),
        "select_n": lambda e, which, *cases: hull(*cases),
        "gather": _gathered,
        "scatter": _scattered,
        "scatter-max scatter-min": lambda e, x, indices, new: hull(x, new),
        "scatter-add": _scatter_added,
        "sort device_put": lambda e, *operands: list(operands),
        "top_k": lambda e, x: [x, _positions(max(_shape(e)))],
        "iota": lambda e: _positions(e.params["shape"][e.params["dimension"]]),
        "argmax argmin": lambda e, x: _positions(_shape(e)[e.params["axes"][0]]),
        "reduce_max reduce_min": _extreme,
        "reduce_sum": lambda e, x: _sums(x, math.prod(_shape(e)[d] for d in e.params["axes"])),
        "cumsum": lambda e, x: _sums(x, _shape(e)[e.params["axis"]]),
        "add": _corners(lambda x, y: x + y),
        "sub": _corners(lambda x, y: x - y),
        "mul": _corners(lambda x, y: x * y),
        "max": _corners(max),
        "min": _corners(min),
        "clamp": _clamped,
        "div": _quotient,
        "rem": _remainder,
        "neg": lambda e, x: Interval(-x.high, -x.low),
        "abs": lambda e, x: Interval(0, _magnitude(x)),
        "sign": lambda e, x: Interval(*(max(min(end, 1), -1) for end in x)),
        "integer_pow": _power,
        "and or xor": _bitwise,
        "not": lambda e, x: Interval(-x.high - 1, -x.low - 1),
        "shift_left": _shifted(left=True),
        "shift_right_arithmetic": _shifted(left=False),
    }
)
