"""What traces have shown of how a model uses its Python state, and so of how to watch it.

Each finding is known by the name of a place. Every later trace puts it to the test, and gives it
up for good if the model doesn't keep to it.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from refimpl._torch_compat import global_forward_hooks
from refimpl.tracing.state.heap import Found, Heap, Reading
from refimpl.tracing.state.holders import Holder, Items, holders_of, holders_with_flags, hooks_of
from refimpl.tracing.state.idle import Idle

# A longer container is likely a vocabulary or a data set, so it starts out as unread.
_LONGEST = 4096


class LookUpAgain(BaseException):
    """Abandons a trace that has changed the `StateUsage`: the call must be looked up again."""


class ByReference(list[Any]):
    """Holds an argument that the model gets itself, where it would otherwise get a copy."""


def unboxed(argument: object) -> Any:
    return argument[0] if type(argument) is ByReference else argument


class Variables(NamedTuple):
    """What a trace takes beside the model: the objects among the arguments, and what varies.

    `numbers` names the leaves that are counters, and `dims` are of other leaves, both by position.
    `held` are tensors of the state, each with its name and its dims.
    """

    objects: Sequence[tuple[str, object]] = ()
    numbers: Mapping[int, str] = {}
    dims: Mapping[int, Any] = {}
    held: Sequence[tuple[str, Tensor, object]] = ()


@dataclass
class StateUsage:
    """`counters` are numbers that change, and that the model's graph takes as inputs.

    An `unread` list is only appended to, and an `unread` tensor is only replaced or left alone.
    A `fixed` place has proved to be neither. `gradients` are the tensors whose `.grad` is used.
    For the `uncertain` among those, the graph is told at run time whether there is one.
    `by_reference` are the arguments that are written to, and `roots` what only running revealed.
    A `renewed` container or tensor is replaced by one of the same make between calls.
    A model that `heeds_layouts` can tell an argument's strides. One that `heeds_hooks` takes
    gradients, and so runs the hooks on its tensors.
    """

    counters: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)
    fixed: set[str] = field(default_factory=set)
    gradients: set[str] = field(default_factory=set)
    uncertain: set[str] = field(default_factory=set)
    by_reference: set[int | str] = field(default_factory=set)
    roots: dict[str, Any] = field(default_factory=dict)
    renewed: set[str] = field(default_factory=set)
    heeds_layouts: bool = False
    heeds_hooks: bool = False
    idle: Idle = field(default_factory=Idle)

    def walk(self, model: object) -> Heap:
        heap = Heap([("model", model)], self._open)
        heap.add([("the global hooks", global_forward_hooks), *self.roots.items()])
        self.counters |= set(_scheduled(heap)) - self.fixed
        return self.walk(model) if self.idle.add_owners(heap) else heap

    def is_unread(self, found: Found) -> bool:
        value = found.value
        if type(value) in (list, deque, dict):
            is_likely = len(value) > _LONGEST or found.name in self.unread
            return is_likely and found.name not in self.fixed
        return found.name in self.unread and isinstance(value, Tensor)

    def is_put_off(self, found: Found) -> bool:
        """One of torch's schedulers goes unwatched, for as long as the model only steps it."""
        kind = type(found.value)
        is_torchs = issubclass(kind, LRScheduler) and kind.__module__.startswith("torch.")
        return is_torchs and found.name not in self.fixed

    def counters_in(self, readings: Sequence[Reading]) -> list[tuple[Reading, Any]]:
        numbers = countable_in(readings) if self.counters else ()
        return [(reading, key) for reading, key in numbers if reading.name(key) in self.counters]

    def leaves_in(self, objects: Sequence[Found]) -> list[Found]:
        """The tensors whose `.grad` is a part of the state."""
        named = (x for x in objects if x.name in self.gradients) if self.gradients else ()
        return [found for found in named if isinstance(found.value, Tensor)]

    def copy(self) -> "StateUsage":
        return StateUsage(**{name: copy(each) for name, each in vars(self).items()})

    def fix(self, names: Iterable[str]) -> None:
        self.fixed.update(names)
        self.counters -= self.fixed
        self.unread -= self.fixed

    def _open(self, found: Found) -> Iterable[Holder]:
        if isinstance(found.value, Tensor):
            holders = (holders_of if self.is_unread(found) else holders_with_flags)(found.value)
            has_hooks = self.heeds_hooks and found.value.requires_grad and found.value.is_leaf
            return [*holders, *[hooks_of(found.value)] * has_hooks]
        if self.is_unread(found):
            self.unread.add(found.name)
            return ()
        if self.is_put_off(found):
            return ()
        if type(found.value) is ByReference:
            return [_Box(found.value)]
        return holders_of(found.value, self.idle.of(found))


class _Box(Items):
    def step(self, key: Hashable) -> str:
        return ""


def countable_in(readings: Sequence[Reading]) -> list[tuple[Reading, Hashable]]:
    return [
        (reading, key)
        for reading in readings
        for key, part in reading.parts.items()
        if is_countable(part) and (reading.holder.is_writable or _is_float_in_tuple(reading, part))
    ]


def _is_float_in_tuple(reading: Reading, part: object) -> bool:
    """Such as one of Adam's betas. A tuple of ints is more likely a shape, so those stay."""
    found = reading.of
    is_replaceable = found.parent is not None and found.parent.holder.is_writable
    return type(part) is float and type(found.value) is tuple and is_replaceable


def _scheduled(heap: Heap) -> Iterator[str]:
    """The numbers that a scheduler will change, by the marks that it leaves on each group."""
    for reading in heap.readings:
        if "initial_lr" in (group := reading.parts) and "params" in group:
            yield reading.name("lr")
            if "max_momentum" in group:
                yield (
                    reading.name("betas") + "[0]" if "betas" in group else reading.name("momentum")
                )


def is_countable(value: object) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**62)
