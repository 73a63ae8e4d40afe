"""The guide that traces both sides of a branch into one path, where the core would take one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType
from typing import Any, NoReturn, Protocol

import sympy
import torch
from torch import SymBool, SymInt, Tensor
from torch.fx.experimental.sym_node import SymNode

from refimpl._torch_compat.patches import swapped
from refimpl.tracing.blocks.differences import Ending, OpenBlock
from refimpl.tracing.blocks.flow import Block, flow_at
from refimpl.tracing.blocks.lists import SomeOf
from refimpl.tracing.blocks.min_max import Extreme
from refimpl.tracing.blocks.open_blocks import OpenBlocks, Start
from refimpl.tracing.blocks.sides import Sides
from refimpl.tracing.code.frames import Line, unwatched, users_frame
from refimpl.tracing.origin import is_library
from refimpl.tracing.paths.chooser import Chooser
from refimpl.tracing.paths.decisions import Answer, Question, Retrace
from refimpl.tracing.recording.one_path import OnePath, equals
from refimpl.tracing.recording.sizes import Sizes
from refimpl.tracing.state.heap import inside

_LONGEST_GUESSED_LOOP = 64
# The modules that lie between the model's `if` and the question, if it is the model that asks.
_ASKING_FOR_TRUTH = (
    *(SymNode.__module__, Sizes.__module__, OnePath.__module__, swapped.__module__),
    *("refimpl.tracing.numbers.", "refimpl.tracing.paths.", "refimpl.tracing.blocks."),
)


class Awaited(Protocol):
    """The list of a comprehension, which is on its frame's stack until the model uses it."""

    def stepped(self, frame: FrameType, event: str) -> None: ...

    def arrived(self, items: object) -> SomeOf: ...

    def give_up(self) -> NoReturn: ...


class Merger(Chooser):
    """Where every path is wanted, each block is worth tracing."""

    awaited: Awaited | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.extremes: list[Line] = []
        self._asked: set[Line] = set()
        self._against_hints = 0

    @cached_property
    def blocks(self) -> OpenBlocks:
        return OpenBlocks(self.recorder, self.profile, self.identities)

    @contextmanager
    def choosing(self) -> Iterator[None]:
        with super().choosing(), self.blocks.following():
            yield

    def returned(self, outputs: Any) -> object:
        """Looks at all that outlives the call, for what a block made or left out of date."""
        if self.blocks.has_merged or self.extremes:
            with unwatched():
                heap = self.recorder.weights.heap
                stored = [x for change in heap.changes() for x in (change.key, change.new)]
                for value in inside([outputs, *stored], heap):
                    if type(value) is SomeOf:
                        self.blocks.refuse(value.line, "it appends to a list that is kept")
                    if type(value) is Extreme:
                        self.blocks.refuse(value.line, "its result is kept")
                    if isinstance(value, Tensor) and self.recorder.fakes.is_our_fake(value):
                        self.recorder.nodes(value)
        return super().returned(outputs)

    def stop_if_abandoned(self) -> None:
        super().stop_if_abandoned()
        if self.blocks.abandoned:
            raise Retrace from None
        self.blocks.maybe_aliases.check_attributes()

    def before_differentiating(self) -> None:
        super().before_differentiating()
        self.blocks.refuse_open("it takes or changes a gradient")

    def end_in(self, error: Exception) -> None:
        if self.extremes and Extreme.__name__ in str(error):
            self.blocks.refuse(self.extremes[-1], "a later line needs its result itself")
        super().end_in(error)

    def called(self, frame: FrameType) -> None:
        if self.awaited:
            self.awaited.give_up()
        self.blocks.called(frame)
        super().called(frame)

    def stepped(self, frame: FrameType, event: str, value: object) -> None:
        # First, since closing a block changes the counts of references that it compares.
        self.identities.after_instruction()
        if self.awaited:
            self.awaited.stepped(frame, event)
        self.blocks.stepped(frame, event, value)
        super().stepped(frame, event, value)

    def goes_on(self, count: int | SymInt, step: int) -> bool:
        is_long = not self.has_inputs and step >= _LONGEST_GUESSED_LOOP
        if is_long and isinstance(count, SymInt) and self._values_of(count.node.expr) is None:
            raise self.recorder.refusals.add(
                f"nothing bounds the length of a Python loop\n  {Line.of(users_frame())}\n"
                "Bound it with torch._check, or use refimpl.compile."
            )
        return bool(count > step)

    def enter(
        self,
        start: Start,
        block: Block,
        condition: SymBool,
        step: int | None = None,
        ending: Ending | None = None,
    ) -> OpenBlock:
        """Traces on inside a block that runs if `condition` holds."""
        self.sizes.pin()
        self._history = hash((self._history, start.line))
        opened = self.blocks.open(start, block, condition, step, ending)
        if condition.node.hint is False:
            opened.facts.enter_context(self._without_hints())
        self.watcher.follow(start.frame)
        start.frame.f_trace_lines = True
        self.require(self._as_fact(condition))
        return opened

    def may_join(self, line: Line) -> bool:
        """Whether `line` may have both its sides in this path."""
        return bool(self.profile.joins or self.blocks.open_loop) and self.blocks.may_merge(line)

    def took(self, line: Line, side: bool, is_of_sizes: bool = False) -> bool:
        """Notes a path's side of a line that it could have joined."""
        profile = self.profile
        sides = profile.sides.setdefault(line, set())
        had_both = len(sides) == 2
        sides.add(side)
        if line in self._asked:
            profile.repeated.add(line)
            # Among the items of a ragged list, a later call will take the other side.
            sides |= {not side} if is_of_sizes and profile.joins else set()
        self._asked.add(line)
        if not profile.joins and profile.paths_multiply:
            profile.start_joining()
            self._abandon(Retrace())
        if len(sides) == 2 and not had_both and self.may_join(line):
            self._abandon(Retrace())
        return side

    def answer(self, sym_node: SymNode) -> bool | int | float:
        return super().answer(self._unhinted(sym_node))

    def usually(self, condition: Any, message: str, error: type[Exception] | None) -> bool:
        return super().usually(SymBool(self._unhinted(condition.node)), message, error)

    def assume(self, condition: SymBool, message: str) -> bool:
        condition, expr = SymBool(self._unhinted(condition.node)), condition.node.expr
        if not self.blocks.open_loop or self.sizes.static_value(expr) is not None:
            return super().assume(condition, message)
        side = condition.node.hint is not False
        self.speculate(
            equals(expr, side), f"{message}: the trace assumed {self.graphs.describe(expr)}"
        )
        return side

    def speculate(self, fact: sympy.Basic, message: str, line: Line | None = None) -> None:
        """Relies on `fact` at every step of the open loop.

        If that fails, `line` is traced again with both its sides, or else the loop is unrolled.
        """
        if node := self.require(fact, message):
            node.meta["doubt"] = line or self.blocks.open_loop
            self.speculated.add(node.meta["doubt"])

    def _branch(self, condition: SymBool) -> bool:
        if (frame := _frame_that_branches()) is None:
            return super()._branch(condition)
        (flow, at), line = flow_at(frame), Line.of(frame)
        if self.blocks.open_loop and (side := flow.side_that_goes_on(at)) is not None:
            self.speculate(equals(condition.node.expr, side), "the model raises an error")
            return side
        if (block := flow.block_of_if(at)) and (not has_hint(condition) or self.may_join(line)):
            return self._run_or_skip(frame, block, condition)
        fork = None if block else flow.fork_of_if(at)
        if fork and self.may_join(line):
            if self._has_run(line, True) and self._has_run(line, False):
                Sides(self.blocks, self.enter, Start.of(frame), fork, condition)
                return fork.first.runs_when
            if self.blocks.open_loop:
                return self._at_every_step(line, condition, bool(self._in_this_call(condition)))
        side = super()._branch(condition)
        return self.took(line, side, has_hint(condition)) if block or fork else side

    def _has_run(self, line: Line, side: bool) -> bool:
        """Code that has never run isn't traced: it might print, or warn, of what didn't happen."""
        profile = self.profile
        has_failed = self.blocks.open_loop and line in profile.failing
        is_known = line in profile.trusted or side in profile.sides.get(line, ())
        return bool(is_known or has_failed or not self.has_inputs)

    def _at_every_step(self, line: Line, condition: SymBool, side: bool) -> bool:
        fact = equals(condition.node.expr, side)
        self.speculate(fact, f"the trace assumed {self.graphs.describe(fact)}", line)
        return side

    def _run_or_skip(self, frame: FrameType, block: Block, condition: SymBool) -> bool:
        line, runs_when, blocks = Line.of(frame), block.runs_when, self.blocks
        can_merge = blocks.can_merge(line)
        if can_merge and self._has_run(line, runs_when):
            runs = True
        elif can_merge and blocks.open_loop:
            if not (runs := self._in_this_call(condition) == runs_when):
                return self._at_every_step(line, condition, not runs_when)
        else:
            runs = self._answer(self._question(wants_value=False), condition) == runs_when
        if runs and can_merge:
            self.enter(Start.of(frame), block, condition if runs_when else torch.sym_not(condition))
            return runs_when
        if runs:
            blocks.ran.add(line)
        elif can_merge:
            blocks.skipped.add(line)
        side = self._take(self._question(wants_value=False), condition, runs == runs_when)
        return self.took(line, side, has_hint(condition))

    def _question(self, wants_value: bool) -> Question:
        if loop := self.blocks.open_loop:
            self.blocks.refuse(loop, "a step needs a run-time value in Python")
        return super()._question(wants_value)

    @contextmanager
    def _without_hints(self) -> Iterator[None]:
        """For a block that the example's sizes skip: they say nothing of what holds inside it."""
        hints = dict(self.sizes.backed_var_to_val)
        self.sizes.backed_var_to_val.clear()
        self._against_hints += 1
        try:
            yield
        finally:
            self._against_hints -= 1
            self.sizes.backed_var_to_val.update(hints)

    def _unhinted(self, node: SymNode) -> SymNode:
        return SymNode(node.expr, self.sizes, node.pytype, None) if self._against_hints else node

    def _in_this_call(self, value: SymBool | SymInt) -> Answer | None:
        is_reached = all(map(self.oracle.value, self.blocks.conditions))
        return super()._in_this_call(value) if is_reached else None

    def _may_be_skipped(self) -> bool:
        return bool(self.blocks.conditions) or super()._may_be_skipped()


def has_hint(value: object) -> bool:
    """Whether it depends on the inputs' sizes alone."""
    return isinstance(value, SymInt | SymBool) and value.node.hint is not None


def _frame_that_branches() -> FrameType | None:
    """The model's frame, if the question is the truth of a value that it holds."""
    frame: FrameType | None = sys._getframe()
    names = set()
    while frame is not None and is_library(frame.f_code.co_filename):
        names.add(frame.f_code.co_name)
        module = frame.f_globals["__name__"]
        if module != "torch" and not module.startswith(_ASKING_FOR_TRUTH):
            return None
        frame = frame.f_back
    return frame if "__bool__" in names and "settled" not in names else None
