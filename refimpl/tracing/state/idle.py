"""Attributes of modules that go unwatched until a trace uses them.

A training loop leaves much on a model that changes at each step and that `forward` never reads: the
trainer itself, metrics, lists of outputs. Watching those would cost a trace for each call.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from refimpl._torch_compat import patches
from refimpl.tracing.origin import is_library
from refimpl.tracing.state.heap import Change, Found, Heap
from refimpl.tracing.state.holders import StandIn

_CHANGES_OF_A_SUSPECT = 3
# These give every attribute at once.
_ALL = ("__dict__", "__getstate__")

# The name of a module, and one of its attributes.
Place = tuple[str, str]


class Idle:
    def __init__(self) -> None:
        self.places: frozenset[Place] = frozenset()
        self._used: set[Place] = set()
        self._changes: Counter[Place] = Counter()

    def of(self, found: Found) -> list[str]:
        return [key for name, key in self.places if name == found.name] if _is_module(found) else []

    def add_owners(self, heap: Heap) -> bool:
        """An attribute by which a module leads to its own stand-in holds whatever drives it."""
        stand_ins = (x for x in heap.objects if issubclass(type(x.value), StandIn))
        return self._add(place for each in stand_ins for place in _way_back(each))

    def add_restless(self, changes: Iterable[Change]) -> bool:
        """`changes` are those that have led to a state with no trace yet."""
        ways = (((x.of, key) for x, key in change.way) for change in changes)
        changed = {place for way in ways if (place := next(_attributes(way), None))}
        self._changes.update(changed)
        return self._add(x for x in changed if self._changes[x] >= _CHANGES_OF_A_SUSPECT)

    @contextmanager
    def tested(self, heap: Heap, abandon: Callable[[], None]) -> Iterator[None]:
        """Around a trace. The first use of an idle attribute ends both its rest and the trace."""
        modules = [found for found in heap.objects if self.places and self.of(found)]
        idle = {id(x.value): {(x.name, key) for key in self.of(x)} for x in modules}

        def use(
            original: Callable[..., object], module: nn.Module, name: str, /, *value: object
        ) -> object:
            # A module that the walk didn't meet may be a copy of one that it did.
            places = idle.get(id(module), ()) if heap.find(module) else self.places
            takes_all = name in _ALL and not is_library(sys._getframe(2).f_code.co_filename)
            if used := {place for place in places if takes_all or place[1] == name}:
                self._used |= used
                self.places -= used
                abandon()
            return original(module, name, *value)

        with ExitStack() as stack:
            for kind in {type(found.value) for found in modules}:
                for method in ("__getattribute__", "__setattr__", "__delattr__"):
                    stack.enter_context(patches.swapped((kind, method), use))
            yield

    def _add(self, places: Iterable[Place]) -> bool:
        new = set(places) - self._used - self.places
        self.places |= new
        return bool(new)


def _is_module(found: Found) -> bool:
    return issubclass(type(found.value), nn.Module) and not isinstance(found.value, StandIn)


def _attributes(way: Iterable[tuple[Found, Any]]) -> Iterator[Place]:
    """The steps of a way that are plain attributes of modules."""
    return ((x.name, key) for x, key in way if _is_module(x) and key in vars(x.value))


def _way_back(stand_in: Found) -> list[Place]:
    found, way = stand_in, []
    while found.parent is not None:
        way.append((found.parent.of, found.key))
        found = found.parent.of
        if _is_module(found) and vars(found.value) is vars(stand_in.value):
            return list(_attributes(way))[-1:]
    return []
