"""Traces both sides of an `if` into one path, as two blocks of which just one runs.

When the first side gets to where they meet, what it left in Python is set aside, and the frame
jumps to the other side as a debugger would make it. That side's `cond` passes the first's values on
when it is skipped.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import SymBool

from refimpl.tracing.blocks.differences import UNBOUND, CondResult, Differences, OpenBlock
from refimpl.tracing.blocks.flow import Fork, flow_at
from refimpl.tracing.blocks.open_blocks import OpenBlocks, Start, has_reached_join
from refimpl.tracing.state.holders import same

_RETURNED = "the result"


@dataclass
class _Assignment:
    """A variable, or a part of an object, and what one side left there."""

    value: Any
    put: Callable[[object], object] | None


class Sides:
    """Made at the test. `enter` opens a block."""

    def __init__(
        self,
        blocks: OpenBlocks,
        enter: Callable[..., OpenBlock],
        start: Start,
        fork: Fork,
        condition: SymBool,
    ) -> None:
        self._blocks, self._enter, self._start, self._fork = blocks, enter, start, fork
        sides: tuple[object, object] = condition, torch.sym_not(condition)
        runs, self._other_runs = sides if fork.first.runs_when else sides[::-1]
        self._first: dict[Hashable, object] | None = None
        self._operands: dict[Hashable, object] = {}
        self._block = enter(start, fork.first, runs, ending=self)

    def is_due(self, event: str) -> bool:
        flow, at = flow_at(self._start.frame)
        returns_local = event == "line" and flow.returned_at_once(at)
        return has_reached_join(self._block, event) or (
            self._fork.first.join is None and bool(returns_local)
        )

    def end(self, variables: dict[str, object], event: str, returned: object) -> None:
        found, places = self._blocks.differences(), self._places(variables, event, returned)
        if self._first is not None:
            self._blocks.close(found, self._joined(found, self._first, places))
        elif event == "line":
            self._go_to_other_side(found, places)
        else:
            self._refuse("its sides meet in the middle of a line")

    def _places(
        self, variables: dict[str, object], event: str, returned: object
    ) -> dict[object, _Assignment]:
        block, (flow, at) = self._block, flow_at(self._start.frame)

        def variable(name: str) -> _Assignment:
            return _Assignment(
                variables.get(name, UNBOUND), partial(block.rebound.__setitem__, name)
            )

        places: dict[object, _Assignment] = {name: variable(name) for name in block.variables}
        if block.code.join is None:
            name = flow.returned_at_once(at) if event == "line" else None
            places[_RETURNED] = variable(name) if name else _Assignment(returned, None)
        if not block.heap.keeps_settings:
            self._refuse("it changes one of torch's modes")
        for change in block.heap.changes():
            holder = change.reading.holder
            if not holder.is_writable:
                self._refuse(f"it changes a Python {type(holder.target).__name__}")
            put = partial(holder.put, change.key)
            places[id(holder.target), type(holder), change.key] = _Assignment(change.new, put)
        return places

    def _go_to_other_side(self, found: Differences, places: dict[object, _Assignment]) -> None:
        block, start, first = self._block, self._start, dict[Hashable, Any].fromkeys(places)
        results = (
            result
            for key, place in places.items()
            for result in found.carried_out(place.value, partial(first.__setitem__, key))
        )
        block.heap.restore()
        self._blocks.close(found, results)
        block.rebound |= start.variables
        self._first, self._operands = first, {key: found.operand(x) for key, x in first.items()}
        other = replace(block.code, runs_when=not block.code.runs_when)
        self._block = self._enter(start, other, self._other_runs, ending=self)
        self._jump()

    def _jump(self) -> None:
        frame, other = self._start.frame, self._fork.other
        try:
            # From Python 3.12 a jump warns that it gives unbound variables a value.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                frame.f_lineno = flow_at(frame)[0].line(other)  # type: ignore[misc]
        except ValueError as error:
            self._refuse(str(error))
        if flow_at(frame)[1] != other:
            self._refuse("its other side doesn't start a line")

    def _joined(
        self, found: Differences, first: dict[Hashable, object], places: dict[object, _Assignment]
    ) -> Iterator[CondResult]:
        if list(first) != list(places):
            self._refuse("its two sides change different Python objects")
        for key, place in places.items():
            old, before = first[key], self._operands[key]
            if same(old, place.value):
                continue
            if place.put is None:
                yield found.returned(old, before, place.value)
            elif result := found.either(old, before, place.value, place.put):
                yield result
            else:
                what = f"`{key}`" if isinstance(key, str) else "a part of an object"
                self._refuse(f"its two sides give {what} different types, ranks or constants")

    def _refuse(self, reason: str) -> NoReturn:
        self._blocks.refuse(self._start.line, reason)
