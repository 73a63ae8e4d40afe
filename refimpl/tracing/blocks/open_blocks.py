"""Traces `if condition: block` once for both sides, as a `cond` in the graph.

The block runs on the assumption that the condition holds. Where the two sides meet again, the
Python state is compared with what it was before, which is what skipping would have left. Written
tensors and rebound locals become results of the `cond`. Any other difference can't be put in a
graph: the trace starts again, and the line is a branch between paths.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from torch import SymBool, Tensor
from torch.fx import Node

from refimpl._torch_compat.patches import swapped
from refimpl.tracing.blocks.cutting import Cut
from refimpl.tracing.blocks.differences import (
    UNBOUND,
    CondResult,
    Differences,
    Ending,
    OpenBlock,
    operand_of,
)
from refimpl.tracing.blocks.flow import Block, flow_at
from refimpl.tracing.blocks.maybe_aliases import MaybeAliases
from refimpl.tracing.blocks.memory import BlockMemory
from refimpl.tracing.blocks.snapshot import Snapshot
from refimpl.tracing.blocks.totals import Total, settle_totals_read_by
from refimpl.tracing.calls.gradients import depends_on_trained
from refimpl.tracing.code.frames import Line
from refimpl.tracing.numbers.identity import Identities
from refimpl.tracing.paths.decisions import BranchProfile, Retrace
from refimpl.tracing.recording.recorder import Recorder

_DEEPEST = 4


class Start(NamedTuple):
    """Where a block starts, and the frame's variables there."""

    frame: FrameType
    at: int
    line: Line
    variables: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> "Start":
        # The one with no name is the iterator of a comprehension.
        variables = {name: x for name, x in frame.f_locals.items() if name.isidentifier()}
        return cls(frame, flow_at(frame)[1], Line.of(frame), variables)


class OpenBlocks:
    def __init__(self, recorder: Recorder, profile: BranchProfile, identities: Identities) -> None:
        self._recorder, self._profile = recorder, profile
        self.memory = BlockMemory(recorder, self.refuse)
        self.maybe_aliases = MaybeAliases(recorder, identities, self.refuse)
        self._open: list[OpenBlock] = []
        self._replaced: list[tuple[list[object], list[object], Line]] = []
        self.frames_with_totals: set[FrameType] = set()
        self.skipped: set[Line] = set()
        self.ran: set[Line] = set()
        self.rolled: set[Line] = set()
        self.abandoned = self.has_merged = False

    @property
    def conditions(self) -> list[Node]:
        """What must hold for the code that is being traced to run at all."""
        return [each.cut.condition for each in self._open]

    @property
    def innermost(self) -> OpenBlock:
        return self._open[-1]

    @property
    def open_loop(self) -> Line | None:
        """The innermost loop that is being traced once for all its steps."""
        return next((x.line for x in reversed(self._open) if x.line in self.rolled), None)

    @contextmanager
    def following(self) -> Iterator[None]:
        def changing(change: Callable[..., None], tensor: Tensor, *args: object) -> None:
            self.changing(tensor)
            change(tensor, *args)

        aliases = self._recorder.aliases
        try:
            with (
                self.memory.following(),
                swapped((aliases, "become"), changing),
                swapped((aliases, "rebind"), changing),
            ):
                yield
        finally:
            for each in reversed(self._open):
                each.facts.close()
        for each in self._open:
            self.refuse(each.line, "it doesn't come back to where the other side goes on")
        for node, line in self.memory.moved.items():
            if node.users:
                self.refuse(line, "a size that it makes is kept for later")

    def changing(self, tensor: Tensor) -> None:
        """Called before the model changes what no `cond` can, such as the tensor's shape."""
        self.maybe_aliases.told_apart(tensor)
        slot = self._recorder.aliases.slot(tensor)
        if self._open and not self.memory.is_new(slot, self._open[-1].cut):
            self.refuse(self._open[-1].line, "it changes more of a tensor than its values")

    def refuse_open(self, reason: str) -> None:
        if self._open:
            self.refuse(self._open[-1].line, reason)

    @property
    def may_open(self) -> bool:
        graphs = self._recorder.graphs
        return graphs.body is graphs.root and len(self._open) < _DEEPEST

    def may_merge(self, line: Line) -> bool:
        return self.may_open and line not in self._profile.refused

    def can_merge(self, line: Line) -> bool:
        """Whether the block that `line` is about to run can be merged."""
        return self.may_merge(line) and (line in self.ran or line not in self._profile.warming)

    def open(
        self,
        start: Start,
        block: Block,
        condition: SymBool,
        step: int | None = None,
        ending: Ending | None = None,
    ) -> OpenBlock:
        """Starts a block that runs if `condition` holds. What is learnt in it is then forgotten."""
        recorder, (frame, at, line, present) = self._recorder, start
        flow, _ = flow_at(frame)
        names = flow.live_locals(block.join) | {block.returns or ""}
        variables = {name: present.get(name, UNBOUND) for name in sorted(names)}
        heap = Snapshot(frame, present)
        # The skipping side passes these on, so their nodes must come before the block.
        passed = sorted(names & {*flow.set_by(at, block), block.returns or ""})
        operands = {name: operand_of(recorder, variables[name]) for name in passed}
        cut = Cut(recorder, recorder.graphs.operand(condition))
        in_loop = flow.is_in_loop(at)
        opened = OpenBlock(
            frame, block, line, step, in_loop, condition, variables, operands, cut, heap, ending
        )
        self._open.append(opened)
        self.memory.journals.append({})
        opened.facts.enter_context(recorder.sizes.forgetting())
        return opened

    def called(self, frame: FrameType) -> None:
        for each in self._open:
            each.heap.add_frame(frame)

    def stepped(self, frame: FrameType, event: str, value: Any) -> None:
        while self._replaced:
            entry = self._replaced.pop()
            # The entry and the call hold the list. Nothing else may, as it has a stand-in now.
            if sys.getrefcount(entry[0]) > 2:
                entry[0][:] = entry[1]
                self.refuse(entry[2], "it appends to a list that has another name")
        rebound: dict[str, object] = {}
        while self._open and self._open[-1].frame is frame and not self.abandoned:
            top = self._open[-1]
            if event == "exception" and not issubclass(value[0], StopIteration):
                self._raised(top, value[1])
            if not (top.ending.is_due(event) if top.ending else has_reached_join(top, event)):
                break
            if top.ending:
                top.ending.end(frame.f_locals | rebound, event, value)
            else:
                found = self.differences()
                self.close(found, found.in_python(frame.f_locals | rebound, value))
            rebound |= top.rebound
        if event == "opcode" and frame in self.frames_with_totals and not self.abandoned:
            rebound |= settle_totals_read_by(frame, frame.f_locals | rebound)
        if rebound:
            # Last, since reading f_locals again would undo this.
            frame.f_locals.update(rebound)

    def refuse(self, line: Line, reason: str, may_pass: bool = False) -> NoReturn:
        """A reason that `may_pass` might hold only for the first block of a loop that runs."""
        if line in self.rolled:
            self._profile.unrolled.setdefault(line, reason)
        elif may_pass and line not in self._profile.warming:
            self._profile.warming.add(line)
        else:
            self._profile.refused.setdefault(line, reason)
        self._retrace()

    def _retrace(self) -> NoReturn:
        self.abandoned = True
        for each in reversed(self._open):
            each.heap.restore()
        raise Retrace

    def _raised(self, top: OpenBlock, error: BaseException) -> NoReturn:
        if type(error) is Retrace:
            self._retrace()
        if top.step:
            self._profile.ends[top.line] = top.step
            self._retrace()
        self.refuse(top.line, f"it may raise {type(error).__name__}")

    def differences(self) -> Differences:
        """Those that the innermost block has made."""
        top, resizes = self.innermost, self._profile.joins
        refuse = partial(self.refuse, top.line)
        return Differences(top, self._recorder, self.memory, self.maybe_aliases, refuse, resizes)

    def discard(self) -> None:
        """Takes back all that the innermost block did, but for its variables."""
        self.memory.take_back()
        top = self._leave()
        top.heap.restore()
        top.cut.discard()

    def _leave(self) -> OpenBlock:
        top = self._open.pop()
        self.memory.journals.pop()
        top.facts.close()
        self.memory.moved |= dict.fromkeys(top.cut.inside(), top.line)
        return top

    def close(self, found: Differences, in_python: Iterable[CondResult]) -> None:
        """Makes the innermost block a `cond`."""
        results = [*in_python, *found.in_memory()]
        self._replaced += found.replaced_lists
        top = self._leave()
        is_trained = partial(depends_on_trained, self._recorder)
        trained = [
            all(isinstance(x, Node) and is_trained(x) for x in (r.after, r.before)) for r in results
        ]
        sides = ([getattr(r, side) for r in results] for side in ("after", "before", "val"))
        for result, node, is_sure in zip(results, top.cut.finish(*sides), trained, strict=True):
            result.use(node)
            if not is_sure:
                self.maybe_aliases.may_lack_gradient[node] = top.line
        self.has_merged = True
        if Total in map(type, top.rebound.values()):
            self.frames_with_totals.add(top.frame)
        self._profile.trusted.add(top.line)
        if top.line in self.skipped:
            self._retrace()


def has_reached_join(block: OpenBlock, event: str) -> bool:
    if block.code.join is None:
        return event == "return"
    return event in ("line", "opcode") and flow_at(block.frame)[1] == block.code.join
