"""Finds what a trace wrote to Python objects, and learns from that how to watch them."""

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from refimpl._torch_compat import FLAT_WEIGHTS, Args, Kwargs, pytree
from refimpl.errors import TraceError
from refimpl.tracing.autograd import caller_tensors, deferring
from refimpl.tracing.inputs import Inputs, stride_order
from refimpl.tracing.origin import Author, author_of_module
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.changes import SideEffects
from refimpl.tracing.side_effects.gradients import Gradients, with_gradients
from refimpl.tracing.side_effects.held import HeldTensors
from refimpl.tracing.side_effects.objects import Parts, is_traced
from refimpl.tracing.side_effects.reads import Spy, spy_on
from refimpl.tracing.side_effects.replay import StatePacker, Writes, each_once
from refimpl.tracing.side_effects.schedules import Schedules
from refimpl.tracing.state.heap import Change, Found, Reading
from refimpl.tracing.state.holders import MISSING, Globals, same
from refimpl.tracing.state.usage import LookUpAgain, StateUsage, Variables, is_countable, unboxed

# Beyond this many, the numbers that a call changes are a table.
MOST_COUNTERS = 256


def as_input(counter: int | float) -> Tensor:
    return torch.from_numpy(np.array(counter, np.int64 if type(counter) is int else np.float64))


class Stores(SideEffects):
    """One run of the model, for a caller that will `unflatten` the results of each call."""

    def __init__(
        self, recorder: Recorder, inputs: Inputs, usage: StateUsage, variables: Variables
    ) -> None:
        super().__init__(recorder, inputs)
        self._usage, self._objects = usage, len(self.heap.objects)
        inputs.vary(variables.dims)
        self._counters = [
            (reading, key, inputs.add(reading.name(key), as_input(reading.parts[key])))
            for reading, key in usage.counters_in(self.heap.readings)
        ]
        self._counted_leaves = [
            (name, inputs.leaves[i], inputs.add(name, as_input(inputs.leaves[i].example)))
            for i, name in variables.numbers.items()
        ]
        self._gradients = Gradients(recorder, inputs, usage, usage.leaves_in(self.heap.objects))
        self._held = [inputs.add(*each) for each in variables.held]
        self._unread = list(filter(usage.is_unread, self.heap.objects))
        self._spies: list[tuple[Found, Spy, int]] = []
        self._replaced: list[tuple[Reading, object, object]] = []
        self._schedules = Schedules(recorder, usage, self._abandon)
        self._is_abandoned = False

    def begin(self) -> tuple[Args, Kwargs]:
        self.inputs.keep_identities(self.heap)
        if self._usage.heeds_layouts:
            self.inputs.keep_layouts(self.recorder)
        tuples: dict[Found, list[Any]] = {}
        for reading, key, leaf in self._counters:
            if reading.holder.is_writable:
                self._replace(reading, key, leaf.value.item())
            else:
                items = tuples.setdefault(reading.of, list(reading.of.value))
                items[key] = leaf.value.item()
        for _, leaf, counter in self._counted_leaves:
            leaf.value = counter.value.item()
        self._gradients.begin()
        stand_ins = {id(leaf.example): leaf.value for leaf in self._held}
        self._held_tensors = HeldTensors(stand_ins, self.reads.tensors)
        self.recorder.held, self.recorder.knows_flags = self._held_tensors.used, True
        logs = [found for found in self._unread if not isinstance(found.value, Tensor)]
        self._spies = [(found, spy_on(found.value), len(found.value)) for found in logs]
        self._replace_everywhere({found: spy for found, spy, _ in self._spies})
        self._replace_everywhere({found: tuple(items) for found, items in tuples.items()})
        self._fakes = [(x, set(vars(x.value))) for x in self.inputs.leaves if x.first is not None]
        args, kwargs = super().begin()
        return tuple(map(unboxed, args)), {name: unboxed(x) for name, x in kwargs.items()}

    @contextmanager
    def around_model(self) -> Iterator[None]:
        held = self._held_tensors if self._held else nullcontext()
        idle = self._usage.idle.tested(self.heap, self._abandon)
        with idle, super().around_model(), self._schedules.put_off(), held:
            yield

    def finish(self, outputs: object) -> tuple[list[object], pytree.TreeSpec]:
        if self._is_abandoned:
            raise LookUpAgain
        self._schedules.reject_if_returned(outputs)
        changes = self.changes()
        logs = [(spy.original, spy.appended) for _, spy, _ in self._spies if spy.appended]
        stored = [*(change.new for change in changes), *(items for _, items in logs)]
        gradients = self._gradients.changed()
        stored += [x.value for x in gradients.values()]
        stored += self._schedules.steps
        has_stores, deferred = bool(stored), deferring.waiting(self.recorder)
        updates = caller_tensors.updates(self.recorder, self.inputs.leaves)
        stored += [None] * len([*deferred, *updates])
        packer = StatePacker(self.recorder, self._objects, self.inputs.leaves, stored)
        packed = packer.pack(outputs)
        if has_stores:
            packer.is_storing = True
            edits = [(packer.pack(change.key), packer.pack(change.new)) for change in changes]
            appended = [(packer.pack(log), list(map(packer.pack, items))) for log, items in logs]
            holders = tuple(change.reading.index for change in changes)
            packed = Parts([packed, edits, appended], Writes(holders))
        if gradients:
            packed = with_gradients(packed, list(gradients.values()), packer)
        if self._schedules.steps:
            packed = self._schedules.after(packed, packer)
        packer.is_storing = True
        if updates:
            packed = caller_tensors.with_updates(packed, updates, packer)
        if deferred:
            packed = deferring.with_deferred(packed, deferred, packer)
        leaves, spec = each_once(*pytree.tree_flatten(packed))
        results = self.results(self._held_tensors.swapped(leaves))
        self._reject_real_sizes()
        self._end_histories()
        uncertain = {found.name for found, x in gradients.items() if x.is_there is not True}
        self._learn(changes, uncertain)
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
        usage, found = self._usage, self.heap.find(tensor)
        if found is not None and found.index < self._objects:
            if found.name not in usage.gradients:
                # The others' would most likely follow, and each cost a trace.
                trained = filter(_may_be_trained, self.heap.objects[: self._objects])
                usage.heeds_hooks = True
                usage.gradients |= {found.name, *(each.name for each in trained)}
                self._abandon()
            elif not is_set:
                raise self.recorder.refusal(
                    f"the model uses the .grad of {found.name}, which is sparse",
                    "Step its optimiser outside the compiled function, or leave sparse=True out.",
                )
        elif arguments := [x.argument for x in self.inputs.leaves if x.value is tensor]:
            if any(leaf.value is tensor for leaf in self._held):
                raise self.recorder.refusal("the model uses the .grad of a tensor that varies", "")
            usage.by_reference.update(arguments)
            self._abandon()
        elif found is not None and (roots := self._new_roots([])):
            usage.roots |= roots
            self._abandon()
        elif is_set and not is_traced(tensor):
            raise self.recorder.refusal(
                "the model sets the .grad of a tensor that none of its variables leads to",
                "Pass that tensor, or its module, as an argument.",
            )

    def _reject_real_sizes(self) -> None:
        """The caller then traces again, with these shapes static."""
        weights = self.recorder.weights
        lifted = {id(weights.states[name].tensor) for name in weights.placeholders}
        for leaf in self._held:
            if id(leaf.example) in lifted:
                raise TraceError(f"{leaf.name} varies, and is used where only it itself will do")

    def _abandon(self) -> None:
        """A bare `except` in the model would stop this exception, so `finish` raises it again."""
        self._is_abandoned = True
        raise LookUpAgain

    def _replace(self, reading: Reading, key: Hashable, stand_in: object) -> None:
        self._replaced.append((reading, key, reading.parts[key]))
        reading.parts[key] = stand_in
        reading.holder.put(key, stand_in)

    def _replace_everywhere(self, stand_ins: dict[Found, object]) -> None:
        by_id = {id(found.value): found for found in stand_ins}
        for reading in self.heap.readings if stand_ins else ():
            for key in [key for key, part in reading.parts.items() if id(part) in by_id]:
                found = by_id[id(reading.parts[key])]
                if not reading.holder.is_writable:
                    counters = (x.name(place) for x, place, _ in self._counters if x.of is found)
                    self._usage.fix([found.name, *counters])
                    raise LookUpAgain
                self._replace(reading, key, stand_ins[found])

    def _end_histories(self) -> None:
        """A leaf that was written under `no_grad` is no reason to differentiate the call."""
        aliases = self.recorder.aliases
        examples = {id(x.value): x.example for x in self.inputs.leaves if x.first is not None}
        for slot, tensor in aliases.given().items():
            if slot in aliases.written and (
                not examples[id(tensor)].requires_grad if id(tensor) in examples else tensor.is_leaf
            ):
                aliases.end_history(slot)

    def _learn(self, changes: list[Change], uncertain: set[str]) -> None:
        usage, weights = self._usage, self.recorder.weights
        read = self.reads.tensors | {id(weights.states[x].tensor) for x in weights.placeholders}
        broken = [found.name for found in self._unread if id(found.value) in read]
        broken += [f.name for f, spy, n in self._spies if spy.was_read or len(f.value) != n]
        usage.fix(broken)
        known = [change for change in changes if change.reading.index < self.known]
        logs = {change.reading.of.name for change in known if _may_be_logged(change)}
        logs = (logs | self.recorder.tape.logs) - usage.fixed
        counted = (c for c in known if _may_be_counted(c) and c.reading.of.name not in logs)
        counters = {change.name for change in counted}
        counters.update(name for change in known for name in _floats_changed_in(change))
        counters -= usage.fixed | usage.counters
        counters = counters if len(counters) <= MOST_COUNTERS else set()
        unread = logs
        if any(map(self.traced_in, changes)):
            tensors = (x for x in self.heap.objects[: self._objects] if _is_loose_tensor(x))
            unread |= {x.name for x in tensors if id(x.value) not in read} - usage.fixed
        unread -= usage.unread
        by_reference = set(self._written_arguments()) - usage.by_reference
        roots = self._new_roots(changes)
        uncertain -= usage.uncertain
        usage.uncertain |= uncertain
        usage.counters |= counters
        usage.unread |= unread
        usage.by_reference |= by_reference
        usage.roots |= roots
        heeds_more = bool(self.recorder.graphs.sources) and not usage.heeds_hooks
        usage.heeds_hooks |= heeds_more
        if self.recorder.layouts_show and not usage.heeds_layouts:
            usage.heeds_layouts = True
            heeds_more |= any(
                stride_order(x.example) for x in self.inputs.leaves if x.first is not None
            )
        if broken or counters or unread or by_reference or roots or heeds_more or uncertain:
            raise LookUpAgain

    def _written_arguments(self) -> Iterator[int | str]:
        args, kwargs = self.inputs.examples
        keys = dict(zip(self.inputs.names, (*range(len(args)), *kwargs), strict=True))
        for change in self.copies.changes():
            yield keys[change.way[-1][0].of.name]
        for leaf, names in self._fakes:
            added = [name for name in vars(leaf.value).keys() - names if not name.startswith("_")]
            if added:
                yield leaf.argument

    def _new_roots(self, changes: list[Change]) -> dict[str, object]:
        return {name: x for name, x in self._late_roots(changes) if name not in self._usage.roots}

    def _late_roots(self, changes: list[Change]) -> Iterator[tuple[str, object]]:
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


def _floats_changed_in(change: Change) -> Iterator[str]:
    """For a list or a tuple that is made anew, as a scheduler's last rates are."""
    old, new = change.old, change.new
    if type(old) is type(new) and type(old) in (list, tuple) and len(old) == len(new):
        for place, (before, after) in enumerate(zip(old, new, strict=True)):
            if type(before) is float and type(after) in (float, torch.SymFloat):
                yield from [f"{change.name}[{place}]"] * (not same(before, after))


def _may_be_trained(found: Found) -> bool:
    x = found.value
    if not isinstance(x, Tensor) or nn.parameter.is_lazy(x) or x.layout is not torch.strided:
        return False
    return isinstance(x, nn.Parameter) or (x.requires_grad and x.is_leaf)


def _is_loose_tensor(found: Found) -> bool:
    """A graph has an input for every parameter and buffer, used or not.

    An optimiser's state that one path leaves alone is read on another.
    """
    if not isinstance(found.value, Tensor) or found.parent is None:
        return False
    way = Change(found.parent, found.key, None).way
    if any(issubclass(type(reading.of.value), torch.optim.Optimizer) for reading, _ in way):
        return False
    owner = found.parent.of.value
    is_registered = isinstance(owner, nn.Module) and found.key not in vars(owner)
    return not is_registered and not isinstance(found.value, nn.Parameter)
