"""Everything that a trace may have read from Python objects, and a quick test that none changed."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from refimpl.tracing.inputs import kind_of_tensor
from refimpl.tracing.side_effects.stores import as_input
from refimpl.tracing.state.habits import Habits, is_countable
from refimpl.tracing.state.heap import Found, Reading
from refimpl.tracing.state.holders import Fields, Globals, Progress, plain_value


class Watch:
    """`values` describes the state that `roots` lead to. Two that agree on it can share a trace.

    `tensors` lists those found, in an order that such states share as well.
    """

    def __init__(self, roots: Sequence[Any], habits: Habits) -> None:
        self.roots, self.heap = tuple(roots), habits.walk(roots)
        self.counters = habits.counters_in(self.heap)
        self.values: list[tuple[str, Any]] = []
        self.tensors: list[Tensor] = []
        self._views: list[Any] = []
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._lookups: list[Callable[[], Any]] = []
        self._summaries: list[Callable[[], Any]] = []
        for found in self.heap.objects:
            self.values.append((found.name, self._described(found, habits.is_unread(found))))
        self.values += [("the arguments", self._part(root)) for root in roots]
        counted = {(reading.index, key) for reading, key in self.counters}
        with_counters = {index for index, _ in counted}
        for reading in self.heap.readings:
            if type(reading.holder) is not Progress:
                self._describe(reading, counted)
                if reading.index in with_counters:
                    self._summaries.append(partial(_but_for_counters, reading, counted))
                else:
                    self._follow(reading)
        self.places = {id(tensor): place for place, tensor in enumerate(self.tensors)}
        self._members, self._summary = self._look()

    def holds(self, roots: Sequence[Any]) -> bool:
        if len(roots) != len(self.roots) or not all(map(operator.is_, roots, self.roots)):
            return False
        if any(self._empty):
            return False
        members, summary = self._look()
        return summary == self._summary and all(map(operator.is_, members, self._members))

    def counts(self) -> list[Tensor]:
        """The counters as they are now, which are the last inputs of a graph."""
        return [as_input(reading.holder.read()[key]) for reading, key in self.counters]

    def _look(self) -> tuple[list[Any], list[Any]]:
        members = list(chain.from_iterable(self._views))
        summary: list[Any] = list(map(len, self._sized))
        if self._lookups:
            members += map(operator.call, self._lookups)
        if self._summaries:
            summary += map(operator.call, self._summaries)
        if self.tensors:
            summary += [(x.shape, x.dtype, x.requires_grad) for x in self.tensors]
        return members, summary

    def _described(self, found: Found, is_unread: bool) -> Any:
        value = found.value
        if nn.parameter.is_lazy(value):
            self._lookups.append(partial(type, value))
        elif isinstance(value, Tensor):
            self.tensors.append(value)
            kind = kind_of_tensor(value)
            if value.is_nested:
                self.tensors.pop()
            elif not is_unread:
                return kind, value.shape, value.dtype, value.device, value.requires_grad
            return kind, "unread"
        elif is_unread:
            return type(value), "unread"
        elif type(value) is FunctionType:
            return value.__code__
        return type(value) if found.is_open else _Identity(value)

    def _describe(self, reading: Reading, counted: set[tuple[int, Any]]) -> None:
        for key, part in reading.parts.items():
            is_counter = counted and (reading.index, key) in counted
            described = type(part) if is_counter else self._part(part)
            self.values.append((reading.name(key), (reading.index, self._part(key), described)))

    def _part(self, part: Any) -> Any:
        """An object is described once, and is otherwise known by its position."""
        found = self.heap.find(part)
        return plain_value(part) if found is None else found.index

    def _follow(self, reading: Reading) -> None:
        holder = reading.holder
        if type(holder) is Globals:
            self._lookups += [partial(holder.target.get, name) for name in reading.parts]
            if len(reading.parts) < len(holder.names):
                self._sized.append(holder.target)
        elif isinstance(holder, Fields):
            self._lookups += holder.lookups()
        elif (views := holder.views()) is None:
            self._summaries.append(partial(_but_for_counters, reading, set()))
        else:
            self._empty += [view for view in views if not len(view)]
            self._views += (filled := [view for view in views if len(view)])
            self._sized += filled[:1]


def _but_for_counters(reading: Reading, counted: set[tuple[int, Any]]) -> list[Any]:
    """The reading keeps its parts alive, so no other object can have the id of one."""
    return [
        (
            plain_value(key) or id(key),
            type(part)
            if is_countable(part) and (reading.index, key) in counted
            else plain_value(part) or id(part),
        )
        for key, part in reading.holder.read().items()
    ]


def differences(old: Sequence[tuple[str, Any]], new: Sequence[tuple[str, Any]]) -> list[str]:
    """The places at which two descriptions differ, but for those that have only been renumbered."""

    def by_name(values: Sequence[tuple[str, Any]]) -> dict[str, list[Any]]:
        named: dict[str, list[Any]] = {}
        for name, value in values:
            is_part = type(value) is tuple and type(value[0]) is int
            value = value[2] if is_part else value
            named.setdefault(name, []).append(None if type(value) is int else value)
        return named

    before, after = by_name(old), by_name(new)
    return [name for name in before | after if before.get(name) != after.get(name)]


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity isn't reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
