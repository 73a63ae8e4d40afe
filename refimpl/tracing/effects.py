"""Finds what the model's Python changed during a trace, and puts it back."""

import dis
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from refimpl.tracing.origin import is_library

MISSING: Any = object()
_PLAIN = (bool, int, float, str, bytes, type(None))
_TORCH_OWN = set(vars(nn.Module()))
_MUTABLE = (dict, list, set, deque, CellType)
_DEPTH = 3


@dataclass(frozen=True)
class Change:
    """`holder[key]` was rebound. `owner` is the module, if `key` is one of its attributes.

    `outside` means that the model reached `holder` through a closure or a global.
    """

    name: str
    holder: Any
    key: Any
    old: Any
    new: Any
    owner: nn.Module | None
    outside: bool

    @property
    def is_recomputed_by_hook(self) -> bool:
        """`weight_norm`, `spectral_norm` and `prune` set a weight anew before each call."""
        if self.owner is None:
            return False
        hooks = self.owner._forward_pre_hooks.values()
        names = [getattr(hook, "name", getattr(hook, "_tensor_name", None)) for hook in hooks]
        return self.key in names or self.key.startswith("_flat_weight")

    def leaves(self) -> list[Any]:
        """The new value, and whatever it holds."""
        found = level = [self.new]
        for _ in range(_DEPTH):
            level = [item for value in level for item in contents(holder_of(value)).values()]
            found = found + level
        return found

    def undo(self) -> None:
        if self.old is MISSING:
            del self.holder[self.key]
        else:
            self.holder[self.key] = self.old


class Snapshot:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[str, Any, dict[Any, Any], nn.Module | None]] = {}
        self._outside: set[int] = set()

    def watch(self, name: str, value: Any, depth: int = _DEPTH) -> None:
        """Remembers what a container, an object or a function's variables hold now."""
        value = getattr(value, "__func__", value) if callable(value) else value
        if isinstance(value, FunctionType):
            self._watch_variables(value)
        elif self._remember(name, holder := holder_of(value)) and depth:
            for item in contents(holder).values():
                if not isinstance(item, (*_PLAIN, FunctionType)):
                    self.watch(name, item, depth - 1)

    def watch_module(self, path: str, module: nn.Module) -> None:
        path = path or "self"
        for holder in (vars(module), module._parameters, module._buffers, module._modules):
            self._remember(path, holder, module)
        for attribute, value in vars(module).items():
            if attribute not in _TORCH_OWN and not attribute.startswith("_flat_weight"):
                self.watch(f"{path}.{attribute}", value)
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        for function in (module.forward, *hooks):
            self.watch(path, function)

    def holds(self, value: Any) -> bool:
        return id(holder_of(value)) in self._watched

    def changes(self) -> Iterator[Change]:
        for name, holder, before, owner in self._watched.values():
            after = contents(holder)
            for key in before | after:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if not _same(old, new):
                    label = f"{name}.{key}" if owner is not None else name or str(key)
                    yield Change(label, holder, key, old, new, owner, id(holder) in self._outside)

    def restore(self) -> None:
        for _, holder, before, _ in self._watched.values():
            after = contents(holder)
            if before.keys() == after.keys() and all(after[k] is before[k] for k in before):
                continue
            if isinstance(holder, CellType):
                holder.cell_contents = before.get(0)
            elif isinstance(holder, list):
                holder[:] = before.values()
            elif isinstance(holder, deque):
                holder.clear()
                holder.extend(before.values())
            else:
                # Never emptied, since another thread may be reading it.
                holder.update(before)
                for key in after.keys() - before.keys():
                    (holder.pop if isinstance(holder, dict) else holder.remove)(key)

    def _remember(self, name: str, holder: Any, owner: nn.Module | None = None) -> bool:
        new = isinstance(holder, _MUTABLE) and id(holder) not in self._watched
        if new:
            self._watched[id(holder)] = (name, holder, contents(holder), owner)
        return new

    def _watch_variables(self, function: FunctionType) -> None:
        code = function.__code__
        if is_library(code.co_filename):
            return
        count = len(self._watched)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.watch(name, cell, depth=2)
        if global_names(code, "STORE_GLOBAL"):
            self._remember("", function.__globals__)
        for name in global_names(code, "LOAD_GLOBAL"):
            self._remember(name, function.__globals__.get(name))
        self._outside.update(islice(reversed(self._watched), len(self._watched) - count))


@lru_cache(maxsize=1024)
def global_names(code: CodeType, instruction: str) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == instruction]
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return names + [name for each in nested for name in global_names(each, instruction)]


def holder_of(value: Any) -> Any:
    """Where `value` keeps its parts: itself for a container, its attributes for a plain object."""
    if isinstance(value, (*_MUTABLE, tuple)):
        return value
    if isinstance(value, nn.Module | Tensor | type) or not hasattr(value, "__dict__"):
        return ()
    package = type(value).__module__.partition(".")[0]
    foreign = package in sys.stdlib_module_names or package == "refimpl"
    return () if foreign and not isinstance(value, SimpleNamespace) else vars(value)


def contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        try:
            return {0: holder.cell_contents}
        except ValueError:  # The variable isn't bound yet.
            return {}
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    # Not through `items`, which a lazy mapping overrides.
    return dict(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    return isinstance(old, _PLAIN) and old == new
