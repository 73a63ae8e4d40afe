"""Chooses the capacity of each run-time size."""

import math
from collections.abc import Sequence

import sympy
from torch.fx import Node

from refimpl.errors import BoundError
from refimpl.padded import Extent, is_static
from refimpl.planning.symbols import TracedTensor, asserted, expr_of
from refimpl.runtime.bounds import LARGEST_SIZE, Bounds, Site, bounds_key, setting
from refimpl.runtime.checks import Check, CheckList, literal, located
from refimpl.runtime.expressions import Interval
from refimpl.runtime.sizes import SizeTable
from refimpl.tracing.origin import as_traced, origin_of

# A later check that allows more than this, as a table of 5,000 positions does, says little about
# what calls need, and attention would pay for its square. Where capacities may grow, they do.
_AMPLE = 256
# XLA fuses many a static tensor away, so one is refused only where no device could hold it.
_BEYOND_ANY_DEVICE = 2**40


def reject_if_unindexable(node: Node, capacity: int) -> None:
    if capacity > LARGEST_SIZE:
        what = (
            f"{origin_of(node).place} needs a capacity of {capacity}, "
            f"and no size can pass {LARGEST_SIZE}"
        )
        way_out = f"Correct the inputs, or give its largest size: {setting(bounds_key(node), 4096)}"
        raise BoundError(located(node, what, way_out))


class Capacities:
    """In order: a bound given by name, the operands' buffers, a later check, a default bound."""

    def __init__(
        self, bounds: Bounds, sizes: SizeTable, checks: CheckList, sites: list[Site]
    ) -> None:
        self._bounds, self._sizes, self._checks, self._sites = bounds, sizes, checks, sites
        self._placed: set[sympy.Symbol] = set()

    def place(self, expr: sympy.Basic) -> None:
        """Notes that `expr` has a buffer, so that no later op counts as making that size."""
        self._placed |= expr.free_symbols

    def inherit(self, outer: "Capacities") -> None:
        self._placed |= outer._placed

    def is_placed(self, expr: sympy.Basic) -> bool:
        return expr.free_symbols <= self._placed

    def of(self, expr: sympy.Basic, node: Node, dim: int) -> tuple[int, Extent]:
        """The capacity and the live extent of a size whose symbols all have values."""
        size = self._sizes.value(expr)
        if not is_static(size):
            high = self._sizes.interval(expr).high
            if math.isinf(high) or not self.is_placed(expr):
                at_most = None if math.isinf(high) else int(high)
                high = self.choose(node, expr, size, at_most, dim)
                self._sizes.limit(expr, Interval(-math.inf, high))
                self.place(expr)
                size = self._sizes.confine(size, high)
            if high > 0:
                return int(high), size
            size = 0
        return max(size, 0), max(size, 0)

    def choose(
        self, node: Node, expr: sympy.Basic, size: Extent, at_most: int | None, dim: int | None
    ) -> int:
        """The capacity of a size that `node` makes. Any less than `at_most` comes with a check."""
        capacity, check = self.with_its_check(node, expr, at_most, dim)
        if check:
            is_backstop = check.error is not BoundError
            self._checks.add(size <= capacity, check, size, capacity, backstop=is_backstop)
        return capacity

    def with_its_check(
        self, node: Node, expr: sympy.Basic, at_most: int | None, dim: int | None
    ) -> tuple[int, Check | None]:
        """As `choose`, for a caller that makes the check itself."""
        node = as_traced(node)
        key, named = bounds_key(node), self._bounds.named(node)
        site = f"{key}/{node.name}/{dim}"
        what = "its size is {0}, which is past the bound of {1}"
        way_out = 'Raise the bound: bounds={{"' + literal(key) + '": {0}}}'
        check: Check | None = Check(node, what, way_out, BoundError)
        if named is not None and (at_most is None or named < at_most):
            capacity, source = named, "given"
        elif at_most is not None:
            capacity, source, check = at_most, "derived", None
        elif (later := self._bound_by_later_checks(node, expr)) < self._most_to_accept(
            site, node, dim
        ):
            capacity, source = max(int(later), 0), "checked"
            check = Check(node, "its size is {0}, but what follows allows at most {1}")
        elif self._bounds.default is not None:
            capacity, source = self._bounds.default, "given"
        elif self._bounds.grow is not None:
            capacity, source = self._bounds.grow(site, node, dim), "grown"
            check = Check(node, what, way_out, BoundError, site)
        else:
            what = f"nothing bounds the size of {origin_of(node).place}"
            way_out = f"Give its largest size: {setting(key, 4096)}"
            if unused := self._bounds.unused_keys({site.key for site in self._sites}):
                way_out += f"\nSo far nothing matches these keys in bounds: {', '.join(unused)}"
            raise BoundError(located(node, what, way_out))
        if check:
            reject_if_unindexable(node, capacity)
        self._sites.append(Site(node, expr, capacity, source))
        return capacity, check

    def reject_if_too_large(self, node: Node, traced: TracedTensor, shape: Sequence[int]) -> None:
        needed, limit = math.prod(shape) * traced.dtype.itemsize, self._bounds.memory_limit
        if needed <= limit:
            return
        symbols = {symbol for size in traced.shape for symbol in expr_of(size).free_symbols}
        sites = [site for site in self._sites if site.expr.free_symbols & symbols]
        largest = max(sites or self._sites, key=lambda site: site.capacity, default=None)
        if largest is not None:
            way_out = (
                f"Tighten the bound, now {largest.capacity}, of the size made at\n"
                f"  {origin_of(largest.node).source}\n"
                f"with {setting(largest.key, '...')}, or raise memory_limit."
            )
            raise BoundError(located(node, self._needs(node, shape, needed), way_out))

    def reject_if_impossible(self, node: Node, traced: TracedTensor) -> None:
        """For a result of static shape."""
        needed = math.prod(traced.shape) * traced.dtype.itemsize
        if needed > self._bounds.memory_limit and (
            needed > _BEYOND_ANY_DEVICE or max(traced.shape, default=0) > LARGEST_SIZE
        ):
            way_out = "Correct the size, or raise memory_limit."
            raise BoundError(located(node, self._needs(node, traced.shape, needed), way_out))

    def _needs(self, node: Node, shape: Sequence[int], needed: int) -> str:
        return (
            f"{origin_of(node).place} needs a buffer of shape {tuple(shape)}, which is "
            f"{needed / 2**30:.3g} GiB; the limit is {self._bounds.memory_limit / 2**30:.3g} GiB"
        )

    def _most_to_accept(self, site: str, node: Node, dim: int | None) -> float:
        """A bound that a later check implies is taken as the capacity if it is less than this."""
        if self._bounds.default is not None:
            return self._bounds.default + 1
        if self._bounds.grow is not None:
            return max(self._bounds.grow(site, node, dim), _AMPLE) + 1
        return math.inf

    def _bound_by_later_checks(self, node: Node, expr: sympy.Basic) -> float:
        ahead = self._sizes.fork()
        for condition in map(asserted, node.graph.nodes):
            if condition is not None:
                ahead.assume(condition)
        return ahead.interval(expr).high
