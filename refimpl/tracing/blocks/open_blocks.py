"""Traces `if condition: block` once for both sides, as a `cond` in the graph.

The block runs on the assumption that the condition holds. Where the two sides meet again, the
Python state is compared with what it was before, which is what skipping would have left. Written
tensors and rebound locals become results of the `cond`. Any other difference can't be put in a
graph: the trace starts again, and the line is a branch between paths.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from torch import SymBool, Tensor
from torch.fx import Node

from refimpl._torch_compat.patches import swapped
from refimpl.tracing.blocks.cutting import Cut
from refimpl.tracing.blocks.differences import UNBOUND, Differences, OpenBlock, operand_of
from refimpl.tracing.blocks.flow import Block, flow_at
from refimpl.tracing.blocks.memory import Memory
from refimpl.tracing.blocks.snapshot import Snapshot
from refimpl.tracing.blocks.totals import Total, settle_totals_read_by
from refimpl.tracing.blocks.twins import Twins
from refimpl.tracing.calls.gradients import depends_on_trained
from refimpl.tracing.code.frames import Line
from refimpl.tracing.numbers.identity import Identities
from refimpl.tracing.paths.decisions import Lessons, Retrace
from refimpl.tracing.recording.recorder import Recorder

_DEEPEST = 4


class Blocks:
    def __init__(self, recorder: Recorder, lessons: Lessons, identities: Identities) -> None:
        self._recorder, self._lessons = recorder, lessons
        self.memory = Memory(recorder, self.refuse)
        self.twins = Twins(recorder, identities, self.refuse)
        self._open: list[OpenBlock] = []
        self._replaced: list[tuple[list[Any], list[Any], Line]] = []
        self._frames_with_totals: set[FrameType] = set()
        self.skipped: set[Line] = set()
        self.ran: set[Line] = set()
        self.abandoned = self.has_merged = False

    @property
    def conditions(self) -> list[Node]:
        """What must hold for the code that is being traced to run at all."""
        return [each.cut.condition for each in self._open]

    @contextmanager
    def following(self) -> Iterator[None]:
        def changing(change: Callable[..., None], tensor: Tensor, *args: Any) -> None:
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
        self.twins.told_apart(tensor)
        slot = self._recorder.aliases.slot(tensor)
        if self._open and not self.memory.is_new(slot, self._open[-1].cut):
            self.refuse(self._open[-1].line, "it changes more of a tensor than its values")

    def refuse_open(self, reason: str) -> None:
        if self._open:
            self.refuse(self._open[-1].line, reason)

    def may_merge(self, line: Line) -> bool:
        graphs = self._recorder.graphs
        has_room = graphs.body is graphs.root and len(self._open) < _DEEPEST
        return has_room and line not in self._lessons.refused

    def can_merge(self, line: Line) -> bool:
        """Whether the block that `line` is about to run can be merged."""
        return self.may_merge(line) and (line in self.ran or line not in self._lessons.warming)

    def open(
        self, frame: FrameType, block: Block, condition: SymBool, step: int | None = None
    ) -> ExitStack:
        """Starts a block that runs if `condition` holds. What is learnt in it is then forgotten."""
        recorder = self._recorder
        flow, at = flow_at(frame)
        names = flow.live_locals(block.join) | {block.returns or ""}
        variables = {name: frame.f_locals.get(name, UNBOUND) for name in sorted(names)}
        heap = Snapshot(frame)
        # The skipping side passes these on, so their nodes must come before the block.
        passed = sorted(names & {*flow.set_by(at, block), block.returns or ""})
        operands = {name: operand_of(recorder, variables[name]) for name in passed}
        cut = Cut(recorder, recorder.graphs.operand(condition))
        in_loop = flow.is_in_loop(at)
        opened = OpenBlock(
            frame, block, Line.of(frame), step, in_loop, condition, variables, operands, cut, heap
        )
        self._open.append(opened)
        self.memory.journals.append({})
        opened.facts.enter_context(recorder.sizes.forgetting())
        return opened.facts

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
        rebound: dict[str, Any] = {}
        while self._open and self._open[-1].frame is frame and not self.abandoned:
            top = self._open[-1]
            if event == "exception" and not issubclass(value[0], StopIteration):
                self._raised(top, value[1])
            ends = event == "return" and top.code.join is None
            if not ends and (event != "opcode" or flow_at(frame)[1] != top.code.join):
                break
            self._close(top, frame.f_locals | rebound, value)
            rebound |= top.rebound
        if event == "opcode" and frame in self._frames_with_totals and not self.abandoned:
            rebound |= settle_totals_read_by(frame, frame.f_locals | rebound)
        if rebound:
            # Last, since reading f_locals again would undo this.
            frame.f_locals.update(rebound)

    def refuse(self, line: Line, reason: str, may_pass: bool = False) -> NoReturn:
        """A reason that `may_pass` might hold only for the first block of a loop that runs."""
        if may_pass and line not in self._lessons.warming:
            self._lessons.warming.add(line)
        else:
            self._lessons.refused.setdefault(line, reason)
        self._retrace()

    def _retrace(self) -> NoReturn:
        self.abandoned = True
        for each in reversed(self._open):
            each.heap.restore()
        raise Retrace

    def _raised(self, top: OpenBlock, error: BaseException) -> NoReturn:
        if top.step:
            self._lessons.ends[top.line] = top.step
            self._retrace()
        self.refuse(top.line, f"it may raise {type(error).__name__}")

    def _close(self, top: OpenBlock, variables: dict[str, Any], returned: Any) -> None:
        found = Differences(
            top, self._recorder, self.memory, self.twins, partial(self.refuse, top.line)
        )
        results = [*found.in_python(variables, returned), *found.in_memory()]
        self._replaced += found.replaced_lists
        self.memory.journals.pop()
        top.facts.close()
        self._open.pop()
        self.memory.moved |= dict.fromkeys(top.cut.inside(), top.line)
        is_trained = partial(depends_on_trained, self._recorder)
        trained = [
            all(isinstance(x, Node) and is_trained(x) for x in (r.after, r.before)) for r in results
        ]
        sides = ([getattr(r, side) for r in results] for side in ("after", "before", "val"))
        for result, node, is_sure in zip(results, top.cut.finish(*sides), trained, strict=True):
            result.use(node)
            if not is_sure:
                self.twins.may_lack_gradient[node] = top.line
        self.has_merged = True
        if Total in map(type, top.rebound.values()):
            self._frames_with_totals.add(top.frame)
        self._lessons.trusted.add(top.line)
        if top.line in self.skipped:
            self._retrace()
