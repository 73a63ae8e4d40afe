"""Describes a call: its arguments, and the Python state that they and the model lead to."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from threading import RLock
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from refimpl._torch_compat import Args, Kwargs, pytree
from refimpl.frontends import boundary
from refimpl.frontends.compiled.keys import (
    Kind,
    Shape,
    described,
    identities,
    layouts,
    of_gradient,
    settings,
    sharing_containers,
)
from refimpl.frontends.compiled.sparse import with_sparse
from refimpl.frontends.compiled.watch import Watch
from refimpl.tracing.inputs import argument_names, leaf_names
from refimpl.tracing.side_effects.gradients import is_dense
from refimpl.tracing.state.usage import ByReference, StateUsage, is_countable, unboxed
from refimpl.tracing.stores import as_input

_MOST_STRUCTURES = 64


class Absent(NamedTuple):
    """Stands for the gradient that `leaf` doesn't have, until a program needs a tensor there."""

    leaf: Tensor


def present(operand: object) -> object:
    if type(operand) is not Absent:
        return operand
    return torch.zeros_like(operand.leaf, requires_grad=False)


class ModelCall:
    """One call, however many attempts it takes.

    `shapes` has an entry for each of the `leaves`, and then for each of the watch's tensors. An
    int's is its value. `counted` are the positions of the leaves that are counters.
    `gradients` has the `.grad` of each of the watch's leaves.
    """

    _seed: np.ndarray | None = None
    kind: Kind
    shapes: tuple[Shape, ...]
    counted: Sequence[int] = ()
    gradients: Sequence[Tensor | None] = ()
    watch: Watch
    # Compiles and runs a backward pass that the trace has deferred.
    run_backward: Callable[..., Any]
    progress: Literal["begun", "failed a check", "passed"] = "begun"

    def __init__(
        self,
        args: Any,
        kwargs: Kwargs,
        leaves: Sequence[object],
        names: Callable[[], Sequence[str]],
    ) -> None:
        self.args, self.kwargs, self.leaves, self.names = args, kwargs, leaves, names

    def seed(self) -> np.ndarray:
        if self._seed is None:
            words = torch.randint(2**32, (2,), device="cpu").to(torch.uint32)
            self._seed = boundary.to_argument(words)
        return self._seed

    def as_given(self) -> tuple[tuple[object, ...], dict[str, object]]:
        return tuple(map(unboxed, self.args)), {name: unboxed(x) for name, x in self.kwargs.items()}

    def inputs(self, held: Sequence[int]) -> Sequence[object]:
        """A graph's: the leaves, the counters and the gradients, and the `held` watched tensors.

        In the place of an uncertain gradient that isn't there is an `Absent`.
        """
        watch, leaves = self.watch, self.leaves
        if not (held or self.counted or watch.counters or watch.leaves):
            return leaves
        numbers = [reading.holder.read()[key] for reading, key in watch.counters]
        numbers += [leaves[position] for position in self.counted]
        tensors = (watch.tensors[place] for place in held)
        return [*leaves, *map(as_input, numbers), *self._gradient_inputs(), *tensors]

    def _gradient_inputs(self) -> Iterator[Tensor | Absent]:
        flags, watch = [], self.watch
        for found, x, is_uncertain in zip(
            watch.leaves, self.gradients, watch.uncertain, strict=True
        ):
            if is_uncertain:
                flags.append(x is not None)
            if is_dense(x) or (is_uncertain and x is None):
                yield Absent(found.value) if x is None else x
        if flags:
            yield torch.from_numpy(np.array(flags))

    def named(self) -> list[tuple[str, Any]]:
        """What each of the `shapes` belongs to."""
        held = [(self.watch.heap.find(x).name, x) for x in self.watch.tensors]  # type: ignore[union-attr]
        return [*zip(self.names(), self.leaves, strict=True), *held]

    def containers(self) -> list[tuple[str, Any]]:
        """The lists, tuples and dicts that are arguments, or that the state holds."""
        names = argument_names(self.watch.heap.objects[0].value, len(self.args))
        given = [*zip(names, self.args, strict=True), *self.kwargs.items()]
        given += [(found.name, found.value) for found in self.watch.heap.objects if found.is_open]
        return [(name, x) for name, x in given if type(x) in (list, tuple, dict)]

    def counters(self) -> list[str]:
        held = [reading.name(key) for reading, key in self.watch.counters]
        return held + [self.names()[position] for position in self.counted]


class Describer:
    """The model's state is watched apart from the arguments', which is often new on each call."""

    def __init__(
        self, model: object, usage: StateUsage, lock: RLock, on_watch: Callable[[Watch], None]
    ) -> None:
        self._model, self._usage, self._lock, self._on_watch = model, usage, lock, on_watch
        self._of_model: Watch | None = None
        self._of_arguments: Watch | None = None
        self._states: WeakValueDictionary[Any, _StateKey] = WeakValueDictionary()
        self._names: dict[Hashable, list[str]] = {}

    def describe(self, args: tuple[object, ...], kwargs: dict[str, object]) -> ModelCall:
        usage = self._usage
        if by_reference := usage.by_reference:
            args = tuple([ByReference([x]) if i in by_reference else x for i, x in enumerate(args)])
            kwargs = {
                name: ByReference([x]) if name in by_reference else x for name, x in kwargs.items()
            }
        leaves: Sequence[object] = args
        structure = None
        met: Any = []
        if kwargs or not all([isinstance(arg, Tensor) for arg in args]):  # noqa: C419
            leaves, structure = pytree.tree_flatten((args, kwargs), is_leaf=met.append)
        call = ModelCall(
            args, kwargs, leaves, partial(self._named, structure or len(args), args, kwargs)
        )
        if sparse := with_sparse(args, kwargs, leaves):
            usage.by_reference |= sparse
            return self.describe(*call.as_given())
        objects: list[int] = []
        pairs = [described(leaf, position, objects) for position, leaf in enumerate(leaves)]
        if usage.counters and structure and (numbers := _countable(leaves)):
            names = call.names()
            call.counted = [i for i in numbers if names[i] in usage.counters]
            for position in call.counted:
                pairs[position] = (type(leaves[position]), "counter"), None
        watch = self._of_model
        if watch is None or not watch.holds():
            watch = self._watch_model()
        if objects:
            names = call.names()
            watch = self._watch_arguments(watch, [(names[i], leaves[i]) for i in objects])
        if met and (shared := sharing_containers(args, kwargs, met, leaves, watch.heap)):
            usage.by_reference |= shared
            return self.describe(*call.as_given())
        given = leaves
        gradients: tuple[object, ...] = ()
        if watch.leaves:
            call.gradients = [found.value.grad for found in watch.leaves]
            given = [*leaves, *call.gradients]
        same = identities(given, watch.places) if watch.places or len(leaves) > 1 else None
        if watch.leaves:
            # Which tensor is which is told by position, and so by which gradients are there.
            uncertain = [False] * len(watch.leaves) if same else watch.uncertain
            gradients = tuple(map(of_gradient, call.gradients, uncertain))
        strides = layouts(given) if usage.heeds_layouts else ()
        kinds, shapes = zip(*pairs, strict=True) if pairs else ((), ())
        call.kind = Kind(kinds, structure, settings(), same, strides, gradients, watch.state)
        call.shapes, call.watch = shapes + watch.shapes, watch
        return call

    def is_current(self, call: ModelCall) -> bool:
        """Another thread may have changed the state's usage since the call was described."""
        if call.watch is self._of_model:
            return True
        self.forget()
        again = self.describe(*call.as_given())
        return (again.kind, again.shapes) == (call.kind, call.shapes)

    def forget(self) -> None:
        """For when the state's usage has changed."""
        self._of_model = self._of_arguments = None

    def forget_arguments(self) -> None:
        """A watch would keep alive the tensors that a call has replaced, as in a decoder's cache.

        One of a model and its optimiser is worth more, as the next step will bring them again.
        """
        if (watch := self._of_arguments) and len(watch.leaves) == len(watch.of_model.leaves):
            self._of_arguments = None

    def _named(self, structure: Hashable, args: Args, kwargs: Kwargs) -> list[str]:
        if (names := self._names.get(structure)) is None:
            names = leaf_names(self._model, args, kwargs)
            self._names = dict([*self._names.items(), (structure, names)][-_MOST_STRUCTURES:])
        return names

    def _watch_model(self) -> Watch:
        with self._lock:
            idle, last = self._usage.idle, self._of_model
            if last and last.renew():
                self._of_arguments = None
                return last
            watch = Watch(self._usage.walk(self._model), self._usage)
            # A trace vouches only for the attributes that were idle while it ran.
            key = idle.places, *watch.values
            if last and key not in self._states and idle.add_restless(last.heap.changes()):
                self.forget()
                return self._watch_model()
            watch.state = self._states.setdefault(key, _StateKey())
            self._note_replacements(watch, last)
            self._on_watch(watch)
            self._of_model = watch
            return watch

    def _watch_arguments(self, base: Watch, objects: list[tuple[str, object]]) -> Watch:
        last = self._of_arguments
        last = last if last and last.is_of(base, objects) else None
        if last and last.holds():
            return last
        with self._lock:
            if last and last.renew():
                return last
            watch = Watch(base.heap.extended(objects), self._usage, base, objects)
            watch.state = self._states.setdefault((base.state, *watch.values), _StateKey())
            self._note_replacements(watch, last)
            self._of_arguments = watch
            return watch

    def _note_replacements(self, watch: Watch, last: Watch | None) -> None:
        """A walk that found nothing new need not be repeated for the same cause."""
        if last and last.state is watch.state:
            self._usage.renewed |= watch.replaced_since(last)


class _StateKey:
    """One stands for all the watches with equal values, and is quick to compare."""


def _countable(leaves: Sequence[object]) -> list[int]:
    return [position for position, leaf in enumerate(leaves) if is_countable(leaf)]
