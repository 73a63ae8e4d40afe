"""The shape environment that takes a side wherever Python asks about a run-time value."""

import logging
import operator
import struct
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
from torch import SymBool, SymInt, Tensor
from torch.fx import Node
from torch.fx.experimental import sym_node as sym_node_module
from torch.fx.experimental.sym_node import SymNode

from refimpl._torch_compat import pytree, without_dispatch_modes
from refimpl.errors import RefimplError, TraceError
from refimpl.tracing.paths.blocks import Blocks
from refimpl.tracing.paths.bytecode import Block, listing_of, position_of
from refimpl.tracing.paths.decisions import Answer, Decision, Lessons, Question, Retrace
from refimpl.tracing.paths.frames import Line, Watcher, is_users, unwatched, users_frame
from refimpl.tracing.paths.lists import SomeOf
from refimpl.tracing.paths.oracle import Oracle
from refimpl.tracing.paths.stand_ins import UNKNOWN_TEXT, StandIns
from refimpl.tracing.sizes import Sizes

aten = torch.ops.aten

_MOST_VALUES_TO_LIST = 4096
_LONGEST_GUESSED_LOOP = 64


class NeedsPlainValues(Retrace):
    """The model failed on a stand-in for a number, or kept one for a text."""


class Chooser(Sizes):
    """An answer is `forced`, or else comes from running the graph so far on `inputs`.

    With `inputs=None` every path is wanted, so any answer will do and each block is worth tracing.
    """

    def __init__(
        self,
        forced: Mapping[Question, Answer],
        inputs: Sequence[Any] | None,
        lessons: Lessons,
        symbolic: bool,
    ) -> None:
        super().__init__()
        self.lessons = lessons
        self.decisions: list[Decision] = []
        self.raised: Exception | None = None
        self.quotes_data = False
        self._forced, self._inputs = forced, inputs
        self._stand_ins = StandIns(self, symbolic)
        self._guesses: Counter[Line] = Counter()
        self._history = hash(symbolic)
        self._ranges_when_frozen: dict[sympy.Symbol, Any] = {}

    def again(self) -> "Chooser":
        answers = {decision.question: decision.answer for decision in self.decisions}
        return Chooser(answers, self._inputs, self.lessons, self._stand_ins.symbolic)

    @property
    def has_inputs(self) -> bool:
        return self._inputs is not None

    def run(self, call: Callable[[], Any]) -> Any:
        """Runs the model. If it raises after a decision, the path ends there with no outputs."""
        self.blocks = Blocks(self.recorder, self.lessons)
        self._watcher = Watcher(self.blocks, self._stand_ins.builtins)
        placeholders = self.recorder.graphs.root.graph.find_nodes(op="placeholder")
        self._oracle = Oracle(
            self.recorder, dict(zip(placeholders, self._inputs or (), strict=False))
        )
        with self.blocks.following():
            try:
                with self._stand_ins.installed(), self._watcher.watching():
                    outputs = self._plain(call())
            except Exception as error:
                outputs = self._end_in(error)
            if self.blocks.abandoned:
                raise Retrace
        self.var_to_range |= self._ranges_when_frozen
        return outputs

    def decide(self, sym_node: SymNode) -> bool | int | float:
        expr = sym_node.expr
        if not all(map(self.recorder.graphs.made, expr.free_symbols)):
            return super().decide(sym_node)
        with unwatched():
            if sym_node.pytype is bool:
                return self._branch(self._without_floats(SymBool(sym_node)))
            if sym_node.pytype is float:
                return self._float(self.recorder.graphs.operand(torch.SymFloat(sym_node)))
            if sym_node.hint is not None and not self._ranges_when_frozen and expr.is_Symbol:
                # An input's size is now static, and another size is another trace.
                return super().decide(sym_node)
            return self._value(SymInt(sym_node))

    def assume(self, condition: SymBool, message: str) -> bool:
        expr = condition.node.expr
        is_open = self.static_value(expr) is None
        if not is_open or not all(map(self.recorder.graphs.made, expr.free_symbols)):
            return super().assume(condition, message)
        question = self._question(wants_value=False)
        side = self._answer(question, condition)
        return self._take(question, condition, side is None or bool(side), is_assumption=True)

    def goes_on(self, count: int | SymInt, step: int) -> bool:
        is_long = not self.has_inputs and step >= _LONGEST_GUESSED_LOOP
        if is_long and isinstance(count, SymInt) and self._values_of(count.node.expr) is None:
            raise TraceError(
                f"nothing bounds the length of a Python loop\n  {Line.of(users_frame())}\n"
                "Bound it with torch._check, or use refimpl.compile."
            )
        return bool(count > step)

    def quoted(self, tensor: Tensor) -> Tensor | None:
        """The values of `tensor` for an error's message, which then suits this call alone."""
        self.quotes_data = True
        return None if self._inputs is None else self._oracle.value(self.recorder.nodes(tensor))

    def enter(self, frame: FrameType, block: Block, condition: SymBool, step: int | None) -> None:
        """Traces on inside a block that runs if `condition` holds."""
        self._freeze()
        self._history = hash((self._history, Line.of(frame)))
        self.blocks.open(frame, block, condition, step)
        self._watcher.follow(frame)
        self.require(self._as_fact(condition))

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        """Replacing a size rewrites every earlier node, which must also serve the other side."""
        if a not in self._ranges_when_frozen:
            super()._set_replacement(a, tgt, msg)

    def _freeze(self) -> None:
        for symbol in self.var_to_range.keys() - self._ranges_when_frozen.keys():
            self._ranges_when_frozen[symbol] = self.var_to_range[symbol]

    def _branch(self, condition: SymBool) -> bool:
        question = self._question(wants_value=False)
        line, frame = question.line, _frame_that_branches()
        block = None
        if frame is not None and condition.node.hint is None:
            listing, at = position_of(frame)
            block = listing.block_of_if(at)
        can_merge = block is not None and self.blocks.can_merge(line)
        is_trusted = can_merge and (line in self.lessons.trusted or self._inputs is None)
        side = None if is_trusted else self._answer(question, condition)
        # A block that has never run isn't traced: it might print, or warn, of what didn't happen.
        if frame and block and can_merge and (is_trusted or side == block.runs_when):
            self.enter(
                frame, block, condition if block.runs_when else torch.sym_not(condition), None
            )
            return block.runs_when
        if side is None:
            # Alternating ends any loop, whichever side leaves it.
            self._guesses[line] += 1
            side = not block.runs_when if block else self._guesses[line] % 2 == 0
        if block is not None and side == block.runs_when:
            self.blocks.ran.add(line)
        elif can_merge:
            self.blocks.skipped.add(line)
        return self._take(question, condition, bool(side))

    def _value(self, number: SymInt) -> int:
        question = self._question(wants_value=True)
        values = self._values_of(number.node.expr)
        value = self._answer(question, number)
        if value is None:
            lowest = self.bound_sympy(number.node.expr).lower
            value = values[0] if values else int(max(lowest, 0))
        others = None if values is None else tuple(each for each in values if each != value)
        graphs = self.recorder.graphs
        decision = Decision(question, value, others, self._is_in_block())
        # Sympy would turn `2 * u == 6` round, and the runtime reports the left side as it is.
        holds = graphs.add(operator.eq, (graphs.operand(number), value), {}, number == value)
        self._record(decision, holds, sympy.Eq(number.node.expr, value))
        return value

    def _float(self, node: Node) -> float:
        """Decided by its bits, which the runtime can report exactly, NaN and all."""
        call = self.recorder.graphs.call
        with without_dispatch_modes():
            number = call(aten.scalar_tensor.default, (node,), {"dtype": torch.float64})
            bits = call(aten.view.dtype, (number, torch.int64), {})
            bits = call(aten._local_scalar_dense.default, (bits,), {})
        return struct.unpack("d", struct.pack("q", self._value(bits.meta["val"])))[0]

    def _without_floats(self, condition: SymBool) -> SymBool:
        """Sympy takes `not x > 0` for `x <= 0`, and then NaN would be on neither side."""
        if all(symbol.is_integer for symbol in condition.node.expr.free_symbols):
            return condition
        graphs = self.recorder.graphs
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
                self.backed_var_to_val.pop(symbol, None)
        others = () if hinted and is_assumption else (not side,)
        decision = Decision(question, side, others, self._is_in_block(), is_assumption)
        self._record(decision, self.recorder.graphs.operand(holds), self._as_fact(holds))
        return side

    def _record(self, decision: Decision, holds: Node, fact: sympy.Basic) -> None:
        self._freeze()
        message = f"the trace assumed {self.describe(fact)}"
        super(Sizes, self).guard_or_defer_runtime_assert(fact, message)
        check = self.recorder.graphs.add(aten._assert_scalar.default, (holds, message), {}, None)
        check.meta["custom"] = {"path": len(self.decisions)}
        self.decisions.append(decision)
        # As text, since the hashes of -1 and -2 are equal.
        self._history = hash((decision.question, str(decision.answer)))

    def _is_in_block(self) -> bool:
        graphs = self.recorder.graphs
        return bool(self.blocks.conditions) or graphs.body is not graphs.root

    def _as_fact(self, holds: SymBool) -> sympy.Basic:
        """What the sizes can learn. `n != 0` says more as `n > 0`, which narrows a range."""
        expr = holds.node.expr
        if isinstance(expr, sympy.Ne) and self.static_value(expr.lhs >= expr.rhs) is sympy.true:
            return sympy.Gt(expr.lhs, expr.rhs)
        return expr

    def _question(self, wants_value: bool) -> Question:
        return Question(Line.of(users_frame()), self._history, wants_value)

    def _answer(self, question: Question, value: SymBool | SymInt) -> Answer | None:
        if question in self._forced:
            return self._forced[question]
        if value.node.hint is not None:
            return value.node.hint
        if self._inputs is None or not all(map(self._oracle.value, self.blocks.conditions)):
            return None
        return self._oracle.value(self.recorder.graphs.operand(value))

    def _values_of(self, expr: sympy.Expr) -> list[int] | None:
        bounds = self.bound_sympy(expr)
        if bounds.upper - bounds.lower > _MOST_VALUES_TO_LIST:
            return None
        values = range(int(bounds.lower), int(bounds.upper) + 1)
        if self._inputs is not None:
            return list(values)
        return [x for x in values if self.static_value(sympy.Eq(expr, x)) is not sympy.false]

    def _plain(self, outputs: Any) -> Any:
        """Outputs with no stand-in, each read once so that any that a block kept is noticed."""
        with unwatched():
            if any(type(leaf) is SomeOf for leaf in pytree.tree_leaves(outputs)):
                outputs = pytree.tree_map_only(SomeOf, list, outputs)
            for leaf in pytree.tree_leaves(outputs):
                if isinstance(leaf, str) and UNKNOWN_TEXT in leaf:
                    raise NeedsPlainValues
                if isinstance(leaf, Tensor):
                    self.recorder.nodes(leaf)
        return outputs

    def _end_in(self, error: Exception) -> tuple[()]:
        if self.blocks.abandoned:
            raise Retrace from None
        meant = _is_raised_by_model(error) and not isinstance(error, TypeError)
        lacks_text = self.has_inputs and UNKNOWN_TEXT in str(error)
        if self._stand_ins.used and (not meant or lacks_text):
            logging.getLogger("refimpl").info("tracing again with plain numbers, after %r", error)
            raise NeedsPlainValues from None
        if isinstance(error, RefimplError) or not self.decisions:
            raise error
        self.raised = error
        return ()


def _frame_that_branches() -> FrameType | None:
    """The model's frame, if the question is the truth of a value that it holds."""
    frame: FrameType | None = sys._getframe()
    names = set()
    while frame is not None and not is_users(frame.f_code.co_filename):
        names.add(frame.f_code.co_name)
        module = frame.f_globals["__name__"]
        if module not in _ASKING_FOR_TRUTH:
            return None
        frame = frame.f_back
    return frame if "__bool__" in names and "settled" not in names else None


_ASKING_FOR_TRUTH = {
    *("torch", sym_node_module.__name__, "refimpl.tracing.scope", Sizes.__module__),
    *(__name__, StandIns.__module__, SomeOf.__module__),
}


def _is_raised_by_model(error: Exception) -> bool:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not is_users(last.tb_frame.f_code.co_filename):
        return False
    listing = listing_of(last.tb_frame.f_code)
    return listing.name(listing.index(last.tb_lasti)) == "RAISE_VARARGS"
