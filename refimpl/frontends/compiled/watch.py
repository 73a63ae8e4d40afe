"""Everything that a trace may have read from Python objects, and a quick test that none changed."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain, count
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from refimpl.tracing.inputs import kind_of_tensor
from refimpl.tracing.sparse.parts import is_sparse
from refimpl.tracing.state.heap import Found, Heap, Reading
from refimpl.tracing.state.holders import MISSING, Fields, Globals, Progress, plain_value
from refimpl.tracing.state.usage import StateUsage, countable_in, is_countable

_RENEWABLE = (list, tuple, dict, defaultdict)
# Each is the index of a reading, and a key there.
_Places = set[tuple[int, Any]]


class Watch:
    """`values` and `shapes` describe a heap. Two that agree on both can share a trace.

    `tensors` lists those found, in an order that such heaps share as well. With a `base`, the heap
    goes on from that one's to the named `roots`, and `values` and `holds` cover only the rest.
    Each call looks up the `.grad` of the `leaves` for itself, so a new gradient needs no new watch.
    """

    state: object

    def __init__(
        self,
        heap: Heap,
        usage: StateUsage,
        base: "Watch | None" = None,
        roots: Sequence[tuple[str, object]] = (),
    ) -> None:
        self.heap, self.roots, self._base = heap, roots, base
        objects = heap.objects[len(base.heap.objects) if base else 0 :]
        readings = heap.readings[len(base.heap.readings) if base else 0 :]
        counters = usage.counters_in(readings)
        self.values: list[tuple[str, Any]] = []
        self._tensors: list[Tensor] = []
        self._shapes: list[object] = []
        self._views: list[Any] = []
        self._empty: list[object] = []
        self._sized: list[Any] = []
        self._lookups: list[Callable[[], Any]] = []
        self._summaries: list[Callable[[], object]] = []
        for found in objects:
            self.values.append((found.name, self._described(found, usage.is_unread(found))))
        self.values += [("the arguments", self._part(root)) for _, root in roots]
        counted = {(reading.index, key) for reading, key in counters}
        self._renewable = _renewable(objects, readings, usage.renewed) if usage.renewed else {}
        renewable = {(x.parent.index, x.key) for x in self._renewable if x.parent}
        changing = {index for index, _ in counted | renewable}
        for reading in readings:
            if type(reading.holder) is not Progress:
                self._describe(reading, counted)
                if reading.index in changing or reading.of in self._renewable:
                    self._summaries.append(partial(_summarised, reading, counted, renewable))
                else:
                    self._follow(reading)
        self.counters: list[tuple[Reading, Hashable]] = (
            base.counters + counters if base else counters
        )
        leaves = usage.leaves_in(objects)
        self.leaves: list[Found] = base.leaves + leaves if base else leaves
        self.uncertain = [found.name in usage.uncertain for found in self.leaves]
        self.values += [
            (f"whether {found.name} has a gradient", found.name in usage.uncertain)
            for found in leaves
        ]
        self.optimisers = [x.value for x in heap.objects if issubclass(type(x.value), Optimizer)]
        self.tensors: list[Tensor] = base.tensors + self._tensors if base else self._tensors
        self.shapes: tuple[object, ...] = (*(base.shapes if base else ()), *self._shapes)
        self.places = dict(zip(map(id, self.tensors), count()))
        self._members, self._summary = self._look()

    @property
    def of_model(self) -> "Watch":
        return self._base or self

    def is_of(self, base: "Watch", roots: Sequence[tuple[str, object]]) -> bool:
        mine, theirs = ([(name, id(x)) for name, x in each] for each in (self.roots, roots))
        return base is self._base and mine == theirs

    def holds(self) -> bool:
        if any(self._empty):
            return False
        members, summary = self._look()
        return summary == self._summary and all(map(operator.is_, members, self._members))

    def renew(self) -> bool:
        """Follows the objects that were replaced by their likes. Tells if the watch then holds."""
        for found, readings in self._renewable.items():
            assert found.parent is not None
            old, new = found.value, found.parent.holder.read().get(found.key, MISSING)
            if new is old:
                continue
            if _make_of(new) != _make_of(old) or not self.heap.renew(found, new, readings):
                return False
            if id(old) in self.places:
                place = self.places[id(new)] = self.places.pop(id(old))
                self.tensors[place] = self._tensors[place - len(self.tensors)] = new
        return bool(self._renewable) and self.holds()

    def replaced_since(self, last: "Watch") -> set[str]:
        """The names of the objects that are new, given an earlier watch of the same state."""
        pairs = zip(self.heap.objects, last.heap.objects, strict=False)
        return {ours.name for ours, theirs in pairs if ours.value is not theirs.value}

    def all_values(self) -> list[tuple[str, Hashable]]:
        return self._base.values + self.values if self._base else self.values

    def numbers(self) -> list[tuple[Reading, Hashable]]:
        """The places of those that could be counters."""
        return countable_in(self.heap.readings)

    def _look(self) -> tuple[list[object], list[object]]:
        members = list(chain.from_iterable(self._views))
        summary: list[Any] = list(map(len, self._sized))
        if self._lookups:
            members += map(operator.call, self._lookups)
        if self._summaries:
            summary += map(operator.call, self._summaries)
        if self._tensors:
            summary += [(x.shape, x.dtype, x.requires_grad) for x in self._tensors]
        return members, summary

    def _described(self, found: Found, is_unread: bool) -> object:
        value = found.value
        if nn.parameter.is_lazy(value):
            self._lookups.append(partial(type, value))
        elif isinstance(value, Tensor):
            return self._of_tensor(value, is_unread)
        elif is_unread:
            return type(value), "unread"
        elif type(value) is FunctionType:
            return value.__code__
        return type(value) if found.is_open else _ByIdentity(value)

    def _of_tensor(self, x: Tensor, is_unread: bool) -> Hashable:
        """A parameter's shape never varies, so it is among the values, which no call compares."""
        kind, is_parameter = kind_of_tensor(x), isinstance(x, nn.Parameter)
        if is_sparse(x):
            return kind, x.layout
        if not x.is_nested:
            self._tensors.append(x)
            self._shapes.append(None if is_unread or is_parameter else x.shape)
        if is_unread or x.is_nested:
            return kind, "unread"
        form = x.shape if is_parameter else x.ndim
        return kind, form, x.dtype, x.device, x.requires_grad, x.is_leaf

    def _describe(self, reading: Reading, counted: _Places) -> None:
        for key, part in reading.parts.items():
            is_counter = counted and (reading.index, key) in counted
            described = type(part) if is_counter else self._part(part)
            self.values.append((reading.name(key), (reading.index, self._part(key), described)))

    def _part(self, part: object) -> object:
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
            self._summaries.append(partial(_summarised, reading, set(), set()))
        else:
            self._empty += [view for view in views if not len(view)]
            self._views += (filled := [view for view in views if len(view)])
            self._sized += filled[:1]


def _renewable(
    objects: Sequence[Found], readings: Sequence[Reading], names: set[str]
) -> dict[Found, list[Reading]]:
    """Those among the `names` that only one place mentions, each with its own readings."""
    found = [x for x in objects if x.name in names and x.parent and x.key is not MISSING]
    if not (found := [x for x in found if _make_of(x.value)]):
        return {}
    mentions = Counter(id(x) for each in readings for x in (*each.parts, *each.parts.values()))
    own: dict[Found, list[Reading]] = {x: [] for x in found if mentions[id(x.value)] == 1}
    for reading in readings:
        own.get(reading.of, []).append(reading)
    return own


def _make_of(x: object) -> object:
    """All that describes a container or a plain tensor, but for its parts."""
    if not isinstance(x, Tensor):
        return type(x) in _RENEWABLE and type(x)
    is_plain = kind_of_tensor(x) is Tensor and not (is_sparse(x) or x.is_nested)
    return is_plain and (x.shape, x.dtype, x.device, x.requires_grad, x.is_leaf)


def _summarised(reading: Reading, counted: _Places, renewable: _Places) -> list[Any]:
    """The reading keeps its parts alive, so no other object can have the id of one."""
    summary = []
    for key, part in reading.holder.read().items():
        if (reading.index, key) in renewable:
            shown: Any = part is reading.parts[key]
        elif is_countable(part) and (reading.index, key) in counted:
            shown = type(part)
        else:
            shown = plain_value(part) or id(part)
        summary.append((plain_value(key) or id(key), shown))
    return summary


def by_name(values: Sequence[tuple[str, Any]]) -> dict[str, list[object]]:
    """A description without the positions of objects, which one new object would all change."""
    named: dict[str, list[object]] = {}
    for name, value in values:
        is_part = type(value) is tuple and type(value[0]) is int
        value = value[2] if is_part else value
        named.setdefault(name, []).append(None if type(value) is int else value)
    return named


class _ByIdentity:
    """Compares by identity, and keeps its object alive so that the identity isn't reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value
