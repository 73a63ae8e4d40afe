"""Where each kind of Python object keeps its parts, and how to read and write them there."""

import enum
import functools
import gc
import io
import itertools
import operator
import random
import sys
import threading
import types
import warnings
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from refimpl._torch_compat import MODULE_TABLES, TENSOR_HOOKS, DisableTorchFunction, FakeTensor
from refimpl.tracing.origin import Author, author_of_module
from refimpl.tracing.sparse.parts import is_sparse, parts_of

MISSING: Any = object()
LRU_CACHE: Any = type(functools.cache(print))

_BY_VALUE = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_BY_TEXT = (float, complex, np.generic, slice)
PLAIN = _BY_VALUE + _BY_TEXT

# What a module holds that has no say in its forward pass.
_IDLE = {name for name in vars(nn.Module()) if "state_dict" in name or name.endswith("_set")}
# The objects of these packages are machinery or the outside world, and never a model's settings.
_MACHINERY = (
    *("refimpl.", "torch._", "torch.fx.", "torch.Sym", "torch.distributed.", "jax", "sympy."),
    *("logging.", "threading.", "queue.", "_queue.", "concurrent.", "multiprocessing."),
    *("asyncio.", "_abc.", "typing.", "re.", "pathlib.", "builtins.code", "builtins.frame"),
)
_RANDOM = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)


class Wrapper:
    """A base for refimpl's own wrappers: their caches always change, so only `_model` counts."""

    _model: Any


class StandIn:
    """A base for modules over another's `__dict__`. One of their slots leads to that module."""


def plain_value(value: object) -> Any:
    """A key, if it has one, that tells apart what `==` doesn't: 1, 1.0 and True; 0.0 and -0.0."""
    if isinstance(value, _BY_VALUE):
        return type(value), value
    if isinstance(value, _BY_TEXT):
        return type(value), repr(value)
    return None


def same(old: object, new: object) -> bool:
    return old is new or (isinstance(old, PLAIN) and plain_value(old) == plain_value(new))


class Holder:
    """Some of the parts of `target`, by key. `is_shared` parts live outside any one model."""

    is_writable = True
    is_shared = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def read(self) -> dict[Hashable, Any]:
        raise NotImplementedError

    def put(self, key: Hashable, value: object) -> None:
        """Sets a part, or removes it if `value` is `MISSING`."""
        raise NotImplementedError

    def step(self, key: Hashable) -> str:
        return f".{key}"

    def views(self) -> list[Any] | None:
        """Live collections that show every part, if there are such: they are quicker to check."""
        return None

    def edits(
        self, before: dict[Hashable, object], after: dict[Hashable, object]
    ) -> list[tuple[Hashable, object]]:
        """The calls of `put` that lead from one reading to another."""
        removed = [(key, MISSING) for key in reversed(before) if key not in after]
        return removed + [(k, v) for k, v in after.items() if not same(before.get(k, MISSING), v)]


class Entries(Holder):
    """Never through the class's own methods, which a lazy mapping overrides."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self._base: Any = OrderedDict if isinstance(target, OrderedDict) else dict

    def read(self) -> dict[Hashable, object]:
        return dict(self._base.items(self.target))

    def put(self, key: Hashable, value: object) -> None:
        if value is not MISSING:
            self._base.__setitem__(self.target, key, value)
        elif dict.__contains__(self.target, key):
            self._base.__delitem__(self.target, key)

    def step(self, key: Hashable) -> str:
        return f"[{key!r}]" if isinstance(key, PLAIN) else f"[a {type(key).__name__}]"

    def views(self) -> list[object]:
        keys = self._base.keys(self.target)
        return [keys, self._base.values(self.target)] if keys else [keys]

    def edits(
        self, before: dict[Hashable, object], after: dict[Hashable, object]
    ) -> list[tuple[Hashable, object]]:
        kept = [key for key in before if key in after]
        if all(a is b or a == b for a, b in zip(kept, after, strict=False)):
            return super().edits(before, after)
        return super().edits(before, {}) + super().edits({}, after)


class Attributes(Entries):
    """An object's `__dict__`, or one of a module's tables."""

    step, edits = Holder.step, Holder.edits

    def __init__(self, target: Any, hidden: Iterable[str] = ()) -> None:
        super().__init__(target)
        self._hidden = hidden

    def read(self) -> dict[Hashable, object]:
        return {k: v for k, v in self._base.items(self.target) if k not in self._hidden}

    def views(self) -> list[object]:
        return [self._base.values(self.target)]


class Globals(Attributes):
    """The variables of a Python module that some code names."""

    is_shared = True

    def __init__(self, target: dict[str, Any], names: Iterable[str]) -> None:
        super().__init__(target)
        self.names = tuple(names)

    def read(self) -> dict[Hashable, object]:
        return {name: self.target[name] for name in self.names if name in self.target}

    @property
    def is_users(self) -> bool:
        module = sys.modules.get(self.target.get("__name__", ""))
        is_its_own = getattr(module, "__dict__", None) is self.target
        return is_its_own and author_of_module(module) is Author.USER


class Items(Holder):
    def __init__(self, target: Any) -> None:
        self.target = target
        self._base: Any = next(x for x in (list, tuple, deque) if isinstance(target, x))
        self.is_writable = self._base is not tuple

    def read(self) -> dict[Hashable, object]:
        return dict(enumerate(self._base.__iter__(self.target)))

    def put(self, key: Hashable, value: object) -> None:
        if value is MISSING:
            self._base.__delitem__(self.target, key)
        elif key == self._base.__len__(self.target):
            self._base.append(self.target, value)
        else:
            self._base.__setitem__(self.target, key, value)

    def step(self, key: Hashable) -> str:
        return f"[{key}]"

    def views(self) -> list[object] | None:
        return [self.target] if self.is_writable else []


class Members(Holder):
    def read(self) -> dict[Hashable, object]:
        return dict.fromkeys(self.target)

    def put(self, key: Hashable, value: object) -> None:
        (set.discard if value is MISSING else set.add)(self.target, key)

    def step(self, key: Hashable) -> str:
        return ""

    def views(self) -> list[object]:
        return [self.target]


class Fields(Holder):
    """Attributes that no `__dict__` has: slots, and a function's defaults."""

    def __init__(self, target: Any, fields: dict[str, Any]) -> None:
        self.target, self._fields = target, fields

    def read(self) -> dict[Any, Any]:
        found = {}
        for name, field in self._fields.items():
            try:
                found[name] = field.__get__(self.target)
            except (AttributeError, ValueError):
                continue
        return found

    def lookups(self) -> list[Callable[[], Any]]:
        names = (field.__name__ for field in self._fields.values())
        return [functools.partial(getattr, self.target, name, MISSING) for name in names]

    def put(self, key: Any, value: object) -> None:
        if value is MISSING:
            self._fields[key].__delete__(self.target)
        else:
            self._fields[key].__set__(self.target, value)


class Slots(Fields):
    """All that a stand-in has of its own. Messages name its model as they would name it."""

    def __init__(self, target: Any) -> None:
        kind = type(target)
        super().__init__(target, {name: vars(kind)[name] for name in kind.__slots__})

    def step(self, key: Hashable) -> str:
        return "" if key == next(iter(self._fields)) else f".{key}"


class Trainable(Holder):
    """A tensor's `requires_grad`, which is read behind the back of a trace's modes."""

    def read(self) -> dict[Hashable, object]:
        with DisableTorchFunction():
            return {"requires_grad": self.target.requires_grad}

    def put(self, key: Hashable, value: object) -> None:
        with DisableTorchFunction():
            self.target.requires_grad_(value)

    def views(self) -> list[object]:
        """A watch checks it beside the shape."""
        return []


class Cell(Fields):
    is_shared = True

    def __init__(self, target: types.CellType) -> None:
        super().__init__(target, {"": vars(types.CellType)["cell_contents"]})

    def step(self, key: Hashable) -> str:
        return ""


class ClassAttributes(Holder):
    is_shared = True

    def read(self) -> dict[Hashable, object]:
        return {
            name: member
            for name, member in vars(self.target).items()
            if not name.startswith(("__", "_abc_"))
            or (isinstance(member, types.FunctionType) and name != "__init__")
        }

    def put(self, key: Any, value: object) -> None:
        if value is MISSING:
            type.__delattr__(self.target, key)
        else:
            type.__setattr__(self.target, key, value)

    def views(self) -> list[object]:
        return [vars(self.target).values()]


class PerThread(Holder):
    def read(self) -> dict[Hashable, Any]:
        return dict(vars(self.target))

    def put(self, key: Hashable, value: object) -> None:
        Entries(vars(self.target)).put(key, value)


class ContextValue(Holder):
    """A variable can't be unset again, so a trace runs in a copy of the context."""

    is_shared = True

    def read(self) -> dict[Hashable, object]:
        try:
            return {"get()": self.target.get()}
        except LookupError:
            return {}

    def put(self, key: Hashable, value: object) -> None:
        if value is not MISSING:
            self.target.set(value)


class Bytes(Holder):
    """The memory of an array."""

    def read(self) -> dict[Hashable, object]:
        data = self.target
        if isinstance(data, np.ndarray):
            return {"shape": str(data.shape), "dtype": str(data.dtype), "data": data.tobytes()}
        return {"typecode": getattr(data, "typecode", ""), "data": bytes(data)}

    def put(self, key: Hashable, value: Any) -> None:
        data = self.target
        if key == "data" and isinstance(data, np.ndarray):
            data.flat[:] = np.frombuffer(value, data.dtype)
        elif key == "data":
            data[:] = array(data.typecode, value) if isinstance(data, array) else value


class ReadOnly(Holder):
    """Parts that can't be written. Those that are `fixed` don't change either."""

    is_writable, is_shared = False, True

    def __init__(self, target: Any, read: Callable[[Any], dict[Any, Any]], fixed: bool) -> None:
        self.target, self._read, self._fixed = target, read, fixed

    def read(self) -> dict[Hashable, object]:
        return self._read(self.target)

    def views(self) -> list[object] | None:
        return [] if self._fixed else None


class Progress(Holder):
    """How far an iterator, a random generator or a function's cache has got.

    It can't be read without moving on, so it is no part of a cache key.
    """

    is_writable = False

    def read(self) -> dict[Hashable, object]:
        return {"": repr(_progress(self.target))}

    def step(self, key: Hashable) -> str:
        return ""

    def views(self) -> list[object]:
        return []


def _progress(value: Any) -> object:
    if isinstance(value, LRU_CACHE):
        return value.cache_info().misses
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else hash(value.getstate())
    if isinstance(value, np.random.RandomState):
        state: Any = value.get_state(legacy=False)
        return state, hash(np.asarray(state["state"].get("key", 0)).tobytes())
    if isinstance(value, _RANDOM):
        bits: Any = getattr(value, "bit_generator", value)
        return bits.state
    if isinstance(value, itertools.count | itertools.repeat):
        return repr(value)
    frame = getattr(value, "gi_frame", None)
    parts = [*frame.f_locals.values(), frame.f_lasti] if frame else [operator.length_hint(value)]
    held = gc.get_referents(value)
    if isinstance(value, _COUNTING):
        # Only pickling shows their position, and Python warns that it will stop doing so.
        with warnings.catch_warnings(action="ignore"), suppress(TypeError):
            held = list(value.__reduce__()[1:])
    held = [x for part in held for x in (part if type(part) is tuple else [part])]
    parts += [x for x in held if type(x) is int]
    inner = [_progress(x) for x in held if _is_iterator(type(x)) and x is not value]
    return [x if type(x) in (int, float) else id(x) for x in parts], inner


_COUNTING = (itertools.cycle, itertools.islice, enumerate)


def _is_iterator(kind: type) -> bool:
    """One that is written in Python keeps its position in attributes, as any object does."""
    return isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType)


def _named(*names: str) -> Callable[[object], Holder]:
    return functools.partial(ReadOnly, read=lambda x: {n: getattr(x, n) for n in names}, fixed=True)


def _referents(value: object) -> dict[Hashable, object]:
    return dict(enumerate(x for x in gc.get_referents(value) if x is not type(value)))


def _fields(kind: type, *names: str) -> Callable[[Any], Holder]:
    return functools.partial(Fields, fields={name: getattr(kind, name) for name in names})


hooks_of = _fields(Tensor, *TENSOR_HOOKS)
_DEFAULTS = _fields(types.FunctionType, "__defaults__", "__kwdefaults__")

_KINDS: list[tuple[Any, Callable[[Any], Holder]]] = [
    (dict, Entries),
    ((list, tuple, deque), Items),
    ((set, frozenset), Members),
    (types.CellType, Cell),
    (types.MethodType, _named("__self__", "__func__")),
    ((types.BuiltinMethodType, types.MethodWrapperType), _named("__self__", "__name__")),
    ((staticmethod, classmethod), _named("__func__")),
    (property, _named("fget", "fset")),
    (functools.partial, _named("func", "args", "keywords")),
    (Wrapper, _named("_model")),
    (ContextVar, ContextValue),
    (threading.local, PerThread),
    ((np.ndarray, bytearray, array), Bytes),
    (weakref.ref, lambda ref: ReadOnly(ref, lambda ref: {"()": ref()}, fixed=False)),
    ((*_RANDOM, LRU_CACHE), Progress),
]


def holders_of(value: Any, hidden: Iterable[str] = ()) -> Iterator[Holder]:
    """There is none for an object that we can't see into, which is then known by its identity.

    `hidden` are attributes of a module to leave out.
    """
    kind: Any = type(value)
    if kind is types.FunctionType:
        yield Attributes(vars(value))
        if value.__defaults__ or value.__kwdefaults__:
            yield _DEFAULTS(value)
    elif issubclass(kind, StandIn):
        yield Slots(value)
    elif issubclass(kind, nn.Module):
        attributes = vars(value)
        yield Attributes(attributes, {*_IN_TABLES, *hidden})
        yield from (Attributes(attributes[name]) for name in MODULE_TABLES if name in attributes)
        if slots := _slots(kind):
            yield Fields(value, slots)
    else:
        yield from (make(value) for make in _makers(kind))
        if is_sparse(value):
            yield ReadOnly(value, parts_of, fixed=False)


def holders_with_flags(value: object) -> list[Holder]:
    return [*holders_of(value), *([Trainable(value)] if isinstance(value, Tensor) else [])]


_IN_TABLES = {*_IDLE, *MODULE_TABLES}


def is_machinery(kind: type) -> bool:
    return f"{kind.__module__}.{kind.__name__}".startswith(_MACHINERY) or issubclass(
        kind, (io.IOBase, types.ModuleType, type, FakeTensor, torch.Generator)
    )


@functools.lru_cache(maxsize=1024)
def _makers(kind: Any) -> list[Callable[[object], Holder]]:
    makers = [make for kinds, make in _KINDS if issubclass(kind, kinds)][:1]
    if is_machinery(kind) or issubclass(kind, threading.local):
        return makers
    if _is_iterator(kind):
        return [Progress]
    if kind.__dictoffset__ and kind is not OrderedDict:
        makers.append(lambda value: Attributes(object.__getattribute__(value, "__dict__")))
    if slots := _slots(kind):
        makers.append(functools.partial(Fields, fields=slots))
    if not makers and issubclass(kind, _VIEWS):
        makers.append(functools.partial(ReadOnly, read=_referents, fixed=True))
    return makers


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, object]:
    return {
        name: field
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, field in vars(base).items()
        if isinstance(field, types.MemberDescriptorType)
    }


_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
