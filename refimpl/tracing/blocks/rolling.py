"""Traces the body of a loop once for all its steps, as a `scan` over a run-time count.

A first run of the body shows what one step leaves for the next. If there is any such thing, that
run is discarded, and the body runs again on stand-ins for it. A loop whose steps differ in Python,
as by indexing a list, is given up and unrolled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NoReturn, cast

import torch
from torch import SymInt, Tensor
from torch.fx import Node

from refimpl._torch_compat import check_that
from refimpl.decomps.checks import known
from refimpl.decomps.strides import is_dense
from refimpl.tracing.blocks.cutting import Cut, blank
from refimpl.tracing.blocks.differences import UNBOUND, Differences
from refimpl.tracing.blocks.flow import Block, flow_at
from refimpl.tracing.blocks.lists import SomeOf, appended_to
from refimpl.tracing.blocks.maybe_aliases import layout_of
from refimpl.tracing.blocks.merger import Merger
from refimpl.tracing.blocks.open_blocks import Start, has_reached_join
from refimpl.tracing.blocks.totals import Total, can_start_a_total
from refimpl.tracing.code.frames import Line, unwatched
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.state.holders import same

aten, higher_order = torch.ops.aten, torch.ops.higher_order

# A scan keeps each step up to its capacity, so a count that may be larger takes a path for each
# factor of 4.
_MOST_STEPS_IN_ONE_PATH = 1024
# What may come between a comprehension and the use of its list, since it can't look at the list.
_BLIND = (
    *("END_FOR", "POP_TOP", "POP_ITER", "SWAP", "STORE_FAST", "STORE_FAST_STORE_FAST", "NOP"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "KW_NAMES", "PRECALL", "FOR_ITER"),
)


def may_roll(merger: Merger, line: Line, count: int | SymInt) -> bool:
    profile = merger.profile
    is_bounded = merger.has_inputs or merger.sizes.bound_sympy(count.node.expr).upper < 2**31  # type: ignore[union-attr]
    is_given_up = line in profile.unrolled or line in profile.failing
    return bool(is_bounded) and not is_given_up and not known(count <= 1)


@dataclass
class _Carried:
    """What one step leaves for the next: variables, with an example of each, and older memory."""

    variables: dict[str, Tensor] = field(default_factory=dict)
    memory: list[Slot] = field(default_factory=list)
    with_gradient: set[str | Slot] = field(default_factory=set)

    @property
    def places(self) -> set[str | Slot]:
        return {*self.variables, *self.memory}


class Rolling:
    """The loop at which `frame` stands. If it is a comprehension, its list goes to `owner`."""

    def __init__(
        self, merger: Merger, frame: FrameType, body: Block, owner: FrameType | None
    ) -> None:
        self._merger, self._blocks, self._recorder = merger, merger.blocks, merger.recorder
        self._start, self._body, self._owner = Start.of(frame), body, owner
        self._is_next_step = self._has_called = False
        self._carried = _Carried()

    def items(self, count: Any, item: Callable[[Any], Any]) -> Iterator[Any]:
        with unwatched():
            most = _MOST_STEPS_IN_ONE_PATH
            while not known(count <= most) and count > most:
                most *= 4
            self._count = count if known(count >= 0) else torch.sym_max(count, 0)
            self._blocks.rolled.add(self._start.line)
            self._begin(self._carried)
        while self._is_next_step:
            self._is_next_step = False
            with unwatched():
                given = item(self._index)
            yield given

    def is_due(self, event: str) -> bool:
        has_ended = not (self._is_next_step or self._merger.awaited)
        return has_ended and has_reached_join(self._block, event)

    def end(self, variables: dict[str, object], event: str, returned: object) -> None:
        found, block = self._blocks.differences(), self._block
        carried, appended = self._find_carried(found, variables), self._find_appended()
        if self._owner is not None:
            if carried.places or appended:
                self.give_up("a comprehension has an effect")
            self._before = variables if self._owner is block.frame else {**self._owner.f_locals}
            self._merger.awaited = self
            self._merger.watcher.follow(self._owner)
        elif self._carried.places and carried.places != self._carried.places:
            self.give_up("its first step changes other things than the rest")
        elif (carried.places, carried.with_gradient) == (
            self._carried.places,
            self._carried.with_gradient,
        ):
            block.rebound |= self._finish(found, variables, appended)
        else:
            self._blocks.discard()
            block.rebound |= self._begin(carried)

    def stepped(self, frame: FrameType, event: str) -> None:
        """Follows a comprehension's list until a variable has it, or it is passed to a call."""
        if frame is not self._owner or event != "opcode":
            return
        variables, (flow, at) = frame.f_locals, flow_at(frame)
        for name, value in variables.items():
            if type(value) is list and self._before.get(name) is not value:
                variables[name] = self.arrived(value)
                return
        if self._has_called or flow.name(at) not in (*_BLIND, "CALL", "CALL_KW"):
            self.give_up()
        self._has_called = flow.name(at) not in _BLIND

    def arrived(self, items: object) -> SomeOf:
        self._merger.awaited = None
        if type(items) is not list or len(items) != 1 or not isinstance(items[0], Tensor):
            self.give_up()
        found = self._blocks.differences()
        return self._finish(found, self._block.variables, {"": ([], items[0])})[""]

    def give_up(self, reason: str = "its list isn't of tensors, to be stacked") -> NoReturn:
        self._merger.awaited = None
        self._blocks.refuse(self._start.line, reason)

    def _begin(self, carried: _Carried) -> dict[str, object]:
        """Opens a block for the loop, and in it a cut for the step. Gives the step's variables."""
        recorder, count, start = self._recorder, self._count, self._start
        aliases, graphs = recorder.aliases, recorder.graphs
        runs = count > 0
        if known(runs):
            runs = torch.scalar_tensor(count, dtype=torch.int64).gt(0).item()
        self._block = self._merger.enter(start, self._body, runs, ending=self)
        first: dict[str | Slot, Node] = {slot: aliases.read(slot) for slot in carried.memory}
        for name, example in carried.variables.items():
            value = start.variables[name]
            is_number = not isinstance(value, Tensor)
            first[name] = aliases.node(example.new_zeros(example.shape) if is_number else value)
        indices = aliases.node(torch.arange(count))

        self._step = Cut(recorder, self._block.cut.condition)
        inner = {
            key: graphs.changing(node, key in carried.with_gradient) for key, node in first.items()
        }
        index = graphs.call(aten.select.int, (indices, 0, 0), {})
        self._inputs = {inner[key]: node for key, node in first.items()} | {index: indices}
        self._index = cast(SymInt, aliases.tensor(index).item())
        check_that(self._index >= 0)
        check_that(self._index < count)
        self._carried, self._is_next_step = carried, True
        variables = dict(start.variables)
        for key, node in inner.items():
            if isinstance(key, Slot):
                key.node = node
            elif isinstance(variables[key], Tensor):
                variables[key] = aliases.tensor(node)
            else:
                variables[key] = Total(variables[key], aliases.tensor(node), self._index)
                self._blocks.frames_with_totals.add(start.frame)
        return variables

    def _find_carried(self, found: Differences, variables: dict[str, Any]) -> _Carried:
        block, aliases = self._block, self._recorder.aliases
        memory = [slot for slot, _ in found.written() if slot.node not in self._inputs]
        changed = {}
        for name, old in block.variables.items():
            if not same(old, new := variables.get(name, UNBOUND)):
                is_alike = layout_of(old) == layout_of(new) is not None
                if name not in block.operands or not (is_alike or can_start_a_total(old, new)):
                    self.give_up(f"it gives `{name}` another type, shape or constant")
                changed[name] = new
        nodes: dict[str | Slot, Node] = {slot: slot.node for slot in memory}
        nodes |= {name: aliases.node(x) for name, x in changed.items()}
        if not all(is_dense(val := x.meta["val"], range(val.ndim)) for x in nodes.values()):
            self.give_up("it changes a tensor that isn't contiguous")
        with_gradient = {
            key for key, x in nodes.items() if x in self._recorder.graphs.differentiable
        }
        return _Carried(changed, memory, with_gradient | self._carried.with_gradient)

    def _find_appended(self) -> dict[str, tuple[list[Any], Tensor]]:
        """For each list, the object itself and the tensor that a step appends."""
        block, (flow, head) = self._block, flow_at(self._start.frame)
        found = {}
        for changed in block.heap.changed():
            names = [name for name, value in block.variables.items() if value is changed]
            added = appended_to(changed, block.heap) if len(names) == 1 else None
            if not (added and len(added.tensors) == 1 and flow.only_appends_to(names[0], head)):
                self.give_up(f"it changes a Python {type(changed).__name__}")
            found[names[0]] = changed, added.tensors[0]
        return found

    def _check_sharing(self, last: list[Tensor], rows: list[Tensor]) -> None:
        """A scan carries copies, which don't see a later step's write."""
        carried, slot = self._carried, self._recorder.aliases.slot
        first = [self._start.variables[name] for name in carried.variables]
        roots = [slot(x).root for x in (*last, *rows, *first) if isinstance(x, Tensor)]
        totals = [
            slot(x).root
            for x, start in zip(last, first, strict=True)
            if not isinstance(start, Tensor)
        ]
        if not set(roots).isdisjoint(carried.memory) or any(roots.count(x) > 1 for x in totals):
            self.give_up("it keeps another name for a tensor that it writes to")

    def _check_gradients(self, results: list[Node]) -> None:
        """A block in a scan can't report that it never ran, and so left a `.grad` None."""
        graphs = self._recorder.graphs
        reached = graphs.edges.reached_from(results) & graphs.differentiable
        for node in reached.intersection(self._step.inside()) if self._merger.has_inputs else ():
            if node.target is higher_order.cond:
                ran = graphs.body.children[str(node.all_input_nodes[1].target)].graph
                if not ran.find_nodes(op="call_function", target=higher_order.scan):
                    self.give_up("a gradient passes a block that its steps may skip")

    def _finish(
        self,
        found: Differences,
        variables: dict[str, Any],
        appended: dict[str, tuple[list[Any], Tensor]],
    ) -> dict[str, SomeOf]:
        """Makes the step a `scan`, which leaves the state as an ordinary block would have."""
        recorder, carried, line = self._recorder, self._carried, self._start.line
        aliases = recorder.aliases
        last = [variables[name] for name in carried.variables]
        rows = [row for _, row in appended.values()]
        self._check_sharing(last, rows)
        if not all(self._step.is_visible(size) for row in rows for size in row.shape):
            self.give_up("its steps append tensors of different shapes")
        states = [*(aliases.tensor(slot.node) for slot in carried.memory), *last]
        # The results of a scan's step share no memory.
        copies = (x.clone(memory_format=torch.contiguous_format) for x in (*states, *rows))
        nodes = list(map(aliases.node, copies))
        self._check_gradients(nodes)
        vals = [blank(recorder, x.shape, x) for x in states]
        vals += [blank(recorder, (self._count, *x.shape), x) for x in rows]
        list(found.written())  # Resets the views that were just read.
        self._blocks.memory.moved |= dict.fromkeys(self._step.inside(), line)
        results = iter(self._step.finish_as_step(self._inputs, nodes, vals))
        for slot in carried.memory:
            slot.node = next(results)
        merged = [aliases.tensor(node) for node in results]
        for result, own in zip(merged, (*last, *rows), strict=True):
            found.stand_for(result, [own])

        lists = {name: SomeOf(list.copy(items)[:-1], line) for name, (items, _) in appended.items()}
        after = variables | dict(zip(carried.variables, merged, strict=False))
        in_python = list(found.in_variables(after))
        refuse = partial(self._blocks.refuse, line, "its list is taken apart")
        for (name, (items, _)), stacked in zip(appended.items(), merged[len(last) :], strict=True):
            found.replaced_lists += [(items, lists[name].entries(), line)] if name else []
            # Rows that the model leaves out would get zeros, where eager's get no gradient.
            has_gradient = aliases.node(stacked) in recorder.graphs.differentiable
            append = partial(lists[name].append_rows, on_split=refuse if has_gradient else None)
            in_python += found.carried_out(stacked, append)
        # Nothing may still hold a list that has been replaced.
        self._start.variables.clear()
        del self._block
        self._blocks.close(found, in_python)
        return lists
