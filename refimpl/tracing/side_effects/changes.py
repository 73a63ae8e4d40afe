"""Finds what the model's Python changed during a trace, and refuses what a bare graph can't do."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from refimpl._torch_compat import (
    FLAT_WEIGHTS,
    Args,
    DisableTorchFunction,
    Kwargs,
    address_of,
    names_set_by_hooks,
    pytree,
)
from refimpl.errors import TraceError
from refimpl.tracing.calls import optimisers
from refimpl.tracing.inputs import Inputs
from refimpl.tracing.origin import origin_of
from refimpl.tracing.recording import mutation
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.recording.graphs import ancestors
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.objects import Packer, is_traced
from refimpl.tracing.side_effects.reads import Reads
from refimpl.tracing.state.heap import NOBODY, Change, Found, Heap, inside, undo
from refimpl.tracing.state.holders import LRU_CACHE, Attributes, Holder, Progress, holders_of, same


class SideEffects:
    """One run of the model, for a graph that is all there is: its only writes are to tensors.

    The first `known` readings of the heap are from before the run. `doubt` is the error for a
    plain value that the model set, which may stay if it only finished setting the model up.
    """

    def __init__(self, recorder: Recorder, inputs: Inputs) -> None:
        self.recorder, self.inputs, self.heap = recorder, inputs, recorder.weights.heap
        self.known = len(self.heap.readings)
        self.reads = Reads(recorder.aliases.gradients, self.on_gradient)
        self.doubt: TraceError | None = None
        self.changes_itself = self.is_single = False
        self.counters: dict[str, str] = {}

    def begin(self) -> tuple[Args, Kwargs]:
        """The arguments for the model. It gets copies of their containers."""
        args, kwargs = self.inputs.for_model()
        leaves = {id(leaf.value) for leaf in self.inputs.leaves}

        def open(found: Found) -> Iterable[Holder]:
            return () if id(found.value) in leaves else holders_of(found.value)

        named = zip(self.inputs.names, (*args, *kwargs.values()), strict=True)
        self.copies = Heap(named, open, NOBODY)
        return args, kwargs

    def around_model(self) -> AbstractContextManager[object]:
        return optimisers.as_in_eager(self.recorder.aliases.gradients)

    def finish(self, outputs: object) -> tuple[list[object], pytree.TreeSpec]:
        """The results of the graph, and how to put them together."""
        recorder = self.recorder
        self._check_copies(outputs)
        leaves, spec = Packer(self.heap).flatten(outputs)
        changes = self.changes()
        updates = [change for change in changes if _replaces_buffer(change)]
        # Rebinding a buffer leaves its old tensor as it was, but the graph will write over it.
        overwritten = [recorder.aliases.slot(change.old) for change in updates]
        results = self.results(leaves, overwritten)
        for change, value in [(change, change.new.detach().clone()) for change in updates]:
            mutation.store(recorder, change.old, value)
            _undo_one(change)
        for change in changes:
            if not _replaces_buffer(change):
                self._judge(change)
        return results, spec

    def results(self, leaves: Sequence[Any], overwritten: Sequence[Slot] = ()) -> list[Any]:
        aliases, graphs = self.recorder.aliases, self.recorder.graphs
        return [
            graphs.local(aliases.node(x.clone() if aliases.slot(x).root in overwritten else x))
            if isinstance(x, Tensor)
            else graphs.operand(x)
            for x in leaves
        ]

    def changes(self) -> list[Change]:
        """Those that a call has to repeat. Caches and derived weights are dealt with here."""
        self._check_arrays()
        changes = []
        for change in self.heap.changes():
            target = change.reading.holder.target
            if isinstance(target, LRU_CACHE):
                self._check_cache(change, target)
            elif self.is_dispensable(change):
                _undo_one(change)
            elif not self._is_a_packages_own(change):
                if type(change.reading.holder) is Progress:
                    raise TraceError(
                        f"the model draws from {short_name(change)}, a {type(target).__name__}, "
                        "and would get the same value on every call\n"
                        "Draw it with torch, or outside the model and pass it in as a tensor."
                    )
                changes.append(change)
        return changes

    def is_dispensable(self, change: Change) -> bool:
        """`weight_norm`, `prune` and the recurrent layers set weights anew before each call."""
        owner = change.reading.of.value
        by_hook = isinstance(owner, nn.Module) and change.key in names_set_by_hooks(owner)
        return by_hook or FLAT_WEIGHTS in change.name

    def take_back(self) -> None:
        """Leaves the state as it was before the run."""
        changes = self.heap.changes()
        for change in changes:
            if isinstance(target := change.reading.holder.target, LRU_CACHE):
                self._empty_if_traced(target)
        undo([change for change in changes if not self._is_a_packages_own(change)])

    def traced_in(self, change: Change) -> list[object]:
        return list(filter(is_traced, inside([change.key, change.new], self.heap)))

    def on_gradient(self, tensor: Tensor, is_set: bool) -> None:
        if is_set and not is_traced(tensor):
            raise self.recorder.refusal(
                "the model sets a weight's .grad, and a graph can't repeat that on each call",
                "Return the value instead, or use refimpl.compile.",
            )

    def refusal(self, change: Change) -> TraceError:
        recorder = self.recorder
        origin = recorder.weights.assignments.get((id(change.reading.of.value), change.key))
        tensors = list(filter(recorder.fakes.is_our_fake, self.traced_in(change)))
        if origin is None and tensors:
            origin = origin_of(recorder.aliases.slot(tensors[0]).node)
        what = "stores a tensor in" if tensors else "changes"
        return TraceError(
            f"the model {what} {short_name(change)}, and a graph can't repeat that on each call\n"
            + (f"  {origin.source}\n" if origin else "")
            + "Return the value instead, or keep it in a buffer (register_buffer) of a fixed shape."
        )

    def _is_a_packages_own(self, change: Change) -> bool:
        """A plain value in globals that only running showed, such as a flag for a warning."""
        if change.reading.index < self.known or change.variable is None:
            return False
        holder: Any = change.variable[0].holder
        return not holder.is_users and not self.traced_in(change)

    def _judge(self, change: Change) -> None:
        aliases, graphs = self.recorder.aliases, self.recorder.graphs
        if traced := self.traced_in(change):
            is_table = _is_shared(change) and all(
                isinstance(x, Tensor) and graphs.is_constant(aliases.node(x)) for x in traced
            )
            if not is_table:
                raise self.refusal(change)
            # The graph makes it afresh, and so will the next eager call.
            undo([change])
        elif not _equal(change.old, change.new):
            self.doubt = self.doubt or self.refusal(change)
            # A tally outside the model counts traces, as it would under `jax.jit`.
            self.changes_itself |= not _is_shared(change)

    def _check_copies(self, outputs: object) -> None:
        """What the model adds to a copy must come back as a result."""
        returned = {id(leaf) for leaf in pytree.tree_leaves(outputs)}
        for change in self.copies.changes():
            tensors = filter(self.recorder.fakes.is_our_fake, self.traced_in(change))
            nodes = (self.recorder.aliases.node(x) for x in tensors if id(x) not in returned)
            if any(node.op != "placeholder" for node in nodes):
                raise self.refusal(change)

    def _check_arrays(self) -> None:
        borrowed = self.recorder.borrowed
        for slot in borrowed.keys() & self.recorder.aliases.written:
            with DisableTorchFunction():
                start = address_of(borrowed[slot])
            for found in (x for x in self.heap.objects if isinstance(x.value, np.ndarray)):
                if start in range(*np.lib.array_utils.byte_bounds(found.value)):
                    raise TraceError(
                        f"the model writes through a tensor to the NumPy array {found.name}, and a "
                        f"graph can't repeat that on each call\n  {origin_of(slot.node).source}\n"
                        "Keep it as a tensor."
                    )

    def _check_cache(self, change: Change, function: object) -> None:
        tensors = filter(self.recorder.fakes.is_our_fake, self._empty_if_traced(function))
        for node in ancestors(self.recorder.aliases.slot(x).node for x in tensors):
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise TraceError(
                    f"{short_name(change)} caches random numbers, which a graph would draw anew "
                    f"on each call\n  {origin_of(node).source}\nCall it once before tracing."
                )

    def _empty_if_traced(self, function: Any) -> list[object]:
        if traced := list(filter(is_traced, inside([function]))):
            function.cache_clear()
        return traced


def short_name(change: Change) -> str:
    """A closure's variable goes by its own name."""
    return change.name.rpartition(" -> ")[2]


def _undo_one(change: Change) -> None:
    if type(change.reading.holder) is Attributes:
        change.reading.holder.put(change.key, change.old)
    else:
        undo([change])


def _is_shared(change: Change) -> bool:
    return change.reading.holder.is_shared or change.reading.of.is_shared


def _replaces_buffer(change: Change) -> bool:
    """Whether this is `self.total = self.total + x`, which the graph can do in place."""
    old, new = change.old, change.new
    if not isinstance(change.reading.of.value, nn.Module) or isinstance(old, nn.Parameter):
        return False
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return False
    return old.dtype == new.dtype and str(old.shape) == str(new.shape)


def _equal(old: Any, new: Any) -> bool:
    """As `same`, and also for a container that is made anew with the same contents."""
    if type(old) is type(new) and isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_equal, old, new))
    if type(old) is type(new) and isinstance(old, dict):
        return old.keys() == new.keys() and all(_equal(old[key], new[key]) for key in old)
    return same(old, new)
