"""Everything that a trace may have read from Python objects, and a quick test that none changed."""

import enum
import functools
import logging
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from refimpl._torch_compat import global_forward_hooks
from refimpl.tracing.origin import is_library

_PLAIN = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_OPAQUE = (types.ModuleType, types.BuiltinFunctionType, logging.Logger, torch.Generator)
# What a module holds that has no say in its forward pass.
_IDLE = {name for name in vars(nn.Module()) if "state_dict" in name or name.endswith("_set")}
# Beyond these, a walk has strayed from the model's settings into a tokenizer or a data set.
_DEEPEST, _LONGEST = 6, 4096


class Unwatched:
    """A base for refimpl's own wrappers: their caches always change, so only `_model` counts."""

    _model: Any


def plain_value(value: Any) -> Any:
    """A key, if it has one, that tells apart what `==` doesn't: 1, 1.0 and True; 0.0 and -0.0."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, float | complex | np.generic | slice):
        return type(value), repr(value)
    return None


class Watch:
    """A walk from `roots` through attributes, containers, closures and the globals that code names.

    `values` describes what it found, path by path, so two walks that agree on it can share a
    trace. `tensors` and `modules` list those found, in an order that such walks share as well.
    """

    def __init__(self, roots: Sequence[Any], ignored: frozenset[str] = frozenset()) -> None:
        self.roots = tuple(roots)
        self.values: dict[str, Any] = {}
        self.tensors: list[torch.Tensor] = []
        self.modules: list[nn.Module] = []
        self._ignored = ignored
        self._seen: dict[int, tuple[str, Any]] = {}
        self._views: list[Any] = []
        self._classes: set[type] = set()
        self._long: list[Any] = []
        self._lookups: list[Callable[[], Any]] = []
        self._arrays: list[np.ndarray] = []
        for position, root in enumerate(roots):
            self._visit(root, f"argument {position}" if position else "model", 0)
        self._visit(global_forward_hooks, "the global hooks", 0)
        self._members, self._summary = self._look()

    def holds(self, roots: Sequence[Any]) -> bool:
        if len(roots) != len(self.roots) or not all(map(operator.is_, roots, self.roots)):
            return False
        members, summary = self._look()
        return summary == self._summary and all(map(operator.is_, members, self._members))

    def differences(self, other: "Watch") -> list[str]:
        paths = {**self.values, **other.values}
        return [path for path in paths if self.values.get(path) != other.values.get(path)]

    def same_tensors(self, other: "Watch") -> bool:
        return list(map(id, self.tensors)) == list(map(id, other.tensors))

    def tallies(self, later: "Watch") -> set[str]:
        """The numbers that have changed since this walk, and the lists that have grown."""
        changed = ((path, self.values.get(path)) for path in later.differences(self))
        return {path for path, old in changed if type(old) is tuple and old[0] in (int, list)}

    def _look(self) -> tuple[list[Any], list[Any]]:
        members = list(chain.from_iterable(self._views))
        members += map(operator.call, self._lookups)
        summary: list[Any] = list(map(len, self._views + self._long))
        summary += [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in self.tensors]
        summary += [array.tobytes() for array in self._arrays]
        return members, summary

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if path in self._ignored:
            return
        if (plain := plain_value(value)) is not None:
            self.values[path] = plain
        elif id(value) in self._seen and not isinstance(value, tuple):
            self.values[path] = "the same as", self._seen[id(value)][0]
        else:
            self._seen[id(value)] = path, value
            self.values[path] = type(value)
            self._enter(value, path, 0 if isinstance(value, nn.Module) else depth + 1)

    def _enter(self, value: Any, path: str, depth: int) -> None:
        children: Iterable[tuple[str, Any]] = ()
        if nn.parameter.is_lazy(value):
            self._lookups.append(functools.partial(type, value))
        elif isinstance(value, torch.Tensor):
            self.values[path] = value.shape, value.dtype, value.device, value.requires_grad
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self.values[path] = value.shape, value.dtype, hash(value.tobytes())
            self._arrays.append(value)
        elif isinstance(value, Unwatched):
            children = [(".model", value._model)]
        elif _is_long(value):
            self.values[path] = _Identity(value), len(value)
            self._long.append(value)
        elif isinstance(value, _OPAQUE) or depth > _DEEPEST:
            self.values[path] = _Identity(value)
        elif isinstance(value, type):
            self.values[path] = _Identity(value)
            children = self._class_members(value)
        elif isinstance(value, property | staticmethod | classmethod):
            children = [(".get", value.fget if isinstance(value, property) else value.__func__)]
        elif isinstance(value, dict):
            self._views += [value.keys(), value.values()] if value else [value]
            children = ((f"[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, list | tuple | set | frozenset | deque):
            self._views.append(value)
            self.values[path] = type(value), len(value)
            children = ((f"[{position}]", item) for position, item in enumerate(value))
        elif isinstance(value, types.MethodType):
            children = ("", value.__self__), (f".{value.__name__}", value.__func__)
            path += ".__self__"
        elif isinstance(value, functools.partial):
            children = ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
        elif isinstance(value, types.FunctionType):
            self.values[path] = value.__code__
            children = self._read_by(value)
        elif hasattr(value, "__dict__"):
            children = self._attributes(value)
        elif slots := getattr(value, "__slots__", None):
            self._lookups += [functools.partial(getattr, value, name, None) for name in slots]
            children = ((f".{name}", getattr(value, name, None)) for name in slots)
        else:
            self.values[path] = _Identity(value)
        for step, child in list(children):
            self._visit(child, path + step, depth)

    def _attributes(self, value: Any) -> Iterable[tuple[str, Any]]:
        self._views.append(vars(value).values())
        if isinstance(value, nn.Module):
            self.modules.append(value)
        for name, item in vars(value).items():
            if isinstance(value, nn.Module) and name in ("_modules", "_parameters", "_buffers"):
                self._views.append(item.values())
                yield from ((f".{key}", member) for key, member in item.items())
            elif name not in _IDLE:
                yield f".{name}", item
        yield from self._class_members(type(value))

    def _class_members(self, cls: type) -> Iterable[tuple[str, Any]]:
        for kind in cls.__mro__:
            if kind not in self._classes:
                self._classes.add(kind)
                if _is_users(sys.modules.get(kind.__module__)):
                    self._views.append(vars(kind).values())
                    for name, member in vars(kind).items():
                        is_method = isinstance(member, types.FunctionType) and name != "__init__"
                        if is_method or not name.startswith(("__", "_abc_")):
                            yield f".{kind.__name__}.{name}", member

    def _read_by(self, function: types.FunctionType) -> Iterable[tuple[str, Any]]:
        code, cells = function.__code__, []
        yield ".__defaults__", function.__defaults__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                self._lookups.append(functools.partial(getattr, cell, "cell_contents", None))
                cells.append(cell.cell_contents)
                yield f" -> {name}", cell.cell_contents
        if not _is_installed(code.co_filename):
            names = sorted(_names_in(code))
            variables = [*map(function.__globals__.get, names), *cells]
            modules = (x for x in variables if isinstance(x, types.ModuleType) and _is_users(x))
            for namespace in (function.__globals__, *map(vars, modules)):
                for name in filter(namespace.__contains__, names):
                    self._lookups.append(functools.partial(namespace.get, name))
                    yield f" -> {namespace.get('__name__')}.{name}", namespace[name]


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity isn't reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _is_long(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | set | deque) and len(value) > _LONGEST


def _is_users(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return isinstance(file, str) and Path(file).is_absolute() and not _is_installed(file)


@functools.cache
def _is_installed(file: str) -> bool:
    return is_library(file) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
