"""The guide that takes a side wherever Python asks about a run-time value."""

import logging
import operator
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch import SymBool, SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode

from refimpl._torch_compat import (
    Args,
    FakeTensor,
    Kwargs,
    OpOverload,
    pytree,
    without_dispatch_modes,
)
from refimpl.errors import RefimplError
from refimpl.tracing.code.bytecode import listing_of
from refimpl.tracing.code.frames import Line, unwatched, users_frame
from refimpl.tracing.code.handlers import is_handled
from refimpl.tracing.numbers.arithmetic import plain
from refimpl.tracing.numbers.guide import NumberGuide
from refimpl.tracing.numbers.text import UNKNOWN_TEXT, words_an_error
from refimpl.tracing.origin import is_library
from refimpl.tracing.paths import op_errors
from refimpl.tracing.paths.decisions import (
    Answer,
    Answers,
    BranchProfile,
    Decision,
    Question,
    Retrace,
)
from refimpl.tracing.paths.oracle import Oracle, eagerly
from refimpl.tracing.recording.fakes import SYMBOLIC, is_symbolic
from refimpl.tracing.recording.recorder import Recorder

aten = torch.ops.aten

_MOST_VALUES_TO_LIST = 4096


class Symbols(IntEnum):
    """Which of its run-time numbers the model gets as symbols. The value of any other is a path."""

    NONE = 0
    FROM_TENSORS = 1
    ALL = 2


class NeedsPlainValues(Retrace):
    """The model failed on a stand-in for a number, or kept one for a text."""


class Chooser(NumberGuide):
    """An answer is `forced`, or else comes from running the graph so far on `inputs`.

    With `inputs=None` every path is wanted, so any answer will do. `gave_stand_in` tells whether
    the model got a symbol from one of Python's builtins.
    """

    def __init__(
        self,
        recorder: Recorder,
        forced: Answers,
        inputs: Sequence[object] | None,
        profile: BranchProfile,
        symbols: Symbols,
    ) -> None:
        super().__init__(recorder)
        self.profile, self.overflows = profile, profile.overflows
        recorder.grad |= profile.differentiates
        self.has_inputs, self.symbols = inputs is not None, symbols
        placeholders = self.graphs.root.graph.find_nodes(op="placeholder")
        self.oracle = Oracle(recorder, dict(zip(placeholders, inputs or (), strict=False)))
        self.decisions: list[Decision] = []
        self.speculated: set[Line] = set()
        self.raised: Exception | None = None
        self.quotes_data = self.gave_stand_in = False
        self._forced = forced
        self._catches = self._gave_symbol = False
        self._last_flag: tuple[SymBool, Line] | None = None
        self._retrace: Retrace | None = None
        self._guesses: Counter[Line] = Counter()
        self._history = hash(symbols)

    @contextmanager
    def choosing(self) -> Iterator[None]:
        """Around the run of the model. Its program must also serve the inputs of other paths."""
        yield
        self.sizes.var_to_range |= self.sizes.ranges_when_pinned

    def returned(self, outputs: object) -> object:
        """What the model returned, as the path's outputs."""
        self.reject_placeholders(outputs)
        return outputs

    def end_in(self, error: Exception) -> None:
        """Makes `error` the end of this path, if it is one that eager raises there too."""
        self.stop_if_abandoned()
        meant = _is_raised_by_model(error) and not isinstance(error, TypeError)
        lacks_text = self.has_inputs and UNKNOWN_TEXT in str(error)
        had_stand_in = self.symbols is Symbols.ALL and (
            self.gave_stand_in or self._gave_placeholder
        )
        # Code in C that takes only Python's own numbers raises a TypeError.
        rejects_symbol = isinstance(error, TypeError) and self._gave_symbol and self.has_inputs
        if (had_stand_in and (not meant or lacks_text)) or (rejects_symbol and self.symbols):
            logging.getLogger("refimpl").info("tracing again with plain numbers, after %r", error)
            raise NeedsPlainValues from None
        if not _is_raised_by_model(error):
            error.args = pytree.tree_map_only(str, self.in_words, error.args)
        error.args = pytree.tree_map(self._quoted, error.args)
        vars(error).update(pytree.tree_map(self._quoted, vars(error)))
        if isinstance(error, RefimplError) or not self.decisions:
            raise error
        self.raised = error

    def stop_if_abandoned(self) -> None:
        """A bare `except` in the model stops even a `Retrace`."""
        if self._retrace is not None:
            raise self._retrace from None

    def decide(self, sym_node: SymNode) -> bool | int | float:
        expr = sym_node.expr
        if not all(map(self.graphs.made, expr.free_symbols)):
            return super().decide(sym_node)
        with unwatched():
            if sym_node.pytype is bool:
                return self._branch(self._without_floats(SymBool(sym_node)))
            if sym_node.pytype is float:
                return self._float(self.graphs.operand(torch.SymFloat(sym_node)))
            if sym_node.hint is not None and not self.sizes.ranges_when_pinned and expr.is_Symbol:
                # An input's size is now static, and another size is another trace.
                return super().decide(sym_node)
            return self._value(SymInt(sym_node))

    def assume(self, condition: SymBool, message: str) -> bool:
        expr = condition.node.expr
        is_open = self.sizes.static_value(expr) is None
        if not is_open or not all(map(self.graphs.made, expr.free_symbols)):
            return super().assume(condition, message)
        question = self._question(wants_value=False)
        side = self._answer(question, condition)
        return self._take(question, condition, side is None or bool(side), is_assumption=True)

    def serves_backward(self) -> bool:
        self.profile.met_backward |= self.profile.serves_backward
        return self.profile.serves_backward

    def before_differentiating(self) -> None:
        if not self.recorder.grad:
            self.profile.differentiates = True
            self._abandon(Retrace())

    def notes(self) -> dict[str, object]:
        return super().notes() | (self.doubt() if self.has_inputs and self._is_handled() else {})

    def doubt(self) -> dict[str, object]:
        line = Line.of(users_frame())
        return {} if line in self.profile.failing else {"doubt": line}

    def attempt(self, func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Calls one of torch's functions for the model, which may be ready to catch its error."""
        outer, self._catches = self._catches, self._may_fail() and self._is_handled()
        try:
            return func(*args, **kwargs)
        except op_errors.Rejected as rejected:
            raise op_errors.eagers_error(rejected, self.sizes, func, args, kwargs) from None
        finally:
            self._catches = outer

    def check_operands(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        if self._catches and self._may_fail():
            with self.recorder:
                for condition, rejected in op_errors.preconditions(op, args, kwargs):
                    if not self._passes(condition):
                        raise rejected

    def expect(self, expr: sympy.Basic, message: Callable[[], object]) -> bool:
        if (holds := self._branch_if_handled(expr)) is None:
            return super().expect(expr, message)
        if self._catches and not holds:
            raise op_errors.Rejected(self.in_words(self.worded(message)))
        return holds

    def validates(self, condition: sympy.Basic) -> bool:
        holds = self._branch_if_handled(condition)
        return super().validates(condition) if holds is None else holds

    def fails(self, condition: sympy.Basic) -> None:
        """Only the first path is ruled out by its checks of sizes. A later one needs a branch."""
        if self.has_inputs and self.decisions and self.graphs.body is self.graphs.root:
            self._passes(SymBool(SymNode(condition, self.sizes, bool, None)))
        else:
            super().fails(condition)

    def usually(
        self, condition: bool | SymBool, message: str, error: type[Exception] | None
    ) -> bool:
        if self._may_fail() and (self._is_handled() if error else self.has_inputs):
            return self._passes(condition)
        return super().usually(condition, message, error)

    def given(self, result: object) -> Any:
        if type(result) is torch.Size and self.symbols is Symbols.NONE:
            return torch.Size(map(plain, result))
        self._gave_symbol |= is_symbolic(result)
        if self.symbols is Symbols.NONE and type(result) is not list:
            return plain(result)
        if type(result) is SymBool:
            if (line := Line.of(users_frame())) in self.profile.compared:
                return self._passes(result, is_assumption=False)
            self._last_flag = result, line
        return super().given(result)

    def compared(self, flag: SymBool, line: Line) -> None:
        self.profile.compared.add(line)
        self._abandon(Retrace())

    def rejected_symbol(self, error: TypeError) -> None:
        if not self.has_inputs and self._last_flag and "SymBool" in str(error):
            # A bool has only two values, so each can have its path. `n > 1 and ...` gives one.
            self.compared(*self._last_flag)
        if not self.has_inputs or self.symbols is Symbols.NONE:
            super().rejected_symbol(error)
        else:
            self._abandon(NeedsPlainValues())

    def kept_text(self) -> NoReturn:
        if self.symbols is not Symbols.ALL:
            super().kept_text()
        self._abandon(NeedsPlainValues())

    def is_aside(self, frame: FrameType) -> bool:
        if words_an_error(frame):
            return not self.has_inputs
        return self.symbols is Symbols.ALL and super().is_aside(frame)

    def text_of_tensor(self, x: Tensor) -> str | None:
        """In an error's message it has this call's values, and then suits this call alone."""
        if not words_an_error(users_frame()):
            return super().text_of_tensor(x)
        self.quotes_data = True
        values = self.oracle.value(self.recorder.nodes(x)) if self.has_inputs else None
        return None if values is None else eagerly(repr, values)

    def _quoted(self, value: object) -> object:
        """What an error carries out of the trace: this call's value, if there is any telling."""
        if not isinstance(value, (FakeTensor, *SYMBOLIC)):
            return value
        self.quotes_data = True
        node = self.graphs.operand(self.recorder.nodes(value))
        if isinstance(node, Node):
            node = self.oracle.value(node) if self.has_inputs else None
        return UNKNOWN_TEXT if node is None else node

    def _abandon(self, retrace: Retrace) -> NoReturn:
        self._retrace = retrace
        raise retrace

    def _branch_if_handled(self, expr: sympy.Basic) -> bool | None:
        can_ask = all(map(self.graphs.made, expr.free_symbols))
        if can_ask and self._may_fail() and self._is_handled():
            return self._passes(SymBool(SymNode(expr, self.sizes, bool, None)))
        return None

    def _is_handled(self) -> bool:
        """Where every path is wanted, a handler that only raises is no better than a check."""
        if not self.profile.joins_handlers:
            return False
        found = is_handled(self.recorder.outermost, must_go_on=not self.has_inputs)
        self.profile.met_handler |= found
        return found

    def _may_fail(self) -> bool:
        """Whether a check made now may be a branch. `compile` waits until one has failed."""
        graphs, failing = self.graphs, self.profile.failing
        is_due = not self.has_inputs or (bool(failing) and Line.of(users_frame()) in failing)
        return is_due and graphs.body is graphs.root

    def _passes(self, condition: bool | SymBool, is_assumption: bool = True) -> bool:
        known = (
            condition
            if isinstance(condition, bool)
            else self.sizes.static_value(condition.node.expr)
        )
        if known is not None:
            return bool(known)
        assert isinstance(condition, SymBool)
        with unwatched():
            # A path that was traced before the line failed has other questions at this point.
            self._history = hash((self._history, "check"))
            condition, question = self._without_floats(condition), self._question(wants_value=False)
            side = self._answer(question, condition)
            return self._take(question, condition, side is None or bool(side), is_assumption)

    def _branch(self, condition: SymBool) -> bool:
        question = self._question(wants_value=False)
        side = self._answer(question, condition)
        if side is None:
            # Alternating ends any loop, whichever side leaves it.
            self._guesses[question.line] += 1
            side = self._guesses[question.line] % 2 == 0
        return self._take(question, condition, bool(side))

    def _value(self, number: SymInt) -> int:
        question = self._question(wants_value=True)
        values = self._values_of(number.node.expr)
        value = self._answer(question, number)
        if value is None:
            lowest = self.sizes.bound_sympy(number.node.expr).lower
            value = values[0] if values else int(max(lowest, 0))
        others = None if values is None else tuple(each for each in values if each != value)
        graphs = self.graphs
        decision = Decision(question, value, others, self._may_be_skipped())
        # Sympy would turn `2 * u == 6` round, and the runtime reports the left side as it is.
        holds = graphs.add(operator.eq, (graphs.operand(number), value), {}, number == value)
        self._record(decision, holds, sympy.Eq(number.node.expr, value))
        return value

    def _float(self, node: Node) -> float:
        """Decided by its bits, which the runtime can report exactly, NaN and all."""
        call = self.graphs.call
        with without_dispatch_modes():
            number = call(aten.scalar_tensor.default, (node,), {"dtype": torch.float64})
            bits = call(aten.view.dtype, (number, torch.int64), {})
            bits = call(aten._local_scalar_dense.default, (bits,), {})
        return struct.unpack("d", struct.pack("q", self._value(bits.meta["val"])))[0]

    def _without_floats(self, condition: SymBool) -> SymBool:
        """Sympy takes `not x > 0` for `x <= 0`, and then NaN would be on neither side."""
        if all(symbol.is_integer for symbol in condition.node.expr.free_symbols):
            return condition
        graphs = self.graphs
        with without_dispatch_modes():
            number = graphs.add(
                torch.sym_ite, (condition, 1, 0), {}, torch.sym_ite(condition, 1, 0)
            )
            flag = graphs.call(aten.scalar_tensor.default, (number,), {"dtype": torch.bool})
            return graphs.call(aten._local_scalar_dense.default, (flag,), {}).meta["val"]

    def _take(
        self, question: Question, condition: SymBool, side: bool, is_assumption: bool = False
    ) -> bool:
        holds = condition if side else torch.sym_not(condition)
        hinted = condition.node.hint is not None
        if hinted and condition.node.hint != side:
            for symbol in condition.node.expr.free_symbols:
                self.sizes.backed_var_to_val.pop(symbol, None)
        others = () if hinted and is_assumption else (not side,)
        decision = Decision(question, side, others, self._may_be_skipped(), is_assumption)
        self._record(decision, self.graphs.operand(holds), self._as_fact(holds))
        return side

    def _record(self, decision: Decision, holds: Node, fact: sympy.Basic) -> None:
        self.sizes.pin()
        message = f"the trace assumed {self.graphs.describe(fact)}"
        self.sizes.learn(fact, message)
        check = self.graphs.add(aten._assert_scalar.default, (holds, message), {}, None)
        check.meta["custom"] = {"path": len(self.decisions)}
        self.decisions.append(decision)
        # As text, since the hashes of -1 and -2 are equal.
        self._history = hash((decision.question, str(decision.answer)))

    def _may_be_skipped(self) -> bool:
        """Whether a call on this path might not run the code that is being traced."""
        return self.graphs.body is not self.graphs.root

    def _as_fact(self, holds: SymBool) -> sympy.Basic:
        """What the sizes can learn. `n != 0` says more as `n > 0`, which narrows a range."""
        expr = holds.node.expr
        if (
            isinstance(expr, sympy.Ne)
            and self.sizes.static_value(expr.lhs >= expr.rhs) is sympy.true
        ):
            return sympy.Gt(expr.lhs, expr.rhs)
        return expr

    def _question(self, wants_value: bool) -> Question:
        return Question(Line.of(users_frame()), self._history, wants_value)

    def _answer(self, question: Question, value: SymBool | SymInt) -> Answer | None:
        if question in self._forced:
            return self._forced[question]
        if value.node.hint is not None:
            return value.node.hint
        return self._in_this_call(value) if self.has_inputs else None

    def _in_this_call(self, value: SymBool | SymInt) -> Answer | None:
        return self.oracle.value(self.graphs.operand(value))

    def _values_of(self, expr: sympy.Expr) -> list[int] | None:
        bounds = self.sizes.bound_sympy(expr)
        if bounds.upper - bounds.lower > _MOST_VALUES_TO_LIST:
            return None
        values = range(int(bounds.lower), int(bounds.upper) + 1)
        if self.has_inputs:
            return list(values)
        return [x for x in values if self.sizes.static_value(sympy.Eq(expr, x)) is not sympy.false]


def _is_raised_by_model(error: Exception) -> bool:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or is_library(last.tb_frame.f_code.co_filename):
        return False
    listing = listing_of(last.tb_frame.f_code)
    return listing.name(listing.index(last.tb_lasti)) == "RAISE_VARARGS"
