"""Repeats on each call what a trace wrote to Python objects.

A later call brings other objects of the same make, so each is known by its position in the walk.
The traced values among those written leave the graph as further results.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from refimpl._torch_compat import attributes_of, pytree
from refimpl.errors import TraceError
from refimpl.tracing.inputs import Input
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.recording.fakes import SYMBOLIC
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.kept_views import Retake, shared_memory
from refimpl.tracing.side_effects.objects import Itself, Packer, Parts, is_traced
from refimpl.tracing.side_effects.reads import Spy
from refimpl.tracing.sparse.matrices import is_ragged
from refimpl.tracing.state.heap import Heap, inside
from refimpl.tracing.state.holders import MISSING, PLAIN

# The call that is being finished: its heap, the leaves of its arguments, and the objects made.
_CALL: ContextVar[tuple[Heap, Sequence[object], dict[int, object]]] = ContextVar("call")


def unflatten(
    results: Sequence[object], spec: pytree.TreeSpec, heap: Heap, leaves: Sequence[object]
) -> Any:
    """The outputs of a call, whose `heap` this brings up to date."""
    token = _CALL.set((heap, leaves, {}))
    try:
        return pytree.tree_unflatten(results, spec)
    finally:
        _CALL.reset(token)


@dataclass(frozen=True)
class _Existing:
    index: int

    def __call__(self, values: object) -> object:
        return _CALL.get()[0].objects[self.index].value


@dataclass(frozen=True)
class _Argument:
    index: int

    def __call__(self, values: object) -> object:
        return _CALL.get()[1][self.index]


@dataclass(frozen=True)
class _Made:
    """A new object. Only its first mention has a value, so that all get the same one."""

    number: int

    def __call__(self, values: Any) -> object:
        made = _CALL.get()[2]
        return made.setdefault(self.number, values[0]) if values else made[self.number]


@dataclass(frozen=True)
class _NewParameter:
    requires_grad: bool

    def __call__(self, values: Any) -> object:
        return nn.Parameter(values[0].detach(), self.requires_grad)


def _with_attributes(values: Any) -> Tensor:
    tensor, attributes = values
    vars(tensor).update(attributes)
    return tensor


@dataclass(frozen=True)
class Writes:
    """Gives the model's outputs, once each edit is made in its holder and each log is extended."""

    holders: tuple[int, ...]

    def __call__(self, values: Any) -> object:
        outputs, edits, appended = values
        readings = _CALL.get()[0].readings
        for index, (key, value) in zip(self.holders, edits, strict=True):
            readings[index].holder.put(key, value)
        for log, items in appended:
            log.extend(items)
        return outputs


@dataclass(frozen=True)
class _Spread:
    """Each of the `leaves` of `spec` is the position of a result, or is a constant."""

    spec: Any
    leaves: tuple[int | Itself, ...]

    def __call__(self, values: Any) -> object:
        return self.spec.unflatten(
            [values[x] if isinstance(x, int) else x.value for x in self.leaves]
        )


def each_once(leaves: list[object], spec: pytree.TreeSpec) -> tuple[list[object], pytree.TreeSpec]:
    """Leaves out constants and repeats, so traces that differ only in those give one graph."""
    results = {id(x): x for x in leaves if isinstance(x, (Tensor, *SYMBOLIC))}
    if len(results) == len(leaves):
        return leaves, spec
    positions = {key: position for position, key in enumerate(results)}
    spread = _Spread(spec, tuple(positions.get(id(x), Itself(x)) for x in leaves))
    return pytree.tree_flatten(Parts(list(results.values()), spread))


class StatePacker(Packer):
    """`is_storing` is set once the outputs are done. A result that `is_single` suits one call."""

    def __init__(
        self, recorder: Recorder, known: int, leaves: Sequence[Input], stored: list[Any]
    ) -> None:
        super().__init__(recorder.weights.heap)
        self._recorder, self._known, self._has_stores = recorder, known, bool(stored)
        self._leaves = {id(x.value): i for i, x in enumerate(leaves) if x.first is not None}
        self._made: dict[int, object] = {}
        tensors = filter(recorder.fakes.is_our_fake, inside(stored, self._heap))
        self._shared = shared_memory(recorder.aliases, tensors)
        self.is_storing = self.is_single = False

    def pack(self, value: Any) -> object:
        value = value.original if isinstance(value, Spy) else value
        if value is MISSING:
            return Parts([], Itself(MISSING))
        if isinstance(value, PLAIN + SYMBOLIC):
            return super().pack(value)
        is_tensor = isinstance(value, Tensor) and not is_ragged(value)
        if (self.is_storing or not is_tensor) and (older := self._older(value)):
            return older
        if id(value) in self._made:
            return Parts([], _Made(id(value)))
        packed = self._tensor(value) if is_tensor else super().pack(value)
        if (is_tensor and packed is value) or not self._has_stores:
            return packed
        self._made[id(value)] = value
        return Parts([packed], _Made(id(value)))

    def _older(self, value: object) -> Parts | None:
        """The caller's own object, if `value` stands for one."""
        if (found := self._heap.find(value)) is not None and found.index < self._known:
            return Parts([], _Existing(found.index))
        if id(value) in self._leaves:
            return Parts([], _Argument(self._leaves[id(value)]))
        is_real = isinstance(value, Tensor) and not is_traced(value)
        return Parts([], Itself(value)) if is_real else None

    def _tensor(self, value: Tensor) -> object:
        if not is_traced(value) or id(value) in self._open:
            return value
        slot = self._recorder.aliases.slot(value)
        is_view = slot.root in self._shared and slot.root is not slot
        packed = self._view(slot) if is_view else value
        if self.is_storing and isinstance(value, nn.Parameter):
            packed = self._parameter(value, packed)
        own = {name: x for name, x in attributes_of(value).items() if not name.startswith("_")}
        if not own:
            return packed
        self._open.append(id(value))
        packed = Parts([packed, self.pack(own)], _with_attributes)
        self._open.pop()
        return packed

    def _view(self, slot: Slot) -> object:
        if slot in self._shared or slot.base is None or slot.view is None:
            return self._older(self._shared[slot]) or self.pack(self._shared[slot])
        arguments = map(self.pack, (slot.view.args, slot.view.kwargs))
        return Parts([self._view(slot.base), *arguments], Retake.of(slot))

    def _parameter(self, value: Tensor, packed: object) -> Parts:
        """It is made after the call, too late to get a gradient from it."""
        recorder = self._recorder
        if value.requires_grad and recorder.grad and recorder.aliases.node(value).users:
            raise self.refusal(value)
        return Parts([packed], _NewParameter(value.requires_grad))

    def container(self, value: object, children: list[object], spec: pytree.TreeSpec) -> object:
        if not self._has_stores:
            return super().container(value, children, spec)
        return Parts(list(map(self.pack, children)), spec.unflatten)

    def whole(self, value: object) -> Parts:
        if not self.is_storing:
            return super().whole(value)
        self.is_single |= not isinstance(value, np.ndarray)
        return self._itself(value)

    def refusal(self, value: object) -> TraceError:
        if not self.is_storing:
            return super().refusal(value)
        holder = f"{type(value).__name__} that holds traced values"
        what = "Parameter that it also uses" if isinstance(value, nn.Parameter) else holder
        return TraceError(
            f"the model keeps a new {what}, and a graph can't make that on each call.\n"
            "If that only sets the model up, call it once first."
        )
