"""The shape environment of a trace: whatever it learns about a size, the graph checks."""

import copy
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import sympy
from torch import SymBool, SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from refimpl._torch_compat import OpOverload, clear_size_caches, constrain_size
from refimpl.errors import TraceError
from refimpl.tracing.origin import is_library
from refimpl.tracing.raising import is_asserted, side_that_does_not_raise, side_that_is_valid

if TYPE_CHECKING:
    from refimpl.tracing.recorder import Recorder

_FACTS = ("axioms", "divisible", "size_like", "derived_sizes", "var_to_range", "replacements")
_WAYS_OUT = (
    "Use refimpl.compile, which traces each path when it is first taken; or write the branch with "
    "torch.cond or torch.where; or, if the answer never changes, state it with torch._check."
)


class UndecidedError(TraceError, GuardOnDataDependentSymNode):
    """Python needs an answer that only the data has. Some of torch catches the second base."""

    def __init__(self, condition: sympy.Basic, message: str) -> None:
        GuardOnDataDependentSymNode.__init__(self, condition, message)


class Sizes(ShapeEnv):
    """Override `decide` and `assume` to follow another path through the model."""

    recorder: "Recorder"
    overflows = False

    def __init__(self) -> None:
        super().__init__(duck_shape=False, specialize_zero_one=False)
        self.derived_sizes: dict[Hashable, Any] = {}
        self.undecided: UndecidedError | None = None
        self._refusals: list[TraceError] = []

    def again(self) -> "Sizes":
        """A new environment that will take the path that this one took."""
        return type(self)()

    def run(self, call: Callable[[], Any]) -> Any:
        """Calls the model, with the recorder in place."""
        try:
            return call()
        finally:
            refusals, self._refusals = self._refusals, []
            for refusal in refusals:
                # The model went on in a handler that eager would never have entered.
                catcher = refusal.__traceback__
                if catcher is not None and not is_library(catcher.tb_frame.f_code.co_filename):
                    raise refusal from None

    def refusal(self, message: str) -> TraceError:
        """An error that ends the trace even if the model catches it."""
        self._refusals.append(TraceError(message))
        return self._refusals[-1]

    def notes(self) -> dict[str, Any]:
        """Metadata for the nodes that are made now."""
        return {}

    def check_operands(self, op: OpOverload, args: Any, kwargs: Any) -> None:
        """Called before each op is recorded, for a path on which eager rejects it."""

    def computed(self, compute: Callable[[], Any]) -> Any:
        """The result of an operator of Python's, as the model gets it."""
        return compute()

    def usually(self, condition: Any, message: str, error: type[Exception] | None) -> bool:
        """Whether `condition` holds. If not, Python raises `error`, or else needs plain numbers."""
        if (known := self.static_value(condition.node.expr)) is not None:
            return bool(known)
        if condition.node.hint is False:
            return bool(condition)
        with self.recorder.calling("arithmetic"):
            if node := self.require(condition, message):
                node.meta.update({"raises": error} if error else self.doubt())
        return True

    def doubt(self) -> dict[str, Any]:
        """Metadata for a check whose failure another path could serve."""
        return {}

    def decide(self, sym_node: SymNode) -> bool | int | float:
        """Answers Python's question about a run-time value, and requires that answer."""
        expr = sym_node.expr
        hint: Any = sym_node.hint
        if hint is not None:
            holds = _equals(expr, hint)
            self.require(holds, f"the trace assumed {self.describe(holds)}", assumption=True)
            return hint
        if sym_node.pytype is bool and is_asserted(expr):
            self.require(expr)
            return True
        if sym_node.pytype is bool and (side := side_that_is_valid()) is not None:
            self.require(_equals(expr, side), "a distribution's parameter or sample is invalid")
            return side
        need = "branches on" if sym_node.pytype is bool else "needs the value of"
        origin = self.recorder.origin()
        asker = origin.place if origin.op not in ("", "is_nonzero") else "the model"
        lines = [
            f"{asker} {need} {self.describe(expr)}, which only the data knows",
            f"  {origin.source}",
            *self.recorder.graphs.sources_of(expr),
            _WAYS_OUT,
        ]
        self.undecided = UndecidedError(expr, "\n".join(lines))
        self._refusals.append(self.undecided)
        raise self.undecided

    def assume(self, condition: SymBool, message: str) -> bool:
        """Takes the usual side of a question that changes a rank, a broadcast or an alias."""
        expr = condition.node.expr
        if (known := self.static_value(expr)) is not None:
            return bool(known)
        if condition.node.hint is not None:
            return bool(self.decide(condition.node))
        self.require(expr, f"{message}: the trace assumed {self.describe(expr)}", assumption=True)
        return True

    def require(
        self, condition: SymBool | sympy.Basic, message: str = "", **custom: Any
    ) -> Node | None:
        """Checks `condition` at this point of the graph, and relies on it from here on.

        Returns the check, or None if it must wait for the op that makes one of its sizes.
        """
        expr = condition.node.expr if isinstance(condition, SymBool) else condition
        message = self.in_words(message) or f"expected {self.describe(expr)}"
        node = self.recorder.graphs.check(expr, message, custom)
        super().guard_or_defer_runtime_assert(expr, message)
        return node

    def static_value(self, expr: sympy.Basic) -> sympy.Basic | None:
        if expr.is_number or expr in (sympy.true, sympy.false):
            return expr
        quick = self._maybe_fast_eval_comparison(expr)
        return quick if quick is not None else self._maybe_evaluate_static(expr)

    def describe(self, expr: sympy.Basic) -> str:
        """`expr` in terms of the ops that made its symbols."""
        return self.recorder.graphs.describe(expr)

    def in_words(self, message: str) -> str:
        names = {str(symbol): symbol for symbol in self.var_to_range}
        return re.sub(
            r"\b(?:zuf|u|s)\d+\b",
            lambda match: self.describe(names[match[0]]) if match[0] in names else match[0],
            message,
        )

    def derived_size(self, key: Hashable, most: int | SymInt) -> SymInt:
        """A new size of at most `most`, or the one that `key` was given before."""
        if key not in self.derived_sizes:
            size = self.derived_sizes[key] = self.create_unbacked_symint()
            upper = most if isinstance(most, int) else self.bound_sympy(most.node.expr).upper
            constrain_size(size, max=int(upper) if isinstance(upper, int | sympy.Integer) else None)
        return self.derived_sizes[key]

    def may_alias(self, copied: Tensor, source: Tensor, aliases: Callable[[], bool]) -> None:
        self.recorder.aliases.pair(copied, source, aliases)

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """What a branch or a loop body checks says nothing about the sizes outside it."""
        before = {name: copy.copy(getattr(self, name)) for name in _FACTS}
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
            clear_size_caches(self)

    def evaluate_sym_node(
        self, sym_node: SymNode, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        expr = sym_node.expr
        if (known := self.static_value(expr)) is not None:
            return known
        if fallback_value is not None:
            return fallback_value
        if sym_node.pytype is bool and (side := side_that_does_not_raise(expr)) is not None:
            if sym_node.hint in (None, side):
                return side if self.validates(_equals(expr, side)) else not side
            return not side
        return self.decide(sym_node)

    def validates(self, condition: sympy.Basic) -> bool:
        """Whether `condition` holds, where torch's own Python raises if it doesn't."""
        self.require(condition)
        return True

    def guard_or_defer_runtime_assert(  # type: ignore[override]
        self, orig_expr: sympy.Basic, msg: str, fx_node: Node | None = None
    ) -> bool:
        return self.expect(orig_expr, lambda: "")

    def expect(self, expr: sympy.Basic, message: Callable[[], object]) -> bool:
        """What `torch._check` does: False if `expr` can't hold, else a run-time check."""
        if (known := self.static_value(expr)) is not None:
            return bool(known)
        if expr.xreplace(self.backed_var_to_val) is sympy.false:
            return False
        self.require(expr, str(message()))
        return True


def _equals(expr: sympy.Basic, value: bool | int | float) -> sympy.Basic:
    if isinstance(value, bool):
        return expr if value else sympy.Not(expr)
    return sympy.Eq(expr, value)
