"""What a block has changed, as results of a `cond`. A change that can't be one is refused."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Node

from refimpl.decomps.strides import is_dense
from refimpl.tracing.blocks.cutting import Cut, blank
from refimpl.tracing.blocks.flow import Block
from refimpl.tracing.blocks.lists import Appended, SomeOf, appended_to
from refimpl.tracing.blocks.memory import Memory
from refimpl.tracing.blocks.snapshot import Snapshot
from refimpl.tracing.blocks.totals import Total, can_start_a_total
from refimpl.tracing.blocks.twins import Twins, layout_of
from refimpl.tracing.code.frames import Line
from refimpl.tracing.ragged.matrices import is_ragged
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.recording.fakes import is_symbolic
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.state.holders import same

UNBOUND: Any = object()


@dataclass
class Result:
    """One result of the `cond`, and what to do with its node."""

    after: Any
    before: Any
    val: Any
    use: Callable[[Node], object]


@dataclass
class OpenBlock:
    """A block that is being traced, and the state from before it. `step` counts a loop's."""

    frame: FrameType
    code: Block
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


class Differences:
    """Made where the two sides meet. `refuse(reason, may_pass)` gives the block up."""

    def __init__(
        self,
        block: OpenBlock,
        recorder: Recorder,
        memory: Memory,
        twins: Twins,
        refuse: Callable[..., NoReturn],
    ) -> None:
        self._block, self._recorder, self._memory, self._refuse = block, recorder, memory, refuse
        self._twins, self._journal = twins, memory.journals[-1]
        self._passed_on: list[Slot] = []
        self._totals: list[Slot] = []
        self.replaced_lists: list[tuple[list[Any], list[Any], Line]] = []

    def in_python(self, variables: dict[str, Any], returned: Any) -> Iterator[Result]:
        for changed in self._block.heap.changed():
            names = [name for name, value in self._block.variables.items() if value is changed]
            added = appended_to(changed, self._block.heap) if len(names) == 1 else None
            if added is None or self._block.code.join is None:
                self._refuse(f"it changes a Python {type(changed).__name__}")
            self.replaced_lists.append((changed, added.earlier, self._block.line))
            yield from self._appended(names[0], added)
        for name, old in self._block.variables.items():
            new = variables.get(name, UNBOUND)
            if new is not old and not (
                self._block.code.join is None and name == self._block.code.returns
            ):
                yield from self._rebound(name, old, new)
        old = self._block.variables[self._block.code.returns] if self._block.code.returns else None
        if self._block.code.join is None and returned is not old:
            yield self._returned(old, returned)
        if any(self._passed_on.count(total) > 1 for total in self._totals):
            self._refuse("it gives a running total another name")

    def _rebound(self, name: str, old: Any, new: Any) -> Iterator[Result]:
        recorder = self._recorder
        kinds = {_kind_of_number(old), _kind_of_number(new)}
        if same(old, new):
            return
        # A closure rebinds a variable without any instruction of this frame.
        noted = name in self._block.operands
        if noted and _same_layout(old, new):

            def bind_tensor(node: Node) -> None:
                tensor = self._block.rebound[name] = recorder.aliases.tensor(node)
                self._stand_for(tensor, [old, new])

            yield Result(
                self._pass_on(new), self._block.operands[name], self._like(new), bind_tensor
            )
        elif noted and self._block.in_loop and self._adds_to_total(name, old, new):
            yield self._total(name, old, new)
        elif noted and self._block.in_loop and kinds in ({int}, {float}):
            val = (
                recorder.sizes.either(old, new)
                if kinds == {int}
                else recorder.sizes.create_unbacked_symfloat()
            )

            def bind_number(node: Node) -> None:
                self._block.rebound[name] = val
                self._state_range(val)

            yield Result(
                operand_of(self._recorder, new), self._block.operands[name], val, bind_number
            )
        else:
            reason = f"it gives `{name}` another type, shape or constant"
            self._refuse(reason, may_pass=self._block.in_loop)

    def _adds_to_total(self, name: str, old: Any, new: Any) -> bool:
        code = self._block.frame.f_code
        is_private = (
            name not in code.co_cellvars + code.co_freevars and "locals" not in code.co_names
        )
        fits = _same_layout(old.tensor, new) if type(old) is Total else can_start_a_total(old, new)
        return is_private and fits and self._is_new(new)

    def _total(self, name: str, old: Any, new: Tensor) -> Result:
        aliases, started = self._recorder.aliases, type(old) is Total

        def use(node: Node) -> None:
            tensor = aliases.tensor(node)
            additions = torch.sym_ite(self._block.condition, 1, 0) + (
                old.additions if started else 0
            )
            self._block.rebound[name] = Total(old.start if started else old, tensor, additions)
            self._stand_for(tensor, [new])

        self._totals.append(aliases.slot(new).root)
        before = self._block.operands[name] if started else blank(self._recorder, new.shape, new)
        return Result(self._pass_on(new), before, self._like(new), use)

    def _returned(self, old: Any, new: Any) -> Result:
        """A return value can't be replaced, but a new tensor can be given another node."""
        aliases = self._recorder.aliases
        if not _same_layout(old, new) or not self._is_new(new):
            self._refuse("its two sides return different kinds of value")

        def use(node: Node) -> None:
            # Another name may have `new`, so the memory that it had stays in the group.
            self._stand_for(new, [old, new])
            aliases.assign(new, Slot(node, self._recorder.graphs.body))
            self._memory.may_be_the_same([new, old], self._block.line)

        before = self._block.operands[self._block.code.returns or ""]
        return Result(self._pass_on(new), before, self._like(new), use)

    def _appended(self, name: str, added: Appended) -> Iterator[Result]:
        recorder = self._recorder
        some = self._block.rebound[name] = SomeOf(added.earlier, self._block.line)
        for tensor in added.tensors:
            if not self._is_new(tensor):
                self._refuse("it appends an older tensor to a list")
            is_static = not is_symbolic(tensor)
            if not (is_static or is_dense(tensor, range(tensor.ndim))):
                self._refuse("it appends a tensor whose layout only the data knows")
            shape = [n if isinstance(n, int) else recorder.sizes.either(n, 0) for n in tensor.shape]
            nothing = [n if isinstance(n, int) else 0 for n in tensor.shape]

            def use(node: Node, tensor: Tensor = tensor) -> None:
                entry = recorder.aliases.tensor(node)
                some.append_if(self._block.condition, entry)
                self._stand_for(entry, [tensor])

            val = self._like(tensor) if is_static else blank(recorder, shape, tensor)
            yield Result(self._pass_on(tensor), blank(recorder, nothing, tensor), val, use)

    def in_memory(self) -> Iterator[Result]:
        for slot, was in self._journal.items():
            if not self._block.cut.is_outside(was.node):
                continue
            if slot.base is not was.base or any(pair.written for pair in slot.pairs):
                self._refuse("it writes to a tensor that is a view at only some sizes")
            if slot.base is not None:
                has_history = slot.node in self._recorder.graphs.differentiable
                if slot.view and slot.view.detaches and has_history and slot.node is not was.node:
                    self._refuse("it gives a gradient to a detached tensor")
                slot.node, slot.taken_from = was.node, was.taken_from
            elif slot.node is not was.node:
                val = self._like(was.node.meta["val"])
                yield Result(slot.node, was.node, val, lambda n, s=slot: setattr(s, "node", n))  # type: ignore[misc]

    def _pass_on(self, tensor: Tensor) -> Node:
        self._passed_on.append(self._recorder.aliases.slot(tensor).root)
        return self._recorder.nodes(tensor)

    def _stand_for(self, merged: Tensor, sides: list[Tensor]) -> None:
        self._twins.add(merged, sides, self._block.line)
        self._memory.may_be_the_same([merged, *sides], self._block.line)

    def _is_new(self, tensor: Tensor) -> bool:
        if is_ragged(tensor):
            return False
        return self._memory.is_new(self._recorder.aliases.slot(tensor).root, self._block.cut)

    def _like(self, tensor: Tensor) -> Tensor:
        strides = tensor.stride() if all(map(self._block.cut.is_visible, tensor.stride())) else None
        return blank(self._recorder, tensor.shape, tensor, strides)

    def _state_range(self, number: SymInt | SymFloat) -> None:
        """The runtime learns a range, and so a capacity, only from a check."""
        symbol = number.node.expr
        bounds = self._recorder.sizes.var_to_range[symbol]
        for relation, end in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(end, sympy.Integer):
                self._recorder.graphs.check(relation(symbol, end), "a count is out of range", {})


def operand_of(recorder: Recorder, value: Any) -> Any:
    """What stands for a tensor or a number in the graph."""
    value = value.tensor if type(value) is Total else value
    if isinstance(value, Tensor) and not is_ragged(value):
        return recorder.nodes(value)
    return recorder.graphs.operand(value) if _kind_of_number(value) else None


def _same_layout(old: Any, new: Any) -> bool:
    return (layout := layout_of(old)) is not None and layout == layout_of(new)


def _kind_of_number(value: Any) -> type | None:
    return {int: int, SymInt: int, float: float, SymFloat: float}.get(type(value))
