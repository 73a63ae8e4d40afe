"""The guide that traces a block once for both sides, where the core would take one side."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor
from torch.fx.experimental.sym_node import SymNode

from refimpl._torch_compat.patches import swapped
from refimpl.tracing.blocks.flow import Block, flow_at
from refimpl.tracing.blocks.lists import SomeOf
from refimpl.tracing.blocks.open_blocks import Blocks
from refimpl.tracing.code.frames import Line, unwatched, users_frame
from refimpl.tracing.origin import is_library
from refimpl.tracing.paths.chooser import Chooser
from refimpl.tracing.paths.decisions import Answer, Retrace
from refimpl.tracing.recording.one_path import OnePath
from refimpl.tracing.recording.sizes import Sizes
from refimpl.tracing.state.heap import inside

_LONGEST_GUESSED_LOOP = 64
# The modules that lie between the model's `if` and the question, if it is the model that asks.
_ASKING_FOR_TRUTH = (
    *(SymNode.__module__, Sizes.__module__, OnePath.__module__, swapped.__module__),
    *("refimpl.tracing.numbers.", "refimpl.tracing.paths.", "refimpl.tracing.blocks."),
)


class Merger(Chooser):
    """Where every path is wanted, each block is worth tracing."""

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.recorder, self.lessons, self.identities)

    @contextmanager
    def choosing(self) -> Iterator[None]:
        with super().choosing(), self.blocks.following():
            yield

    def returned(self, outputs: Any) -> Any:
        """Looks at all that outlives the call, for what a block made or left out of date."""
        if self.blocks.has_merged:
            with unwatched():
                heap = self.recorder.weights.heap
                stored = [x for change in heap.changes() for x in (change.key, change.new)]
                for value in inside([outputs, *stored], heap):
                    if type(value) is SomeOf:
                        self.blocks.refuse(value.line, "it appends to a list that is kept")
                    if isinstance(value, Tensor) and self.recorder.fakes.is_our_fake(value):
                        self.recorder.nodes(value)
        return super().returned(outputs)

    def stop_if_abandoned(self) -> None:
        super().stop_if_abandoned()
        if self.blocks.abandoned:
            raise Retrace from None
        self.blocks.twins.check_attributes()

    def before_differentiating(self) -> None:
        super().before_differentiating()
        self.blocks.refuse_open("it takes or changes a gradient")

    def called(self, frame: FrameType) -> None:
        self.blocks.called(frame)
        super().called(frame)

    def stepped(self, frame: FrameType, event: str, value: Any) -> None:
        # First, since closing a block changes the counts of references that it compares.
        self.identities.after_instruction()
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

    def enter(self, frame: FrameType, block: Block, condition: SymBool, step: int | None) -> None:
        """Traces on inside a block that runs if `condition` holds."""
        self.sizes.pin()
        self._history = hash((self._history, Line.of(frame)))
        self.blocks.open(frame, block, condition, step)
        self.watcher.follow(frame)
        self.require(self._as_fact(condition))

    def _branch(self, condition: SymBool) -> bool:
        frame = _frame_that_branches() if condition.node.hint is None else None
        flow, at = flow_at(frame) if frame else (None, 0)
        if frame is None or flow is None or (block := flow.block_of_if(at)) is None:
            return super()._branch(condition)
        question = self._question(wants_value=False)
        line, runs_when = question.line, block.runs_when
        can_merge = self.blocks.can_merge(line)
        is_trusted = can_merge and (line in self.lessons.trusted or not self.has_inputs)
        # A block that has never run isn't traced: it might print, or warn, of what didn't happen.
        runs = is_trusted or self._answer(question, condition) == runs_when
        if runs and can_merge:
            self.enter(frame, block, condition if runs_when else torch.sym_not(condition), None)
            return runs_when
        if runs:
            self.blocks.ran.add(line)
        elif can_merge:
            self.blocks.skipped.add(line)
        return self._take(question, condition, runs == runs_when)

    def _in_this_call(self, value: SymBool | SymInt) -> Answer | None:
        is_reached = all(map(self.oracle.value, self.blocks.conditions))
        return super()._in_this_call(value) if is_reached else None

    def _may_be_skipped(self) -> bool:
        return bool(self.blocks.conditions) or super()._may_be_skipped()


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
