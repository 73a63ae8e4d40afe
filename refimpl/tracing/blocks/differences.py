"""What a block has changed, as results of a `cond`. A change that can't be one is refused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NoReturn, Protocol

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Node

from refimpl.decomps.checks import known
from refimpl.decomps.strides import is_dense
from refimpl.tracing.blocks.cutting import Cut, blank
from refimpl.tracing.blocks.flow import Block
from refimpl.tracing.blocks.lists import Appended, SomeOf, appended_to
from refimpl.tracing.blocks.maybe_aliases import MaybeAliases, layout_of
from refimpl.tracing.blocks.memory import BlockMemory
from refimpl.tracing.blocks.snapshot import Snapshot
from refimpl.tracing.blocks.totals import Total, can_start_a_total
from refimpl.tracing.code.frames import Line
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.recording.fakes import FakeValue, is_symbolic
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.sparse.matrices import is_ragged
from refimpl.tracing.state.holders import same

UNBOUND: Any = object()


@dataclass
class CondResult:
    """One result of the `cond`, and what to do with its node."""

    after: object
    before: object
    val: FakeValue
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
    ending: "Ending | None"
    facts: ExitStack = field(default_factory=ExitStack)
    rebound: dict[str, object] = field(default_factory=dict)


class Ending(Protocol):
    """How a block is closed, where that is not as an `if` with one side."""

    def is_due(self, event: str) -> bool:
        """Whether the block ends at this event of its frame."""

    def end(self, variables: dict[str, object], event: str, returned: object) -> None: ...


class Differences:
    """Made where the two sides meet. `refuse(reason, may_pass)` gives the block up.

    If it `resizes`, a variable may have other sizes on the two sides.
    """

    def __init__(
        self,
        block: OpenBlock,
        recorder: Recorder,
        memory: BlockMemory,
        maybe_aliases: MaybeAliases,
        refuse: Callable[..., NoReturn],
        resizes: bool,
    ) -> None:
        self._resizes = resizes
        self._block, self._recorder, self._memory, self._refuse = block, recorder, memory, refuse
        self._maybe_aliases, self._journal = maybe_aliases, memory.journals[-1]
        self._passed_on: list[Slot] = []
        self._totals: list[Slot] = []
        self.replaced_lists: list[tuple[list[object], list[object], Line]] = []

    def in_python(self, variables: dict[str, object], returned: object) -> Iterator[CondResult]:
        for changed in self._block.heap.changed():
            names = [name for name, value in self._block.variables.items() if value is changed]
            added = appended_to(changed, self._block.heap) if len(names) == 1 else None
            if added is None or self._block.code.join is None:
                self._refuse(f"it changes a Python {type(changed).__name__}")
            self.replaced_lists.append((changed, added.earlier, self._block.line))
            yield from self._appended(names[0], added)
        yield from self.in_variables(variables)
        code = self._block.code
        old = self._block.variables[code.returns] if code.returns else None
        if code.join is None and returned is not old:
            yield self.returned(old, self._block.operands.get(code.returns or ""), returned)

    def in_variables(self, variables: dict[str, object]) -> Iterator[CondResult]:
        code = self._block.code
        for name, old in self._block.variables.items():
            new = variables.get(name, UNBOUND)
            if not same(old, new) and not (code.join is None and name == code.returns):
                yield self._rebound(name, old, new)
        if any(self._passed_on.count(total) > 1 for total in self._totals):
            self._refuse("it gives a running total another name")

    def either(
        self, old: Any, before: object, new: Any, bind: Callable[[object], object]
    ) -> CondResult | None:
        """Gives `bind` a value that is `new` if the block ran, and otherwise `old`, as `before`."""
        recorder = self._recorder
        kinds = {_kind_of_number(old), _kind_of_number(new)}
        if (val := self._like_either(old, new)) is not None:

            def bind_tensor(node: Node) -> None:
                bind(tensor := recorder.aliases.tensor(node))
                self.stand_for(tensor, [old, new])

            return CondResult(self._pass_on(new), before, val, bind_tensor)
        if self._block.in_loop and kinds in ({int}, {float}):
            sizes = recorder.sizes
            number = sizes.either(old, new) if kinds == {int} else sizes.create_unbacked_symfloat()

            def bind_number(node: Node) -> None:
                bind(number)
                self._state_range(number)

            return CondResult(operand_of(recorder, new), before, number, bind_number)
        return None

    def carried_out(self, value: Any, bind: Callable[[object], object]) -> Iterator[CondResult]:
        """Gives `bind` what stands for `value` after the block, and is zeros if it didn't run."""
        recorder, cut = self._recorder, self._block.cut
        if layout_of(value) and self._memory.is_new(recorder.aliases.slot(value), cut):
            sizes = [n if cut.is_visible(n) else 0 for n in value.shape]
            shape = [n if cut.is_visible(n) else recorder.sizes.either(n, 0) for n in value.shape]
            if not (all(map(cut.is_visible, value.stride())) or _is_contiguous(value)):
                self._refuse("it makes a tensor whose layout only the data knows")

            def use(node: Node) -> None:
                bind(tensor := recorder.aliases.tensor(node))
                self.stand_for(tensor, [value])

            val = self._like(value, shape)
            yield CondResult(self._pass_on(value), blank(recorder, sizes, value), val, use)
        elif (kind := _kind_of_number(value)) and not cut.is_visible(value):
            yield self.either(kind(), kind(), value, bind) or self._refuse("it makes a number")
        else:
            bind(value)

    def operand(self, value: object) -> Any:
        return operand_of(self._recorder, value)

    def _like_either(self, old: Any, new: Any) -> Tensor | None:
        if _same_layout(old, new):
            return self._like(new)
        if not (self._resizes and layout_of(old) and layout_of(new)):
            return None
        if (old.dtype, old.device, old.ndim) != (new.dtype, new.device, new.ndim):
            return None
        sizes, pairs = self._recorder.sizes, zip(old.shape, new.shape, strict=True)
        shape = [a if known(a == b) else sizes.either(a, b) for a, b in pairs]
        return blank(self._recorder, shape, new) if all(map(_is_contiguous, (old, new))) else None

    def _rebound(self, name: str, old: object, new: Any) -> CondResult:
        block = self._block
        # A closure rebinds a variable without any instruction of this frame.
        if name in block.operands:
            bind = partial(block.rebound.__setitem__, name)
            if result := self.either(old, block.operands[name], new, bind):
                return result
            if block.in_loop and self._adds_to_total(name, old, new):
                return self._total(name, old, new)
        self._refuse(f"it gives `{name}` another type, shape or constant", may_pass=block.in_loop)

    def _adds_to_total(self, name: str, old: object, new: Any) -> bool:
        code = self._block.frame.f_code
        is_private = (
            name not in code.co_cellvars + code.co_freevars and "locals" not in code.co_names
        )
        fits = _same_layout(old.tensor, new) if type(old) is Total else can_start_a_total(old, new)
        return is_private and fits and self._is_new(new)

    def _total(self, name: str, old: Any, new: Tensor) -> CondResult:
        aliases, started = self._recorder.aliases, type(old) is Total

        def use(node: Node) -> None:
            tensor = aliases.tensor(node)
            additions = torch.sym_ite(self._block.condition, 1, 0) + (
                old.additions if started else 0
            )
            self._block.rebound[name] = Total(old.start if started else old, tensor, additions)
            self.stand_for(tensor, [new])

        self._totals.append(aliases.slot(new).root)
        before = self._block.operands[name] if started else blank(self._recorder, new.shape, new)
        return CondResult(self._pass_on(new), before, self._like(new), use)

    def returned(self, old: Any, before: object, new: Any) -> CondResult:
        """A return value can't be replaced, but a new tensor can be given another node."""
        aliases = self._recorder.aliases
        if not _same_layout(old, new) or not self._is_new(new):
            self._refuse("its two sides return different kinds of value")

        def use(node: Node) -> None:
            # Another name may have `new`, so the memory that it had stays in the group.
            self.stand_for(new, [old, new])
            aliases.assign(new, Slot(node, self._recorder.graphs.body))
            self._memory.may_be_the_same([new, old], self._block.line)

        return CondResult(self._pass_on(new), before, self._like(new), use)

    def _appended(self, name: str, added: Appended) -> Iterator[CondResult]:
        recorder = self._recorder
        some = self._block.rebound[name] = SomeOf(added.earlier, self._block.line)
        for tensor in added.tensors:
            if not self._is_new(tensor):
                self._refuse("it appends an older tensor to a list")
            is_static = not is_symbolic(tensor)
            if not (is_static or _is_contiguous(tensor)):
                self._refuse("it appends a tensor whose layout only the data knows")
            shape = [n if isinstance(n, int) else recorder.sizes.either(n, 0) for n in tensor.shape]
            nothing = [n if isinstance(n, int) else 0 for n in tensor.shape]

            def use(node: Node, tensor: Tensor = tensor) -> None:
                entry = recorder.aliases.tensor(node)
                some.append_if(self._block.condition, entry)
                self.stand_for(entry, [tensor])

            val = self._like(tensor) if is_static else blank(recorder, shape, tensor)
            yield CondResult(self._pass_on(tensor), blank(recorder, nothing, tensor), val, use)

    def in_memory(self) -> Iterator[CondResult]:
        for slot, before in list(self.written()):
            val = self._like(before.meta["val"])
            yield CondResult(slot.node, before, val, partial(setattr, slot, "node"))

    def written(self) -> Iterator[tuple[Slot, Node]]:
        """The older memory that the block wrote to, with its value before. Views are reset."""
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
                yield slot, was.node

    def _pass_on(self, tensor: Tensor) -> Node:
        self._passed_on.append(self._recorder.aliases.slot(tensor).root)
        return self._recorder.nodes(tensor)

    def stand_for(self, merged: Tensor, sides: list[Tensor]) -> None:
        self._maybe_aliases.add(merged, sides, self._block.line)
        self._memory.may_be_the_same([merged, *sides], self._block.line)

    def _is_new(self, tensor: Tensor) -> bool:
        if is_ragged(tensor):
            return False
        return self._memory.is_new(self._recorder.aliases.slot(tensor).root, self._block.cut)

    def _like(self, tensor: Tensor, shape: Sequence[object] | None = None) -> Tensor:
        strides = tensor.stride() if all(map(self._block.cut.is_visible, tensor.stride())) else None
        return blank(self._recorder, shape or tensor.shape, tensor, strides)

    def _state_range(self, number: SymInt | SymFloat) -> None:
        """The runtime learns a range, and so a capacity, only from a check."""
        symbol = number.node.expr
        bounds = self._recorder.sizes.var_to_range[symbol]
        for relation, end in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(end, sympy.Integer):
                self._recorder.graphs.check(relation(symbol, end), "a count is out of range", {})


def operand_of(recorder: Recorder, value: object) -> object:
    """What stands for a tensor or a number in the graph."""
    value = value.tensor if type(value) is Total else value
    if isinstance(value, Tensor) and not is_ragged(value):
        return recorder.nodes(value)
    return recorder.graphs.operand(value) if _kind_of_number(value) else None


def _is_contiguous(tensor: Tensor) -> bool:
    return is_dense(tensor, range(tensor.ndim))


def _same_layout(old: object, new: object) -> bool:
    return (layout := layout_of(old)) is not None and layout == layout_of(new)


def _kind_of_number(value: object) -> type | None:
    return {int: int, SymInt: int, float: float, SymFloat: float}.get(type(value))
