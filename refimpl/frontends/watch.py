"""Everything that a trace may have read from Python objects, and a quick test that none changed."""

import enum
import functools
import logging
import operator
import sysconfig
import types
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

_PLAIN = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_OPAQUE = (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger, torch.Generator)
_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parents[1]}/")
# What a module holds that has no say in its forward pass.
_IDLE = {name for name in vars(nn.Module()) if "state_dict" in name or name.endswith("_set")}
# Beyond these, a walk has strayed from the model's settings into a tokenizer or a data set.
_DEEPEST, _LONGEST = 6, 4096


class Unwatched:
    """A base for refimpl's own objects, whose caches change all the time."""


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
        self._lookups: list[Callable[[], Any]] = []
        self._arrays: list[np.ndarray] = []
        for position, root in enumerate(roots):
            self._visit(root, f"argument {position}" if position else "model", 0)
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
        summary: list[Any] = list(map(len, self._views))
        summary += [(tensor.shape, tensor.dtype) for tensor in self.tensors]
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
        if isinstance(value, torch.Tensor):
            self.values[path] = value.shape, value.dtype, value.device
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self.values[path] = value.shape, value.dtype, hash(value.tobytes())
            self._arrays.append(value)
        elif isinstance(value, (*_OPAQUE, Unwatched)) or depth > _DEEPEST or _is_long(value):
            self.values[path] = _Identity(value)
        elif isinstance(value, dict):
            self._views.append(value.values())
            children = ((f"[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, list | tuple | set | frozenset):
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
        for kind in type(value).__mro__:
            if id(kind) not in self._seen and _is_users(kind):
                self._seen[id(kind)] = kind.__name__, kind
                self._views.append(vars(kind).values())
                members = vars(kind).items()
                yield from ((f".{kind.__name__}.{k}", v) for k, v in members if k[:2] != "__")

    def _read_by(self, function: types.FunctionType) -> Iterable[tuple[str, Any]]:
        code = function.__code__
        yield ".__defaults__", function.__defaults__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                self._lookups.append(functools.partial(getattr, cell, "cell_contents", None))
                yield f" -> {name}", cell.cell_contents
        if not code.co_filename.startswith(_INSTALLED):
            for name in sorted(_names_in(code) & function.__globals__.keys()):
                self._lookups.append(functools.partial(function.__globals__.get, name))
                yield f" -> {name}", function.__globals__[name]


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity isn't reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _is_long(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | set) and len(value) > _LONGEST


def _is_users(kind: type) -> bool:
    functions = (item for item in vars(kind).values() if isinstance(item, types.FunctionType))
    return any(not each.__code__.co_filename.startswith((*_INSTALLED, "<")) for each in functions)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
