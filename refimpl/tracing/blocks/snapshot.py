"""Notices whether a block of the model's Python changed any object that it could reach."""

from collections.abc import Hashable, Iterable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import attributes_of
from refimpl.tracing.origin import Author
from refimpl.tracing.state.heap import Change, Found, Heap, undo
from refimpl.tracing.state.holders import Entries, Holder, holders_of


class Snapshot:
    """What a frame and those that it calls can reach. Tensors' values are not its job."""

    def __init__(self, frame: FrameType, variables: Mapping[str, object]) -> None:
        self._settings = _settings()
        self._heap = Heap(variables.items(), _open, Author.PACKAGE)
        self._heap.add_frame(frame)

    def add_frame(self, frame: FrameType) -> None:
        """Adds the globals and the enclosing variables that a function names, before it runs."""
        self._heap.add((name, frame.f_locals.get(name)) for name in frame.f_code.co_freevars)
        self._heap.add_frame(frame)

    def changes(self) -> list[Change]:
        return self._heap.changes()

    @property
    def keeps_settings(self) -> bool:
        return _settings() == self._settings

    def changed(self) -> list[Any]:
        readings = dict.fromkeys(change.reading for change in self.changes())
        return [each.holder.target for each in readings] + [torch] * (not self.keeps_settings)

    def before(self, items: list[Any]) -> list[object]:
        reading = next(each for each in self._heap.readings if each.holder.target is items)
        return list(reading.parts.values())

    def restore(self) -> None:
        """Takes back what a block did, if it ran only on a guess."""
        undo(self._heap.changes())


class _OfTensor(Holder):
    def read(self) -> dict[Any, Any]:
        return attributes_of(self.target)

    def put(self, key: Hashable, value: object) -> None:
        Entries(vars(self.target)).put(key, value)


def _open(found: Found) -> Iterable[Holder]:
    value = found.value
    return [_OfTensor(value)] if isinstance(value, Tensor) else holders_of(value)


def _settings() -> tuple[object, ...]:
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocast
