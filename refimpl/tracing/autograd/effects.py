"""Finds and takes back what a backward pass, traced ahead of its time, wrote to Python objects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from refimpl.tracing.side_effects.reads import Spy
from refimpl.tracing.state.heap import NOBODY, Change, Found, Heap, undo
from refimpl.tracing.state.holders import LRU_CACHE, Holder, holders_of


class Untouched:
    """Watches the `model`'s state as it is now, and what `roots` lead to beyond that."""

    def __init__(self, model: Heap, roots: Sequence[object]) -> None:
        def open(found: Found) -> Iterable[Holder]:
            is_closed = isinstance(found.value, Tensor) or model.find(found.value)
            return () if is_closed else holders_of(found.value)

        self._model = model
        self._now = [replace(each, parts=each.holder.read()) for each in model.readings]
        logs = [
            (each.name(key), (part, part.appended))
            for each in self._now
            for key, part in each.parts.items()
            if isinstance(part, Spy)
        ]
        # What the forward pass has stored is new to the model's walk.
        stored = [
            (now.name(key), part)
            for now, before in zip(self._now, model.readings, strict=True)
            for key, part in now.parts.items()
            if part is not before.parts.get(key)
        ]
        self._beyond = Heap([*(("", root) for root in roots), *logs, *stored], open, NOBODY)

    def restore(self) -> list[Change]:
        readings = [*self._now, *self._model.readings[len(self._now) :], *self._beyond.readings]
        changes = [
            Change(each, *edit)
            for each in readings
            if not isinstance(each.holder.target, LRU_CACHE)
            for edit in each.holder.edits(each.parts, each.holder.read())
        ]
        undo(changes)
        return changes
