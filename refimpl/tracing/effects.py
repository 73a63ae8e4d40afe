"""Finds what the model's Python changed during a trace, and puts it back."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType
from typing import Any

from torch import Tensor, nn

MISSING: Any = object()
_PLAIN = (bool, int, float, str, bytes, type(None))
_TORCH_OWN = set(vars(nn.Module())) - {"training"}


@dataclass(frozen=True)
class Change:
    """`name` was rebound. `owner` and `attribute` are given if it is a module's attribute."""

    name: str
    old: Any
    new: Any
    owner: nn.Module | None = None
    attribute: str | None = None

    @property
    def is_recomputed_by_hook(self) -> bool:
        """`weight_norm`, `spectral_norm` and `prune` set a weight anew before each call."""
        hooks = self.owner._forward_pre_hooks.values() if self.owner is not None else ()
        names = [getattr(hook, "name", getattr(hook, "_tensor_name", None)) for hook in hooks]
        return self.attribute in names or str(self.attribute).startswith("_flat_weight")


class Snapshot:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[str, Any, dict[Any, Any], nn.Module | None]] = {}

    def watch(self, name: str, holder: Any, owner: nn.Module | None = None) -> None:
        if isinstance(holder, dict | list | set | CellType) and id(holder) not in self._watched:
            self._watched[id(holder)] = (name, holder, _contents(holder), owner)

    def watch_module(self, path: str, module: nn.Module) -> None:
        path = path or "self"
        for holder in (vars(module), module._parameters, module._buffers, module._modules):
            self.watch(path, holder, module)
        for attribute, value in vars(module).items():
            # An RNN's list of weights is torch's own cache.
            if attribute not in _TORCH_OWN and not attribute.startswith("_flat_weight"):
                self.watch(f"{path}.{attribute}", value)

    def changes(self) -> Iterator[Change]:
        for name, holder, before, owner in self._watched.values():
            after = _contents(holder)
            for key in before | after:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if _same(old, new):
                    continue
                if owner is not None:
                    yield Change(f"{name}.{key}", old, new, owner, key)
                else:
                    yield Change(name, old, new)

    def restore(self) -> None:
        for _, holder, before, _ in self._watched.values():
            after = _contents(holder)
            if before.keys() == after.keys() and all(after[k] is before[k] for k in before):
                continue
            if isinstance(holder, CellType):
                holder.cell_contents = before[0]
            elif isinstance(holder, list):
                holder[:] = before.values()
            else:
                # Never empty, since another thread may be reading it.
                holder.update(before)
                for key in after.keys() - before.keys():
                    holder.pop(key) if isinstance(holder, dict) else holder.remove(key)


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        return {0: holder.cell_contents}
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    return dict(enumerate(holder) if isinstance(holder, list) else holder)


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or isinstance(old, Tensor):
        return False
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    return isinstance(old, _PLAIN) and old == new
