"""Notices whether a block of the model's Python changed any object that it could reach."""

import gc
import itertools
import logging
import operator
import sys
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from refimpl.tracing.paths.frames import is_users

_OPAQUE = (
    *(type(None), int, float, str, bytes, CodeType, logging.Logger),
    *(torch.SymInt, torch.SymFloat, torch.SymBool, torch.Tensor),
    # What `isinstance` remembers for an abstract class.
    type(vars(Iterable)["_abc_impl"]),
)
_BUFFERS = (numpy.ndarray, bytearray, array)


class Snapshot:
    """The contents of each object reachable from some roots. Tensors' values are not its job."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[Any, Any, list[Any]]] = {}
        self._hidden: list[tuple[Any, Any]] = []
        self._names: list[tuple[Any, str, Any]] = []
        self._settings = _settings()
        self._codes: set[CodeType] = set()
        self._modules: set[tuple[int, tuple[str, ...]]] = set()

    def add_frame(self, frame: FrameType) -> None:
        """Adds the globals and the enclosing variables that a function names, before it runs."""
        code = frame.f_code
        self.add((frame.f_locals.get(name) for name in code.co_freevars), code.co_names)
        if code not in self._codes:
            self._codes.add(code)
            self.add(self._watch_names(frame.f_globals, code.co_names), code.co_names)

    def add(self, roots: Iterable[Any], names: tuple[str, ...]) -> None:
        """Adds all that `roots` lead to; of a Python module, only the attributes `names`."""
        pending = list(roots)
        while pending:
            item = pending.pop()
            kind = type(item)
            if issubclass(kind, _OPAQUE) or id(item) in self._contents:
                continue
            if issubclass(kind, ModuleType):
                if _is_users(item) and (id(item), names) not in self._modules:
                    self._modules.add((id(item), names))
                    pending += self._watch_names(vars(item), names)
            elif not issubclass(kind, type) or _is_users(sys.modules.get(item.__module__)):
                contents = _contents(item)
                spare = item.copy() if kind in (dict, set) else None
                spare = list.copy(item) if issubclass(kind, list) else spare
                self._contents[id(item)] = item, spare, contents
                pending += contents
                if issubclass(kind, (*_BUFFERS, Iterator)):
                    self._hidden.append((item, _hidden_state(item)))

    def changed(self) -> list[Any]:
        """The objects whose contents are no longer the same objects."""
        changed = [
            item
            for item, _, before in self._contents.values()
            if len(now := _contents(item)) != len(before) or any(map(operator.is_not, now, before))
        ]
        changed += [item for item, state in self._hidden if _hidden_state(item) != state]
        changed += [torch] * (_settings() != self._settings)
        return changed + [space for space, name, old in self._names if space.get(name) is not old]

    def before(self, items: list[Any]) -> list[Any]:
        return self._contents[id(items)][1]

    def restore(self) -> None:
        """Takes back what a block did to containers and globals, if it ran only on a guess."""
        for item in self.changed():
            _, spare, _ = self._contents.get(id(item), (None, None, None))
            if spare is not None:
                item.clear()
                (item.extend if isinstance(item, list) else item.update)(spare)
        for space, name, old in self._names:
            if old is not None:
                space[name] = old

    def _watch_names(self, space: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
        self._names += [(space, name, space.get(name)) for name in names]
        return [space.get(name) for name in names]


def _settings() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()


def _is_users(module: ModuleType | None) -> bool:
    file = vars(module).get("__file__") if module is not None else None
    return is_users(file) if file else module is not None and module.__name__ == "__main__"


def _contents(item: Any) -> list[Any]:
    kind = type(item)
    if kind in (dict, list, tuple, set, deque):
        return [*item, *item.values()] if kind is dict else list(item)
    if issubclass(kind, type):
        return [*vars(item).values(), *item.__bases__]
    if kind is FunctionType:
        return [vars(item), item.__defaults__, item.__kwdefaults__, *(item.__closure__ or ())]
    if kind is BuiltinFunctionType:
        return [item.__self__]
    if kind.__module__.startswith(("refimpl.", "torch._", "torch.fx.")) and not isinstance(
        item, list
    ):
        return []
    # Asking for the dictionary makes the instance have one, rather than gain it later.
    getattr(item, "__dict__", None)
    return gc.get_referents(item)


def _hidden_state(item: Any) -> Any:
    """What a buffer or an iterator holds other than Python objects."""
    if isinstance(item, _BUFFERS):
        return hash(item.tobytes() if isinstance(item, numpy.ndarray) else bytes(item))
    if isinstance(item, itertools.count):
        return repr(item)
    frame = getattr(item, "gi_frame", None)
    return frame.f_lasti if frame is not None else operator.length_hint(item)
