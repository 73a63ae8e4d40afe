"""The one walk of Python objects: what a model can reach, and what it has changed there since.

Two walks of states that look alike list their objects and holders in the same order. So what a
trace did to one can be done to the other.
"""

import dis
import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from refimpl.tracing.origin import Author, author_of, author_of_module
from refimpl.tracing.state.holders import (
    LRU_CACHE,
    MISSING,
    PLAIN,
    ClassAttributes,
    Globals,
    Holder,
    Progress,
    ReadOnly,
    holders_of,
)

# As the least author whose classes and globals are followed: none are.
NOBODY: Any = max(Author) + 1


@dataclass(eq=False, slots=True)
class Found:
    """An object, and the shortest way to it. It `is_shared` if that leaves the model's own."""

    value: Any
    name: str
    index: int
    parent: "Reading | None"
    key: Any
    is_shared: bool
    is_open: bool = False


@dataclass(eq=False, slots=True)
class Reading:
    """What a holder had when it was found."""

    holder: Holder
    parts: dict[Any, Any]
    of: Found
    index: int

    def name(self, key: Hashable) -> str:
        if type(self.holder) is Globals:
            return f"{self.holder.target.get('__name__')}.{key}"
        return self.of.name + self.holder.step(key)


class Change(NamedTuple):
    reading: Reading
    key: Any
    new: Any

    @property
    def old(self) -> Any:
        return self.reading.parts.get(self.key, MISSING)

    @property
    def name(self) -> str:
        return self.reading.name(self.key)

    @property
    def way(self) -> list[tuple[Reading, Any]]:
        """Each reading and key, from its own back to that of a root."""
        steps = [(self.reading, self.key)]
        while (found := steps[-1][0].of).parent is not None:
            steps.append((found.parent, found.key))
        return steps

    @property
    def variable(self) -> tuple[Reading, str] | None:
        """The global that it was reached through."""
        return next((step for step in self.way if type(step[0].holder) is Globals), None)


class Heap:
    """Follows attributes, containers, closures, classes and the globals that code names.

    The classes and globals of anyone below `author` are left out. `open` gives an object's holders.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, object]] = (),
        open: Callable[[Found], Iterable[Holder]] = lambda found: holders_of(found.value),
        author: Author = Author.USER,
    ) -> None:
        self.objects: list[Found] = []
        self.readings: list[Reading] = []
        self._open, self._author = open, author
        self._by_id: dict[int, Found] = {}
        self._pending: deque[Found] = deque()
        self._keys: deque[tuple[object, Reading]] = deque()
        self._codes: set[CodeType] = set()
        self._resumed: set[FrameType] = set()
        self._words: set[str] = set()
        self._modules: list[Found] = []
        self._named: dict[int, set[str]] = {}
        self.add(roots)

    def find(self, value: object) -> Found | None:
        return self._by_id.get(id(value))

    def add(self, roots: Iterable[tuple[str, object]]) -> None:
        for name, value in roots:
            self._meet(value, name, None, None)
        self._walk()

    def extended(self, roots: Iterable[tuple[str, object]]) -> "Heap":
        """A walk that goes on from this one, which stays as it is."""
        heap = copy(self)
        vars(heap).update({k: copy(x) for k, x in vars(self).items() if isinstance(x, Collection)})
        heap._named = {key: set(names) for key, names in self._named.items()}
        heap.add(roots)
        return heap

    def renew(self, found: Found, value: object, readings: list[Reading]) -> bool:
        """Lets `value` take the place of an object that is mentioned once, and has `readings`."""
        holders = list(self._open(replace(found, value=value)))
        if self.find(value) or [type(x.holder) for x in readings] != list(map(type, holders)):
            return False
        assert found.parent is not None
        self._by_id[id(value)] = self._by_id.pop(id(found.value))
        found.value = found.parent.parts[found.key] = value
        for reading, holder in zip(readings, holders, strict=True):
            reading.holder = holder
        return True

    def add_frame(self, frame: FrameType) -> None:
        """Adds the globals that a function names, before it runs."""
        code = frame.f_code
        if code.co_flags & _GENERATOR:
            self._resumed.add(frame)
        if code not in self._codes:
            self._codes.add(code)
            self._read_by(code, frame.f_globals, Found(code, code.co_name, -1, None, None, True))
            self._walk()

    def changes(self) -> list[Change]:
        found = []
        for reading in self.readings:
            holder, before = reading.holder, reading.parts
            after = holder.read()
            if type(holder) is Progress and self._has_resumed(holder.target):
                after = {"": None}
            if before or after:
                found += [Change(reading, *edit) for edit in holder.edits(before, after)]
        return found

    def _has_resumed(self, generator: object) -> bool:
        """It may be back at the same `yield`, with the same variables."""
        return getattr(generator, "gi_frame", None) in self._resumed

    def _meet(self, value: object, name: str, parent: Reading | None, key: Hashable) -> None:
        if id(value) not in self._by_id and not isinstance(value, PLAIN):
            is_shared = parent is not None and (parent.holder.is_shared or parent.of.is_shared)
            is_shared |= type(value) is FunctionType
            is_shared &= not isinstance(value, nn.Module)
            found = Found(value, name, len(self.objects), parent, key, is_shared)
            self._by_id[id(value)] = found
            self.objects.append(found)
            self._pending.append(found)

    def _walk(self) -> None:
        while True:
            while self._pending or self._keys:
                if self._pending:
                    self._enter(self._pending.popleft())
                else:
                    # Last, so that a parameter keeps its name once it keys an optimiser's state.
                    key, reading = self._keys.popleft()
                    self._meet(key, f"a key of {reading.of.name}", reading, MISSING)
            # A Python module holds far more than its settings, so only what is named counts.
            for module in self._modules:
                names = vars(module.value)
                if "getattr" in self._words:
                    self._words.update(k for k, v in names.items() if isinstance(v, PLAIN))
                self._read_globals(names, self._words, module)
            if not self._pending:
                return

    def _enter(self, found: Found) -> None:
        value, kind = found.value, type(found.value)
        if type(value) is Globals:
            self._read_globals(value.target, value.names, found)
        elif issubclass(kind, ModuleType):
            if author_of_module(value) >= self._author:
                self._modules.append(found)
        elif issubclass(kind, type):
            if _author_of_class(value) >= self._author:
                self._read(ClassAttributes(value), found)
                found.is_open = False
            for base in value.__bases__:
                self._meet_class(base)
        else:
            for holder in self._open(found):
                self._read(holder, found)
            if kind is FunctionType:
                self._enter_function(value, found)
            self._meet_class(kind)

    def _meet_class(self, kind: type) -> None:
        if _author_of_class(kind) >= self._author:
            self._meet(kind, kind.__name__, None, None)

    def _enter_function(self, function: FunctionType, found: Found) -> None:
        code = function.__code__
        if function.__closure__:
            self._read(Closure(function), found)
        if author_of(code.co_filename) is Author.USER and self._author is Author.USER:
            self._codes.add(code)
            self._read_by(code, function.__globals__, found)

    def _read_by(self, code: CodeType, namespace: dict[str, object], found: Found) -> None:
        variables, words = _names_in(code)
        self._words |= words
        self._read_globals(namespace, variables, found)
        if not words.isdisjoint(("environ", "getenv")):
            self._meet(os.environ, "os.environ", None, None)

    def _read_globals(self, namespace: dict[str, Any], names: Iterable[str], found: Found) -> None:
        named = self._named.setdefault(id(namespace), set())
        if new := sorted(name for name in set(names) - named if not name.startswith("__")):
            named.update(new)
            self._read(Globals(namespace, new), found)

    def _read(self, holder: Holder, found: Found) -> None:
        reading = Reading(holder, holder.read(), found, len(self.readings))
        self.readings.append(reading)
        found.is_open |= type(holder) is not Globals
        for key, part in reading.parts.items():
            if not isinstance(key, PLAIN):
                self._keys.append((key, reading))
            if not isinstance(part, PLAIN) and id(part) not in self._by_id:
                self._meet(part, reading.name(key), reading, key)


class Closure(ReadOnly):
    def __init__(self, function: FunctionType) -> None:
        super().__init__(function, _cells_of, fixed=True)

    def step(self, key: Hashable) -> str:
        return f" -> {key}"


def _cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


_GENERATOR = next(flag for flag, name in dis.COMPILER_FLAG_NAMES.items() if name == "GENERATOR")


def undo(changes: Iterable[Change]) -> None:
    """Puts back all that each changed holder had. An iterator stays where it has got to."""
    for reading in dict.fromkeys(change.reading for change in changes):
        holder = reading.holder
        if holder.is_writable:
            for key, value in holder.edits(holder.read(), reading.parts):
                holder.put(key, value)


def inside(values: Iterable[object], older: Heap | None = None) -> Iterator[Any]:
    """All that `values` lead to, short of the objects that an `older` walk found."""

    def open(found: Found) -> Iterable[Holder]:
        if older is not None and older.find(found.value):
            return ()
        if isinstance(found.value, LRU_CACHE):
            return [ReadOnly(found.value, lambda f: dict(enumerate(gc.get_referents(f))), True)]
        return () if isinstance(found.value, Tensor) else holders_of(found.value)

    heap = Heap((("", value) for value in values), open, NOBODY)
    return (found.value for found in heap.objects if older is None or not older.find(found.value))


@lru_cache(maxsize=4096)
def _author_of_class(kind: type) -> Author:
    return author_of_module(sys.modules.get(str(kind.__module__)))


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that code uses, and every word in it that could name an attribute."""
    variables = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    words = {*code.co_names, *(x for x in code.co_consts if type(x) is str and x.isidentifier())}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            variables |= _names_in(inner)[0]
            words |= _names_in(inner)[1]
    return frozenset(variables), frozenset(words)
