"""Describes what, beside its graph, a lowered program depends on, alike in every process."""

import dis
import hashlib
import sys
import types
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.backend import get_backend

import refimpl
from refimpl._torch_compat import OpOverload, OpOverloadPacket
from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning.machines import is_enabled, machine_for
from refimpl.runtime import layer_loops, narrowing, repeats
from refimpl.tracing.origin import Author, author_of_module

_BY_REPR = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), Enum),
    *(np.dtype, np.generic, torch.dtype, OpOverload, OpOverloadPacket),
)
_DISTRIBUTIONS = ("jax", "jaxlib", "torch", "numpy", "sympy")
# These say where things are kept or logged, and differ between processes that lower alike.
_WITHOUT_EFFECT = ("cache", "_log", "dump")
_OUTSIDE = {"environ", "getenv", "open", "load", "loadtxt", "read_text", "read_bytes"}


class Opaque(Exception):
    """A user's lowering reads something whose changes can't be seen."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def surroundings() -> list[Any]:
    flags = jax.config.values.items()
    backend = get_backend()
    return [
        _versions(),
        (backend.platform, backend.platform_version, jax.devices()[0].device_kind),
        sorted((name, repr(x)) for name, x in flags if not any(map(name.count, _WITHOUT_EFFECT))),
        (is_enabled(), machine_for(backend.platform), narrowing.ENABLED),
        (torch.get_default_dtype(), repeats.LEAST_SAVED, layer_loops.LEAST_WORK),
    ]


def own_lowerings(ops: Iterable[Any]) -> list[Any]:
    """The user's, for these ops, and for any ATen op, which planning may bring in."""
    used, found = set(ops), []
    for op, lowering in LOWERINGS.items():
        module = getattr(getattr(lowering.function, "func", lowering.function), "__module__", "")
        if (op in used or op.namespace == "aten") and not module.startswith("refimpl."):
            found.append((str(op), _Reading().of(vars(lowering))))
    return sorted(found)


@cache
def _versions() -> list[str]:
    source = hashlib.sha256()
    for path in sorted(Path(refimpl.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return [source.hexdigest(), sys.version, *map(metadata.version, _DISTRIBUTIONS)]


@cache
def _installed() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


class _Reading:
    """Follows a value to all that it leads to. An installed package counts by its version."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[int, Any]] = {}

    def of(self, value: Any, names: tuple[str, ...] = ()) -> str:
        """`names` are those in the code that holds `value`, and all that it reads of a module."""
        if isinstance(value, _BY_REPR):
            return repr(value)
        key = id(value), isinstance(value, types.ModuleType) and names
        if key in self._seen:
            return f"#{self._seen[key][0]}"
        self._seen[key] = len(self._seen), value
        return digest(type(value).__qualname__, *self._parts(value, names))

    def _parts(self, value: Any, names: tuple[str, ...]) -> Iterator[Any]:
        of = partial(self.of, names=names)
        if isinstance(value, tuple | list):
            yield from map(of, value)
        elif isinstance(value, dict | types.MappingProxyType):
            yield from map(of, value.items())
        elif isinstance(value, set | frozenset):
            yield sorted(_Reading().of(x) for x in value)
        elif isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biufc":
            yield value.dtype, value.shape, hashlib.sha256(np.asarray(value).tobytes()).digest()
        elif isinstance(value, types.CodeType):
            yield value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames
            yield value.co_argcount, value.co_kwonlyargcount, value.co_flags, of(value.co_consts)
        elif isinstance(value, types.ModuleType):
            if release := _release(value):
                yield value.__name__, release
            else:
                yield of({name: vars(value)[name] for name in names if name in vars(value)})
        elif _is_exported(value) and (release := _release(sys.modules[value.__module__])):
            yield value.__module__, value.__name__, release
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            own = {k: x for k, x in vars(value).items() if callable(x) or not k.startswith("__")}
            yield of([value.__bases__, own])
        elif isinstance(value, partial):
            yield of([value.func, value.args, value.keywords])
        elif isinstance(value, types.MethodType):
            yield of([value.__func__, value.__self__])
        elif _has_only_attributes(value):
            yield of([type(value), vars(value)])
        elif hasattr(value, "__wrapped__"):
            yield of(value.__wrapped__)
        else:
            raise Opaque(f"a lowering reads a {type(value).__name__}")

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        scope, steps = function.__globals__, list(_instructions(function.__code__))
        names = tuple(dict.fromkeys(x.argval for x in steps if x.opcode in dis.hasname))
        cells = [x.cell_contents for x in function.__closure__ or () if x != types.CellType()]
        defaults = function.__defaults__, function.__kwdefaults__
        yield self.of([function.__code__, defaults, cells, vars(function)], names)
        if release := _release(sys.modules.get(scope.get("__name__", ""))):
            yield release
        elif _OUTSIDE.intersection(names) or any(x.opname == "IMPORT_NAME" for x in steps):
            raise Opaque(f"{function.__name__} imports, or reads a file or the environment")
        else:
            yield self.of({name: scope[name] for name in names if name in scope}, names)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _release(module: types.ModuleType | None) -> list[str]:
    """The versions of what installed a module. There are none for the user's own."""
    if module is None or (author := author_of_module(module)) is Author.USER:
        return []
    package = module.__name__.partition(".")[0]
    if author is Author.LIBRARY or package in _DISTRIBUTIONS:
        return _versions()
    return list(map(metadata.version, _installed().get(package, ())))


def _is_exported(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return getattr(module, getattr(value, "__name__", ""), None) is value


def _has_only_attributes(value: Any) -> bool:
    kind = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not has_slots
