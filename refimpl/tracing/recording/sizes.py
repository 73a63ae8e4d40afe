"""The shape environment of a trace. It holds the facts, and passes each question to a guide."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import sympy
from torch import SymBool, SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode

from refimpl._torch_compat import Args, Kwargs, OpOverload, SizeFacts, ValueRanges, constrain_size


class Guide(Protocol):
    """Answers what the facts leave open, and has the graph check each answer."""

    overflows: bool

    # The numbers of the checkpointed blocks that the model is in now.
    checkpoints: tuple[int, ...]

    def answer(self, sym_node: SymNode) -> bool | int | float:
        """The value that Python asks for."""

    def assume(self, condition: SymBool, message: str) -> bool:
        """A side of a question that changes a rank, a broadcast or an alias."""

    def expect(self, expr: sympy.Basic, message: Callable[[], object]) -> bool:
        """What `torch._check` does: False if `expr` can't hold, else a run-time check."""

    def usually(self, condition: Any, message: str, error: type[Exception] | None) -> bool:
        """Whether `condition` holds. If not, Python raises `error`, or else needs plain numbers."""

    def computed(self, compute: Callable[[], object]) -> Any:
        """The result of an operator of Python's, as the model gets it."""

    def may_alias(self, copied: Tensor, source: Tensor, aliases: Callable[[], bool]) -> None:
        """Notes a copy that is a view in eager where `aliases()` holds."""

    def check_operands(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        """Called before each op is recorded, for a path on which eager rejects it."""

    def serves_backward(self) -> bool:
        """Whether it takes a path for a backward pass that asks about the forward pass's data."""

    def before_differentiating(self) -> None:
        """Called before the model takes a gradient, or says how one is to be taken."""

    def always_runs(self) -> bool:
        """Whether every call on this path runs the code that is being traced, and just once."""

    def notes(self) -> dict[str, object]:
        """Metadata for the nodes that are made now."""


class Sizes(SizeFacts):
    """`drive` is the function that runs the model for this trace, if a plain call won't do."""

    guide: Guide

    def __init__(self, drive: Callable[..., object] | None = None) -> None:
        super().__init__(duck_shape=False, specialize_zero_one=False)
        self.drive = drive
        self.derived_sizes: dict[Hashable, Any] = {}

    def derived_size(self, key: Hashable, most: int | SymInt) -> SymInt:
        """A new size of at most `most`, or the one that `key` was given before."""
        if key not in self.derived_sizes:
            size = self.derived_sizes[key] = self.create_unbacked_symint()
            upper = most if isinstance(most, int) else self.bound_sympy(most.node.expr).upper
            constrain_size(size, max=int(upper) if isinstance(upper, int | sympy.Integer) else None)
        return self.derived_sizes[key]

    def any_size(self) -> SymInt:
        size = self.create_unbacked_symint()
        constrain_size(size)
        return size

    def either(self, *values: int | SymInt) -> SymInt:
        """A new int whose range covers all of `values`."""
        exprs = [x.node.expr if isinstance(x, SymInt) else sympy.Integer(x) for x in values]
        ranges = [self.bound_sympy(expr) for expr in exprs]
        symbol = self.create_unbacked_symint()
        lower, upper = min(each.lower for each in ranges), max(each.upper for each in ranges)
        self.var_to_range[symbol.node.expr] = ValueRanges(lower, upper)
        return symbol

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """What a branch or a loop body checks says nothing about the sizes outside it."""
        derived = dict(self.derived_sizes)
        try:
            with super().forgetting():
                yield
        finally:
            self.derived_sizes = derived

    def assume(self, condition: SymBool, message: str) -> bool:
        return self.guide.assume(condition, message)

    def may_alias(self, copied: Tensor, source: Tensor, aliases: Callable[[], bool]) -> None:
        self.guide.may_alias(copied, source, aliases)

    def evaluate_sym_node(
        self, sym_node: SymNode, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> object:
        if (known := self.static_value(sym_node.expr)) is not None:
            return known
        return self.guide.answer(sym_node) if fallback_value is None else fallback_value

    def guard_or_defer_runtime_assert(  # type: ignore[override]
        self, orig_expr: sympy.Basic, msg: str, fx_node: Node | None = None
    ) -> bool:
        return self.guide.expect(orig_expr, lambda: "")
