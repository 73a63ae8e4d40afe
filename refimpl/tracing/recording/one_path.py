"""The guide of a trace that has one path: it checks what it can, and refuses a branch on data."""

import re
from collections.abc import Callable
from typing import Any

import sympy
from torch import SymBool, Tensor
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode

from refimpl._torch_compat import Args, Kwargs, OpOverload
from refimpl.tracing.code.raising import is_asserted, side_that_does_not_raise, side_that_is_valid
from refimpl.tracing.origin import noting_checkpoints
from refimpl.tracing.recording.recorder import Recorder

_WAYS_OUT = (
    "Use refimpl.compile, which traces each path when it is first taken; or write the branch with "
    "torch.cond or torch.where; or, if the answer never changes, state it with torch._check."
)


class OnePath:
    """A `Guide`. Override `decide` and `assume` to follow another path through the model."""

    overflows = False
    checkpoints: tuple[int, ...] = ()

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.sizes, self.graphs = recorder, recorder.sizes, recorder.graphs

    def answer(self, sym_node: SymNode) -> bool | int | float:
        expr = sym_node.expr
        if sym_node.pytype is bool and (side := side_that_does_not_raise(expr)) is not None:
            if sym_node.hint in (None, side):
                return side if self.validates(equals(expr, side)) else not side
            self.fails(equals(expr, side))
            return not side
        return self.decide(sym_node)

    def validates(self, condition: sympy.Basic) -> bool:
        """Whether `condition` holds, where torch's own Python raises if it doesn't."""
        self.require(condition)
        return True

    def fails(self, condition: sympy.Basic) -> None:
        """The example's sizes fail a check, so what follows serves only sizes that fail it too."""
        fact = sympy.Not(condition)
        self.require(fact, f"the trace assumed {self.graphs.describe(fact)}", assumption=True)

    def decide(self, sym_node: SymNode) -> bool | int | float:
        """Answers a question whose every answer Python goes on with, and requires that answer."""
        expr, describe = sym_node.expr, self.graphs.describe
        hint: Any = sym_node.hint
        if hint is not None:
            holds = equals(expr, hint)
            self.require(holds, f"the trace assumed {describe(holds)}", assumption=True)
            return hint
        if sym_node.pytype is bool and is_asserted(expr):
            self.require(expr)
            return True
        if sym_node.pytype is bool and (side := side_that_is_valid()) is not None:
            self.require(equals(expr, side), "a distribution's parameter or sample is invalid")
            return side
        need = "branches on" if sym_node.pytype is bool else "needs the value of"
        origin = self.recorder.origin()
        asker = origin.place if origin.op not in ("", "is_nonzero") else "the model"
        lines = [
            f"{asker} {need} {describe(expr)}, which only the data knows",
            f"  {origin.source}",
            *self.graphs.sources_of(expr),
            _WAYS_OUT,
        ]
        raise self.recorder.refusals.add_undecided(expr, "\n".join(lines))

    def assume(self, condition: SymBool, message: str) -> bool:
        expr = condition.node.expr
        if (known := self.sizes.static_value(expr)) is not None:
            return bool(known)
        if condition.node.hint is not None:
            return bool(self.decide(condition.node))
        message = f"{message}: the trace assumed {self.graphs.describe(expr)}"
        self.require(expr, message, assumption=True)
        return True

    def expect(self, expr: sympy.Basic, message: Callable[[], object]) -> bool:
        if (known := self.sizes.static_value(expr)) is not None:
            return bool(known)
        if expr.xreplace(self.sizes.backed_var_to_val) is sympy.false:
            self.fails(expr)
            return False
        self.require(expr, str(message()))
        return True

    def usually(self, condition: Any, message: str, error: type[Exception] | None) -> bool:
        if (known := self.sizes.static_value(condition.node.expr)) is not None:
            return bool(known)
        if condition.node.hint is False:
            return bool(condition)
        with self.recorder.calling("arithmetic"):
            if node := self.require(condition.node.expr, message):
                node.meta.update({"raises": error} if error else self.doubt())
        return True

    def require(self, expr: sympy.Basic, message: str = "", **custom: object) -> Node | None:
        """Checks `expr` at this point of the graph, and relies on it from here on.

        Returns the check, or None if it must wait for the op that makes one of its sizes.
        """
        message = self.in_words(message) or f"expected {self.graphs.describe(expr)}"
        node = self.graphs.check(expr, message, custom)
        self.sizes.learn(expr, message)
        return node

    def in_words(self, message: str) -> str:
        names = {str(symbol): symbol for symbol in self.sizes.var_to_range}
        return re.sub(
            r"\b(?:zuf|u|s)\d+\b",
            lambda match: self.graphs.describe(names[match[0]]) if match[0] in names else match[0],
            message,
        )

    def computed(self, compute: Callable[[], object]) -> object:
        return compute()

    def may_alias(self, copied: Tensor, source: Tensor, aliases: Callable[[], bool]) -> None:
        self.recorder.aliases.pair(copied, source, aliases)

    def check_operands(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        """The op's lowering checks them."""

    def serves_backward(self) -> bool:
        return False

    def before_differentiating(self) -> None:
        """Such a trace has followed gradients from its start."""

    def always_runs(self) -> bool:
        return not self._may_be_skipped()

    def _may_be_skipped(self) -> bool:
        return self.graphs.body is not self.graphs.root

    def notes(self) -> dict[str, object]:
        return noting_checkpoints(self.checkpoints)

    def doubt(self) -> dict[str, object]:
        """Metadata for a check whose failure another path could serve."""
        return {}


def equals(expr: sympy.Basic, value: bool | int | float) -> sympy.Basic:
    if isinstance(value, bool):
        return expr if value else sympy.Not(expr)
    return sympy.Eq(expr, value)
