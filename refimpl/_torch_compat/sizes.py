"""The private parts of torch's symbolic sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refimpl._torch_compat.names import SymNumber, ValueRanges

_FACTS = ("axioms", "divisible", "size_like", "var_to_range", "replacements")


class SizeFacts(ShapeEnv):
    """A shape environment that can learn, forget and look up a fact, with no guard."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.ranges_when_pinned: dict[sympy.Symbol, ValueRanges[sympy.Expr]] = {}

    def static_value(self, expr: sympy.Basic) -> sympy.Basic | None:
        if expr.is_number or expr in (sympy.true, sympy.false):
            return expr
        quick = self._maybe_fast_eval_comparison(expr)
        return quick if quick is not None else self._maybe_evaluate_static(expr)

    def learn(self, fact: sympy.Basic, message: str) -> None:
        super().guard_or_defer_runtime_assert(fact, message)

    def pin(self) -> None:
        """Stops the present symbols from being replaced, which would rewrite every earlier node."""
        self.ranges_when_pinned = self.var_to_range | self.ranges_when_pinned

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        if a not in self.ranges_when_pinned:
            super()._set_replacement(a, tgt, msg)

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Drops what is learnt inside, except of the symbols that are made there."""
        before = {name: copy(getattr(self, name)) for name in _FACTS}
        asserts = {key: list(value) for key, value in self.deferred_runtime_asserts.items()}
        guards = list(self.guards)
        try:
            yield
        finally:
            outer = set(before["var_to_range"])
            for name in ("var_to_range", "replacements"):
                before[name] |= {s: v for s, v in getattr(self, name).items() if s not in outer}
            for name, value in before.items():
                setattr(self, name, value)
            self.deferred_runtime_asserts, self.guards = asserts, guards
            self._clear_caches()

    def _clear_caches(self) -> None:
        self._version_counter += 1
        # In torch 2.11 a SymNode caches nothing.
        if hasattr(self, "_replacements_version_counter"):
            self._replacements_version_counter += 1
        for method in vars(ShapeEnv).values():
            if hasattr(method, "cache_clear"):
                method.cache_clear()


def first_expr_of(size: SymNumber) -> sympy.Basic:
    """The expression that a symbolic number was made with, before any symbol was replaced."""
    return size.node._expr
