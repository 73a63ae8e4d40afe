"""What is known of each size at a point in the graph: its run-time value and its static range."""

import math
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy

from refimpl.padded import Extent, is_static
from refimpl.runtime.expressions import ANYTHING, Interval, constant, enclose, evaluate, uses_floats

# The ShapeEnv writes "unbounded" as a number just under 2^63.
_ENDLESS = 2**60
_MOST_VALUES_TO_TRY = 2**17


class SizeTable:
    """Ranges come from buffers, and from the checks that the walk has passed so far.

    A later check narrows nothing before it: an earlier check would then see cut buffers, and might
    be the first to fail for no fault of its own.
    """

    def __init__(self) -> None:
        self._bound: dict[sympy.Basic, Extent] = {}
        self._derived: dict[sympy.Basic, Extent] = {}
        self._limits: dict[sympy.Basic, Interval] = {}
        self._intervals: dict[sympy.Basic, Interval] = {}
        self._facts: dict[sympy.Symbol, tuple[sympy.Rel, ...]] = defaultdict(tuple)

    def fork(self, forgetting: frozenset[sympy.Symbol] = frozenset()) -> "SizeTable":
        """A copy for an inner graph, which may give the symbols in `forgetting` a new meaning."""
        copy = SizeTable()
        for name in ("_bound", "_derived", "_limits", "_facts"):
            entries = getattr(self, name).items()
            kept = (entry for entry in entries if forgetting.isdisjoint(entry[0].free_symbols))
            getattr(copy, name).update(kept)
        return copy

    def knows(self, expr: sympy.Basic) -> bool:
        if expr in self._bound:
            return True
        return not expr.is_Symbol and all(map(self.knows, expr.args))

    def bind(self, expr: sympy.Basic, value: Extent, limits: Interval = ANYTHING) -> None:
        """Gives a new expression its value, and so its one new symbol, if it is linear in that."""
        unknown = [symbol for symbol in expr.free_symbols if not self.knows(symbol)]
        self._bound[expr] = value
        self.limit(expr, Interval(value, value) if is_static(value) else limits)
        if len(unknown) == 1 and not expr.is_Symbol:
            rest, term = expr.as_independent(unknown[0], as_Add=True)
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and factor.is_Integer:
                self._bound[symbol] = (value - self.value(rest)) // int(factor)

    def value(self, expr: sympy.Basic) -> Any:
        """A Python number where `expr` can have only one value, and otherwise a scalar array."""
        if not expr.free_symbols and not expr.args:
            return constant(expr)
        if expr.is_integer:
            low, high = self.interval(expr)
            if low == high:
                return int(low)
        if expr in self._bound:
            return self._bound[expr]
        if expr.is_Symbol:
            raise NotImplementedError("a size is used before the op that makes it")
        if expr not in self._derived:
            parts = [self.value(symbol) for symbol in expr.free_symbols if self.knows(symbol)]
            static = len(parts) == len(expr.free_symbols) and all(np.isscalar(x) for x in parts)
            result = self._constant(expr) if static else self._looked_up(expr)
            self._derived[expr] = evaluate(expr, self.value, jnp) if result is None else result
        return self._derived[expr]

    def _constant(self, expr: sympy.Basic) -> Any:
        """From the symbols alone: a part may have got an array before they were known."""
        if not expr.args:
            return self.value(expr)
        result = evaluate(expr, self._constant, np)
        return result.item() if hasattr(result, "item") else result

    def interval(self, expr: sympy.Basic) -> Interval:
        if expr.is_Number:
            return Interval(constant(expr), constant(expr))
        if expr not in self._intervals:
            found = ANYTHING if expr.is_Symbol else enclose(expr, self.interval)
            found = found.meet(self._by_trying_each_value(expr))
            self._intervals[expr] = found.meet(self._limits.get(expr, ANYTHING))
        return self._intervals[expr]

    def limit(self, expr: sympy.Basic, limits: Interval) -> None:
        """Records that `expr` lies within `limits`, and what follows for its parts."""
        if self._narrow(expr, limits):
            for fact in {fact for symbol in expr.free_symbols for fact in self._facts[symbol]}:
                self._apply(fact)

    def confine(self, size: jax.Array, capacity: int) -> jax.Array:
        """Clips a size that was checked against its capacity, so that narrowing sees its range."""
        clipped = jnp.clip(size, -capacity, capacity)
        self._replace(size, clipped)
        return clipped

    def assume(self, condition: sympy.Basic) -> None:
        if isinstance(condition, sympy.And):
            for part in condition.args:
                self.assume(part)
        elif _compares_integers(condition):
            for symbol in condition.free_symbols:
                self._facts[symbol] += (condition,)
            related = {fact for symbol in condition.free_symbols for fact in self._facts[symbol]}
            for fact in (condition, *sorted(related, key=sympy.default_sort_key)):
                self._apply(fact)
            if condition.rel_op == "==":
                self._identify(*condition.args)
        elif _bounds_a_float(condition):
            self._apply(condition)

    def proves(self, condition: sympy.Basic) -> bool:
        if not _compares_integers(condition) or condition.rel_op in ("==", "!="):
            return False
        gap = self.interval(condition.gts).low - self.interval(condition.lts).high
        return gap >= 0 if "=" in condition.rel_op else gap > 0

    def _identify(self, a: sympy.Basic, b: sympy.Basic) -> None:
        """Gives equal sizes one value, so that lowerings can tell that they are equal."""
        source, target = (b, a) if a.is_Symbol else (a, b)
        if self.knows(source) and self.knows(target) and target.free_symbols:
            self._replace(self.value(target), self.value(source))

    def _replace(self, old: Extent, new: Extent) -> None:
        for table in () if is_static(old) else (self._bound, self._derived):
            table.update({expr: new for expr, value in table.items() if value is old})

    def _apply(self, fact: sympy.Rel) -> None:
        if fact.rel_op == "==":
            self._narrow(fact.lhs, self.interval(fact.rhs))
            self._narrow(fact.rhs, self.interval(fact.lhs))
        elif fact.rel_op != "!=":
            gap = 0 if "=" in fact.rel_op else 1
            self._narrow(fact.lts, Interval(-math.inf, self.interval(fact.gts).high - gap))
            self._narrow(fact.gts, Interval(self.interval(fact.lts).low + gap, math.inf))

    def _narrow(self, expr: sympy.Basic, limits: Interval) -> bool:
        low, high = limits
        limits = Interval(
            low if low > -_ENDLESS else -math.inf, high if high < _ENDLESS else math.inf
        )
        before = self.interval(expr)
        low, high = after = before.meet(limits)
        # An empty range means that a check is sure to fail, and then no capacity matters.
        if after == before or low > high:
            return False
        self._limits[expr] = after
        self._intervals.clear()
        if expr.is_Add:
            for term in expr.args:
                others = self.interval(expr - term)
                self._narrow(term, Interval(low - others.high, high - others.low))
        elif expr.is_Mul and expr.args[0].is_Integer:
            factor, rest = expr.as_coeff_Mul()
            low, high = (low, high) if factor > 0 else (-high, -low)
            step = abs(int(factor))
            self._narrow(rest, Interval(-_share(-low, step), _share(high, step)))
        return True

    def _by_trying_each_value(self, expr: sympy.Basic) -> Interval:
        """Interval arithmetic is loose where a symbol occurs twice, as in `u - u//2`."""
        repeats = any(expr.count(symbol) > 1 for symbol in expr.free_symbols)
        values = self._table(expr) if repeats else None
        return ANYTHING if values is None else Interval(int(values.min()), int(values.max()))

    def _looked_up(self, expr: sympy.Basic) -> jax.Array | None:
        """Python rounds `ceil(n * 0.6)` from float64, which JAX may lack and XLA may rearrange."""
        values = self._table(expr) if uses_floats(expr) else None
        if values is None or np.abs(values).max() >= 2**31:
            return None
        (symbol,) = expr.free_symbols
        place = self.value(symbol) - int(self.interval(symbol).low)
        return jnp.asarray(values, int).at[place].get(mode="clip")

    def _table(self, expr: sympy.Basic) -> np.ndarray | None:
        """An integer's value for each value of its one symbol, if those are few enough."""
        if len(expr.free_symbols) != 1 or not expr.is_integer:
            return None
        (symbol,) = expr.free_symbols
        low, high = self.interval(symbol)
        if not symbol.is_integer or high - low > _MOST_VALUES_TO_TRY:
            return None
        every_value = np.arange(int(low), int(high) + 1)

        def at_every_value(part: sympy.Basic) -> Any:
            if part.args:
                return evaluate(part, at_every_value, np)
            return every_value if part.is_Symbol else constant(part)

        with np.errstate(all="ignore"):
            return at_every_value(expr)


def _compares_integers(condition: sympy.Basic) -> bool:
    return isinstance(condition, sympy.Rel) and all(side.is_integer for side in condition.args)


def _bounds_a_float(condition: sympy.Basic) -> bool:
    """That bounds the int that is made of it too."""
    is_bound = isinstance(condition, sympy.Le | sympy.Ge)
    return is_bound and condition.lhs.is_Symbol and condition.rhs.is_Number


def _share(total: float, parts: int) -> float:
    return total if math.isinf(total) else total // parts
