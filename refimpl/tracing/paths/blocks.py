"""Traces `if condition: block` once for both sides, as a `cond` in the graph.

The block runs on the assumption that the condition holds. Where the two sides meet again, the
Python state is compared with what it was before, which is what skipping would have left. Written
tensors and rebound locals become results of the `cond`. Any other difference can't be put in a
graph: the trace starts again, and the line is a branch between paths.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import sympy
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Node

from refimpl.tracing.aliases import Slot
from refimpl.tracing.paths.bytecode import Block, position_of
from refimpl.tracing.paths.cutting import Cut, blank, either_int
from refimpl.tracing.paths.decisions import Lessons, Retrace
from refimpl.tracing.paths.frames import Line
from refimpl.tracing.paths.heap import Snapshot
from refimpl.tracing.paths.lists import Appended, SomeOf, appended_to
from refimpl.tracing.paths.memory import Memory
from refimpl.tracing.recorder import Recorder

_DEEPEST = 4
_UNBOUND: Any = object()


@dataclass
class _Result:
    """One result of the `cond`, and what to do with its node."""

    after: Any
    before: Any
    val: Any
    use: Callable[[Node], object]


@dataclass
class _Open:
    frame: FrameType
    block: Block
    line: Line
    step: int | None
    in_loop: bool
    condition: SymBool
    variables: dict[str, Any]
    operands: dict[str, Any]
    cut: Cut
    heap: Snapshot
    facts: ExitStack = field(default_factory=ExitStack)
    rebound: dict[str, Any] = field(default_factory=dict)


class Blocks:
    def __init__(self, recorder: Recorder, lessons: Lessons) -> None:
        self._recorder, self._lessons = recorder, lessons
        self._memory = Memory(recorder, self.refuse)
        self._open: list[_Open] = []
        self._replaced: list[tuple[list[Any], list[Any], Line]] = []
        self.skipped: set[Line] = set()
        self.ran: set[Line] = set()
        self.abandoned = False

    @property
    def conditions(self) -> list[Node]:
        """What must hold for the code that is being traced to run at all."""
        return [each.cut.condition for each in self._open]

    @contextmanager
    def following(self) -> Iterator[None]:
        with self._memory.following():
            yield
        for each in self._open:
            self.refuse(each.line, "it doesn't come back to where the other side goes on")
        for node, line in self._memory.moved.items():
            if node.users:
                self.refuse(line, "a size that it makes is kept for later")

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
        listing, at = position_of(frame)
        names = listing.live_locals(block.join) | {block.returns or ""}
        variables = {name: frame.f_locals.get(name, _UNBOUND) for name in sorted(names)}
        heap = Snapshot()
        heap.add_frame(frame)
        heap.add(frame.f_locals.values(), frame.f_code.co_names)
        # The skipping side returns these, so their nodes must come before the block.
        operands = {name: self._operand(variables[name]) for name in listing.set_by(at, block)
                    if name in variables}  # fmt: skip
        if block.returns:
            operands[block.returns] = self._operand(variables[block.returns])
        cut = Cut(recorder, recorder.graphs.operand(condition))
        in_loop = listing.is_in_loop(at)
        opened = _Open(
            frame, block, Line.of(frame), step, in_loop, condition, variables, operands, cut, heap
        )
        self._open.append(opened)
        self._memory.journals.append({})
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
            ends = event == "return" and top.block.join is None
            if not ends and (event != "opcode" or position_of(frame)[1] != top.block.join):
                break
            self._close(top, frame.f_locals | rebound, value)
            rebound |= top.rebound
        if rebound:
            # Last, since reading f_locals again would undo this.
            frame.f_locals.update(rebound)

    def refuse(self, line: Line, reason: str) -> NoReturn:
        self._lessons.refused.setdefault(line, reason)
        self._retrace()

    def _retrace(self) -> NoReturn:
        self.abandoned = True
        for each in reversed(self._open):
            each.heap.restore()
        raise Retrace

    def _raised(self, top: _Open, error: BaseException) -> NoReturn:
        if top.step:
            self._lessons.ends[top.line] = top.step
            self._retrace()
        self.refuse(top.line, f"it may raise {type(error).__name__}")

    def _close(self, top: _Open, variables: dict[str, Any], returned: Any) -> None:
        results = list(self._python_results(top, variables, returned))
        results += self._written(top, self._memory.journals.pop())
        top.facts.close()
        self._open.pop()
        self._memory.moved |= dict.fromkeys(top.cut.inside(), top.line)
        sides = ([getattr(r, side) for r in results] for side in ("after", "before", "val"))
        for result, node in zip(results, top.cut.finish(*sides), strict=True):
            result.use(node)
        self._lessons.trusted.add(top.line)
        if top.line in self.skipped:
            self._retrace()

    def _python_results(
        self, top: _Open, variables: dict[str, Any], returned: Any
    ) -> Iterator[_Result]:
        for changed in top.heap.changed():
            names = [name for name, value in top.variables.items() if value is changed]
            added = appended_to(changed, top.heap) if len(names) == 1 else None
            if added is None or top.block.join is None:
                self.refuse(top.line, f"it changes a Python {type(changed).__name__}")
            self._replaced.append((changed, added.earlier, top.line))
            yield from self._appended(top, names[0], added)
        for name, old in top.variables.items():
            new = variables.get(name, _UNBOUND)
            if new is not old and not (top.block.join is None and name == top.block.returns):
                yield from self._rebound(top, name, old, new)
        old = top.variables[top.block.returns] if top.block.returns else None
        if top.block.join is None and returned is not old:
            yield self._returned(top, old, returned)

    def _rebound(self, top: _Open, name: str, old: Any, new: Any) -> Iterator[_Result]:
        recorder = self._recorder
        kinds = {_kind_of_number(old), _kind_of_number(new)}
        if type(old) is type(new) and isinstance(old, int | float | str) and old == new:
            return
        # A closure rebinds a variable without any instruction of this frame.
        noted = name in top.operands
        if noted and self._same_layout(top, old, new):

            def bind_tensor(node: Node) -> None:
                tensor = top.rebound[name] = recorder.aliases.tensor(node)
                slots = map(recorder.aliases.slot, (tensor, old, new))
                self._memory.may_be_the_same(slots, top.line)

            yield _Result(self._operand(new), top.operands[name], self._like(top, new), bind_tensor)
        elif noted and top.in_loop and kinds in ({int}, {float}):
            val = (
                either_int(recorder, old, new)
                if kinds == {int}
                else recorder.sizes.create_unbacked_symfloat()
            )

            def bind_number(node: Node) -> None:
                top.rebound[name] = val
                self._state_range(val)

            yield _Result(self._operand(new), top.operands[name], val, bind_number)
        elif top.in_loop and top.line not in self._lessons.warming:
            self._lessons.warming.add(top.line)
            self._retrace()
        else:
            self.refuse(top.line, f"it gives `{name}` another type, shape or constant")

    def _returned(self, top: _Open, old: Any, new: Any) -> _Result:
        """A return value can't be replaced, but a new tensor can be given another node."""
        aliases = self._recorder.aliases
        if not self._same_layout(top, old, new) or not self._is_new(top, aliases.slot(new).root):
            self.refuse(top.line, "its two sides return different kinds of value")

        def use(node: Node) -> None:
            aliases.assign(new, Slot(node, self._recorder.graphs.body))
            self._memory.may_be_the_same(map(aliases.slot, (new, old)), top.line)

        before = top.operands[top.block.returns or ""]
        return _Result(self._operand(new), before, self._like(top, new), use)

    def _appended(self, top: _Open, name: str, added: Appended) -> Iterator[_Result]:
        recorder = self._recorder
        some = top.rebound[name] = SomeOf(added.earlier)
        for tensor in added.tensors:
            if not self._is_new(top, recorder.aliases.slot(tensor).root):
                self.refuse(top.line, "it appends an older tensor to a list")
            shape = [n if isinstance(n, int) else either_int(recorder, n, 0) for n in tensor.shape]
            nothing = [n if isinstance(n, int) else 0 for n in tensor.shape]

            def use(node: Node) -> None:
                some.append_if(top.condition, recorder.aliases.tensor(node))

            before, val = (blank(recorder, each, tensor) for each in (nothing, shape))
            yield _Result(self._operand(tensor), before, val, use)

    def _written(self, top: _Open, journal: dict[Slot, Slot]) -> Iterator[_Result]:
        for slot, was in journal.items():
            if not top.cut.is_outside(was.node):
                continue
            if slot.base is not was.base or any(pair.written for pair in slot.pairs):
                self.refuse(top.line, "it writes to a tensor that is a view at only some sizes")
            if slot.base is not None:
                slot.node, slot.taken_from = was.node, was.taken_from
            elif slot.node is not was.node:
                val = self._like(top, was.node.meta["val"])
                yield _Result(slot.node, was.node, val, lambda n, s=slot: setattr(s, "node", n))  # type: ignore[misc]

    def _is_new(self, top: _Open, slot: Slot) -> bool:
        return not top.cut.is_outside(self._memory.journals[-1].get(slot, slot).node)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._recorder.nodes(value)
        return self._recorder.graphs.operand(value) if _kind_of_number(value) else None

    def _same_layout(self, top: _Open, old: Any, new: Any) -> bool:
        return (
            isinstance(old, Tensor)
            and isinstance(new, Tensor)
            and (old.dtype, old.device, old.ndim) == (new.dtype, new.device, new.ndim)
            and all(str(a) == str(b) for a, b in zip(old.shape, new.shape, strict=True))
        )

    def _like(self, top: _Open, tensor: Tensor) -> Tensor:
        strides = tensor.stride() if all(map(top.cut.is_visible, tensor.stride())) else None
        return blank(self._recorder, tensor.shape, tensor, strides)

    def _state_range(self, number: SymInt | SymFloat) -> None:
        """The runtime learns a range, and so a capacity, only from a check."""
        symbol = number.node.expr
        bounds = self._recorder.sizes.var_to_range[symbol]
        for relation, end in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(end, sympy.Integer):
                self._recorder.graphs.check(relation(symbol, end), "a count is out of range", {})


def _kind_of_number(value: Any) -> type | None:
    return {int: int, SymInt: int, float: float, SymFloat: float}.get(type(value))
