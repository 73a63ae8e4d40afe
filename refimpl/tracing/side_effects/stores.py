"""Finds what a trace wrote to Python objects, and learns from that how to watch them."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from refimpl._torch_compat import FLAT_WEIGHTS, pytree
from refimpl.errors import TraceError
from refimpl.tracing.inputs import Inputs, stride_order
from refimpl.tracing.origin import Author, author_of_module
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.changes import Effects
from refimpl.tracing.side_effects.held import HeldTensors
from refimpl.tracing.side_effects.objects import Parts
from refimpl.tracing.side_effects.reads import Spy, spy_on
from refimpl.tracing.side_effects.replay import StatePacker, Writes, each_once
from refimpl.tracing.state.habits import Habits, Learnt, Variables, is_countable, unboxed
from refimpl.tracing.state.heap import Change, Found, Reading
from refimpl.tracing.state.holders import MISSING, Globals

# Beyond this many, the numbers that a call changes are a table.
MOST_COUNTERS = 256


def as_input(counter: int | float) -> Tensor:
    return torch.from_numpy(np.array(counter, np.int64 if type(counter) is int else np.float64))


class Stores(Effects):
    """One run of the model, for a caller that will `unflatten` the results of each call."""

    def __init__(
        self, recorder: Recorder, inputs: Inputs, habits: Habits, variables: Variables
    ) -> None:
        super().__init__(recorder, inputs)
        self._habits, self._objects = habits, len(self.heap.objects)
        inputs.vary(variables.dims)
        self._counters = [
            (reading, key, inputs.add(reading.name(key), as_input(reading.parts[key])))
            for reading, key in habits.counters_in(self.heap.readings)
        ]
        self._counted_leaves = [
            (name, inputs.leaves[i], inputs.add(name, as_input(inputs.leaves[i].example)))
            for i, name in variables.numbers.items()
        ]
        self._held = [inputs.add(*each) for each in variables.held]
        self._unread = list(filter(habits.is_unread, self.heap.objects))
        self._spies: list[tuple[Found, Spy, int]] = []
        self._replaced: list[tuple[Reading, Any, Any]] = []
        self._is_abandoned = False

    def begin(self) -> tuple[Any, Any]:
        self.inputs.keep_identities(self.heap)
        if self._habits.heeds_layouts:
            self.inputs.keep_layouts(self.recorder)
        for reading, key, leaf in self._counters:
            self._replace(reading, key, leaf.value.item())
        for _, leaf, counter in self._counted_leaves:
            leaf.value = counter.value.item()
        stand_ins = {id(leaf.example): leaf.value for leaf in self._held}
        self._held_tensors = HeldTensors(stand_ins, self.reads.tensors)
        self.recorder.held, self.recorder.knows_flags = self._held_tensors.used, True
        logs = [found for found in self._unread if not isinstance(found.value, Tensor)]
        self._spies = [(found, spy_on(found.value), len(found.value)) for found in logs]
        spies = {id(found.value): (found, spy) for found, spy, _ in self._spies}
        for reading in self.heap.readings if spies else ():
            for key in [key for key, part in reading.parts.items() if id(part) in spies]:
                found, spy = spies[id(reading.parts[key])]
                if not reading.holder.is_writable:
                    self._habits.fix([found.name])
                    raise Learnt
                self._replace(reading, key, spy)
        self._fakes = [(x, set(vars(x.value))) for x in self.inputs.leaves if x.first is not None]
        args, kwargs = super().begin()
        return tuple(map(unboxed, args)), {name: unboxed(x) for name, x in kwargs.items()}

    @contextmanager
    def around_model(self) -> Iterator[None]:
        held = self._held_tensors if self._held else nullcontext()
        with self._habits.idle.tested(self.heap, self._abandon), held:
            yield

    def finish(self, outputs: Any) -> tuple[list[Any], Any]:
        if self._is_abandoned:
            raise Learnt
        changes = self.changes()
        logs = [(spy.original, spy.appended) for _, spy, _ in self._spies if spy.appended]
        stored = [*(change.new for change in changes), *(items for _, items in logs)]
        has_stores = bool(stored)
        packer = StatePacker(self.recorder, self._objects, self.inputs.leaves, stored)
        packed = packer.pack(outputs)
        if has_stores:
            packer.is_storing = True
            edits = [(packer.pack(change.key), packer.pack(change.new)) for change in changes]
            appended = [(packer.pack(log), list(map(packer.pack, items))) for log, items in logs]
            holders = tuple(change.reading.index for change in changes)
            packed = Parts([packed, edits, appended], Writes(holders))
        leaves, spec = each_once(*pytree.tree_flatten(packed))
        results = self.results(self._held_tensors.swapped(leaves))
        self._reject_real_sizes()
        self._learn(changes, stores_tensors=has_stores and any(map(self.traced_in, changes)))
        for change in changes:
            if change.reading.index >= self.known or not change.reading.holder.is_writable:
                raise self.refusal(change)
        self.is_single, self.changes_itself = packer.is_single, has_stores
        self.counters = {x.node.name: reading.name(key) for reading, key, x in self._counters}
        self.counters |= {x.node.name: name for name, _, x in self._counted_leaves}
        return results, spec

    def is_dispensable(self, change: Change) -> bool:
        """The caller may read a weight that a hook derives."""
        return FLAT_WEIGHTS in change.name

    def take_back(self) -> None:
        super().take_back()
        for reading, key, original in reversed(self._replaced):
            reading.holder.put(key, original)
        for found, _, length in self._spies:
            while len(found.value) > length and type(found.value) is not dict:
                found.value.pop()

    def on_gradient(self, tensor: Tensor, is_set: bool) -> None:
        habits, found = self._habits, self.heap.find(tensor)
        if found is not None and found.index < self._objects:
            if found.name not in habits.gradients:
                habits.gradients.add(found.name)
                self._abandon()
        elif given := [x.argument for x in self.inputs.leaves if x.value is tensor]:
            if any(leaf.value is tensor for leaf in self._held):
                raise self.recorder.refusal("the model uses the .grad of a tensor that varies", "")
            habits.whole.update(given)
            self._abandon()
        else:
            super().on_gradient(tensor, is_set)

    def _reject_real_sizes(self) -> None:
        """The caller then traces again, with these shapes static."""
        weights, flags = self.recorder.weights, self.recorder.flags
        lifted = {id(weights.states[name].tensor) for name in weights.placeholders}
        for leaf in self._held:
            if id(leaf.example) in lifted or id(leaf.value) in flags:
                raise TraceError(f"{leaf.name} varies, and is used where only it itself will do")

    def _abandon(self) -> None:
        """A bare `except` in the model would stop this exception, so `finish` raises it again."""
        self._is_abandoned = True
        raise Learnt

    def _replace(self, reading: Reading, key: Any, stand_in: Any) -> None:
        self._replaced.append((reading, key, reading.parts[key]))
        reading.parts[key] = stand_in
        reading.holder.put(key, stand_in)

    def _learn(self, changes: list[Change], stores_tensors: bool) -> None:
        habits, weights = self._habits, self.recorder.weights
        read = self.reads.tensors | {id(weights.states[x].tensor) for x in weights.placeholders}
        broken = [found.name for found in self._unread if id(found.value) in read]
        broken += [f.name for f, spy, n in self._spies if spy.was_read or len(f.value) != n]
        habits.fix(broken)
        known = [change for change in changes if change.reading.index < self.known]
        logs = {change.reading.of.name for change in known if _may_be_logged(change)}
        logs -= habits.fixed
        counted = (c for c in known if _may_be_counted(c) and c.reading.of.name not in logs)
        counters = {change.name for change in counted} - habits.fixed - habits.counters
        counters = counters if len(counters) <= MOST_COUNTERS else set()
        unread = logs
        if stores_tensors:
            tensors = (x for x in self.heap.objects[: self._objects] if _is_loose_tensor(x))
            unread |= {x.name for x in tensors if id(x.value) not in read} - habits.fixed
        unread -= habits.unread
        whole = set(self._written_arguments()) - habits.whole
        roots = {name: x for name, x in self._late_roots(changes) if name not in habits.roots}
        habits.counters |= counters
        habits.unread |= unread
        habits.whole |= whole
        habits.roots |= roots
        relaid = False
        if self.recorder.layouts_show and not habits.heeds_layouts:
            habits.heeds_layouts = True
            relaid = any(stride_order(x.example) for x in self.inputs.leaves if x.first is not None)
        if broken or counters or unread or whole or roots or relaid:
            raise Learnt

    def _written_arguments(self) -> Iterator[int | str]:
        args, kwargs = self.inputs.examples
        keys = dict(zip(self.inputs.names, (*range(len(args)), *kwargs), strict=True))
        for change in self.copies.changes():
            yield keys[change.way[-1][0].of.name]
        for leaf, names in self._fakes:
            flag = self.recorder.flags.get(id(leaf.value), leaf.example.requires_grad)
            added = [name for name in vars(leaf.value).keys() - names if not name.startswith("_")]
            if added or flag != leaf.example.requires_grad:
                yield leaf.argument

    def _late_roots(self, changes: list[Change]) -> Iterator[tuple[str, Any]]:
        """The user's globals that the walk missed, and whatever else was written there."""
        variables = [
            (reading, name)
            for reading in self.heap.readings[self.known :]
            if type(reading.holder) is Globals and reading.holder.is_users
            for name, value in reading.parts.items()
            if not isinstance(value, ModuleType) or author_of_module(value) is Author.USER
        ]
        for change in (change for change in changes if change.reading.index >= self.known):
            if change.variable is not None:
                variables.append(change.variable)
            else:
                root = change.way[-1][0].of
                yield root.name, root.value
        for reading, name in variables:
            yield reading.name(name), Globals(reading.holder.target, [name])


def _may_be_logged(change: Change) -> bool:
    kind = type(change.reading.holder.target)
    return kind is deque or (kind is list and change.old is MISSING)


def _may_be_counted(change: Change) -> bool:
    is_number = type(change.new) in (int, float, torch.SymInt, torch.SymFloat)
    return is_number and is_countable(change.old)


def _is_loose_tensor(found: Found) -> bool:
    """A graph has an input for every parameter and buffer, used or not."""
    if not isinstance(found.value, Tensor) or found.parent is None:
        return False
    owner = found.parent.of.value
    is_registered = isinstance(owner, nn.Module) and found.key not in vars(owner)
    return not is_registered and not isinstance(found.value, nn.Parameter)
