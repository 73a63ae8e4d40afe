"""Repeats on each call what the model stores in an object that it is given, such as a cache.

A later call brings other objects of the same make, so each is known by the way to it from the
arguments. What the model stored leaves the graph as further results.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from refimpl._torch_compat import pytree
from refimpl.tracing.effects import MISSING, Snapshot, contents, holder_of

_DEEPEST = 4
_ARGUMENTS: ContextVar[Sequence[Any]] = ContextVar("arguments")


@dataclass(frozen=True)
class Place:
    """A leaf of the arguments, and then attributes, keys and indices."""

    steps: tuple[Any, ...]

    def __call__(self, values: Any = ()) -> Any:
        value: Any = list(_ARGUMENTS.get())
        for step in self.steps:
            value = holder_of(value)[step]
        return value


@dataclass(frozen=True)
class Stores:
    """Gives the model's outputs, once the values after them are under `keys` in their places."""

    keys: tuple[tuple[Place, Any], ...]
    removed: tuple[tuple[Place, Any], ...]

    def __call__(self, values: Any) -> Any:
        outputs, *stored = values
        # Found first, since one store may move the object that the next is meant for.
        targets = [(holder_of(place()), key) for place, key in self.keys]
        for holder, key in [(holder_of(place()), key) for place, key in reversed(self.removed)]:
            del holder[key]
        for (holder, key), value in zip(targets, stored, strict=True):
            if isinstance(holder, list) and key == len(holder):
                holder.append(value)
            else:
                holder[key] = value
        return outputs


class Arguments:
    """The objects inside `leaves`, as they are before the model runs."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._places: dict[int, Place] = {}
        self._snapshot = Snapshot()
        for index, leaf in enumerate(leaves):
            self._visit(leaf, (index,))

    def place_of(self, value: Any) -> Place | None:
        return self._places.get(id(holder_of(value)))

    def take_back(self) -> tuple[Stores, list[Any]] | None:
        """Undoes what the model has stored, and returns it."""
        changes = [(self._places[id(c.holder)], c.key, c.new) for c in self._snapshot.changes()]
        self._snapshot.restore()
        keys = tuple((place, key) for place, key, new in changes if new is not MISSING)
        removed = tuple((place, key) for place, key, new in changes if new is MISSING)
        values = [new for *_, new in changes if new is not MISSING]
        return (Stores(keys, removed), values) if changes else None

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


def unflatten(results: Sequence[Any], spec: Any, leaves: Sequence[Any]) -> Any:
    """The outputs of a call on the arguments `leaves`, whose objects this brings up to date."""
    token = _ARGUMENTS.set(leaves)
    try:
        return pytree.tree_unflatten(results, spec)
    finally:
        _ARGUMENTS.reset(token)
