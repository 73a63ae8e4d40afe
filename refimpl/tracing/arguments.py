"""Repeats on each call what the model stores in an argument, such as a cache, or on a module.

A later call brings other objects of the same make, so each is known by the way to it from the
roots: the leaves of the arguments, and then the modules. What the model stored leaves the graph as
further results.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import nn

from refimpl._torch_compat import FakeTensor, pytree
from refimpl.tracing.effects import MISSING, Change, Snapshot, contents, holder_of
from refimpl.tracing.fakes import is_symbolic

_DEEPEST = 4
_ROOTS: ContextVar[Sequence[Any]] = ContextVar("roots")


@dataclass(frozen=True)
class Place:
    """A root, and then attributes, keys and indices."""

    steps: tuple[Any, ...]

    def __call__(self, values: Any = ()) -> Any:
        value: Any = list(_ROOTS.get())
        for step in self.steps:
            value = (vars(value) if isinstance(value, nn.Module) else holder_of(value))[step]
        return value

    def holder(self) -> Any:
        value = self()
        return vars(value) if isinstance(value, nn.Module) else holder_of(value)


@dataclass(frozen=True)
class Stores:
    """Gives the model's outputs, once the values after them are under `keys` in their places."""

    keys: tuple[tuple[Place, Any], ...]
    removed: tuple[tuple[Place, Any], ...]

    def __call__(self, values: Any) -> Any:
        outputs, *stored = values
        # Found first, since one store may move the object that the next is meant for.
        targets = [(place.holder(), key) for place, key in self.keys]
        for holder, key in [(place.holder(), key) for place, key in reversed(self.removed)]:
            del holder[key]
        for (holder, key), value in zip(targets, stored, strict=True):
            if isinstance(holder, list) and key == len(holder):
                holder.append(value)
            else:
                holder[key] = value
        return outputs


class Arguments:
    """The objects inside `leaves`, as they are before the model runs."""

    def __init__(self, leaves: Sequence[Any], modules: Sequence[nn.Module] = ()) -> None:
        self._places: dict[int, Place] = {}
        self._snapshot = Snapshot()
        self._modules: dict[int, Place] = {}
        for index, module in enumerate(modules, len(leaves)):
            self._modules[id(vars(module))] = Place((index,))
            self._modules[id(module._buffers)] = Place((index, "_buffers"))
        self._claimed: list[Change] = []
        for index, leaf in enumerate(leaves):
            self._visit(leaf, (index,))

    def place_of(self, value: Any) -> Place | None:
        return self._places.get(id(holder_of(value)))

    def claim(self, model: Snapshot) -> None:
        """Takes on the tensors set as attributes or buffers, as in `self.loss = ...`.

        One of a run-time size, or a counter set beside them, would call for a trace on every call.
        """
        changes = [c for c in model.changes() if id(c.holder) in self._modules]
        changes = [change for change in changes if not change.is_recomputed_by_hook]
        if all(isinstance(c.new, FakeTensor) and not is_symbolic(c.new.shape) for c in changes):
            self._claimed = changes
            for change in changes:
                change.undo()

    def take_back(self) -> tuple[Stores, list[Any]] | None:
        """Undoes what the model has stored, and returns it."""
        places = self._places | self._modules
        changes = [*self._snapshot.changes(), *self._claimed]
        self._snapshot.restore()
        kept = [change for change in changes if change.new is not MISSING]
        keys = tuple((places[id(c.holder)], c.key) for c in kept)
        removed = tuple((places[id(c.holder)], c.key) for c in changes if c.new is MISSING)
        return (Stores(keys, removed), [change.new for change in kept]) if changes else None

    def _visit(self, value: Any, steps: tuple[Any, ...]) -> None:
        holder = holder_of(value)
        if callable(value) or not isinstance(holder, dict | list | tuple):
            return
        if id(holder) in self._places or len(steps) > _DEEPEST:
            return
        if not isinstance(holder, tuple):
            self._places[id(holder)] = Place(steps)
            self._snapshot.watch("", value, depth=0)
        for key, item in contents(holder).items():
            self._visit(item, (*steps, key))


def unflatten(results: Sequence[Any], spec: Any, roots: Sequence[Any]) -> Any:
    """The outputs of a call, whose `roots` this brings up to date."""
    token = _ROOTS.set(roots)
    try:
        return pytree.tree_unflatten(results, spec)
    finally:
        _ROOTS.reset(token)
