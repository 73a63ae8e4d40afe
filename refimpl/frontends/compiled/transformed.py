"""A call under a `torch.func` transform, or in forward mode.

The transforms are set aside while the call is looked up and traced, with a plain tensor standing
in for each of their wrappers. The program then runs as one op on the wrappers themselves.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from refimpl._torch_compat import (
    Kwargs,
    Suspension,
    attributes_of,
    first_example,
    is_func_wrapper,
    is_functionalized,
    pytree,
)
from refimpl.errors import UnsupportedError
from refimpl.frontends import boundary
from refimpl.frontends.compiled import sparse
from refimpl.frontends.compiled.calls import Describer, ModelCall
from refimpl.frontends.compiled.derived import Fixed, Notes, Places, PureForward
from refimpl.frontends.compiled.derived_ops import DerivedOp, Sources, statuses
from refimpl.frontends.compiled.entry import CacheEntry, Failed
from refimpl.frontends.compiled.executable import Executable, Roles
from refimpl.frontends.compiled.operands import Operands, Outcome
from refimpl.frontends.compiled.report import Constant
from refimpl.frontends.compiled.rerun import renumbered, run_time_sizes
from refimpl.frontends.compiled.sparse_gradients import sparse_rows
from refimpl.frontends.compiled.tensor_specs import TensorSpec
from refimpl.padded import is_static
from refimpl.runtime.checks import located
from refimpl.tracing.paths.decisions import decision_checked_by
from refimpl.tracing.side_effects.replay import unflatten
from refimpl.tracing.state.heap import Heap


class Transformed:
    """Takes the place of an entry's `run` and `commit`, while `unwrapped` is entered."""

    def __init__(self, describer: Describer, args: tuple[Any, ...], kwargs: Kwargs) -> None:
        if is_functionalized() or get_proxy_mode():
            raise UnsupportedError(
                "torch.func.functionalize and linearize need to see each op, and a compiled call "
                "is one op\nUse torch.func.jvp or vjp, or give them the model that isn't compiled."
            )
        self._describer, self._given = describer, (args, kwargs)
        self._suspension = Suspension()
        self._stand_ins: dict[int, object] = {}
        self._wrappers: dict[int, Tensor] = {}
        self._swaps = ExitStack()
        self._seed: Tensor | None = None

    @contextmanager
    def unwrapped(self) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Gives the arguments. The model's state has stand-ins too, as after `functional_call`."""
        with self._suspension, self._swaps:
            heap = self._describer.describe(*self._given).watch.heap
            self._swap_in(heap)
            yield tuple(self._argument(x, heap) for x in self._given)

    def run(self, entry: CacheEntry, operands: Operands, call: ModelCall) -> Outcome | Failed:
        executable, mutated = entry.executable, entry.lowered.mutated
        is_random = entry.lowered.program.is_random
        roles = Roles(row_axes=operands.roles.row_axes, is_pure=True)
        tensors = {
            i: self._wrappers.get(id(x), x) for i, x in enumerate(operands.tensors)
            if isinstance(x, Tensor)
        }  # fmt: skip
        for position in operands.roles.wanted:
            tensors[position] = sparse.tracked(tensors[position], call.watch.heap)
        executable.growth.operands, has_raised = operands.tensors, True
        try:
            with boundary.own_settings():
                seed = np.zeros(2, np.uint32) if is_random else None
                pure = executable.pure(roles, operands.arrays, seed)
            with self._suspension.lifted():
                # What is saved for a gradient must outlast the call's own writes.
                tensors |= {position: tensors[position].clone() for position in mutated}
                tensors |= {i: sparse_rows(tensors[i]) for i in executable.lookups.sparse}
                if is_random:
                    tensors[len(operands.tensors)] = self._drawn_seed()
                outcome = _attempt(entry, pure, operands, tensors)
            has_raised = False
            return outcome
        finally:
            executable.growth.end_attempt(keeps_capacities=not has_raised)

    def commit(
        self, entry: CacheEntry, operands: Operands, outcome: Outcome, call: ModelCall
    ) -> object:
        lowered, values = entry.lowered, outcome.values
        spec, heap = lowered.exported.call_spec.out_spec, call.watch.heap
        self._swaps.close()
        # What is stored or returned mustn't be a stand-in, nor a tuple of them.
        if entry.path.capture.stores or len(self._stand_ins) > len(self._wrappers):
            heap = self._describer.describe(*self._given).watch.heap
        with self._suspension.lifted():
            for position, value in zip(lowered.mutated, values, strict=False):
                target = operands.tensors[position]
                target = self._wrappers.get(id(target), target)
                is_weight = target.is_leaf and target.requires_grad
                with torch.set_grad_enabled(torch.is_grad_enabled() and not is_weight):
                    target.copy_(value)
            outputs = values[len(lowered.mutated) : len(lowered.traced_results)]
            inputs = [self._wrappers.get(id(x), x) for x in operands.inputs]
            return unflatten(outputs, spec, heap, inputs)

    def _drawn_seed(self) -> Tensor:
        """`vmap` makes it the same for each example, or different, or raises, as it was told to."""
        if self._seed is None:
            self._seed = torch.randint(2**32, (2,), device="cpu").to(torch.uint32)
        return self._seed

    def _swap_in(self, heap: Heap) -> None:
        for reading in heap.readings:
            for key, part in reading.parts.items():
                if (plain := self._stand_in(part)) is part or isinstance(reading.of.value, tuple):
                    continue
                if not reading.holder.is_writable:
                    raise UnsupportedError(
                        f"{reading.name(key)} is a tensor that a torch.func transform follows, in "
                        "a place that can't be written to\nPass it as an argument of the call."
                    )
                reading.holder.put(key, plain)
                self._swaps.callback(reading.holder.put, key, part)

    def _argument(self, value: object, heap: Heap) -> Any:
        """A container is copied only if it must be: the model may write to it."""
        leaves, spec = pytree.tree_flatten(
            value, lambda x: x is not value and (heap.find(x) is not None or not _has_wrapper(x))
        )
        return spec.unflatten(list(map(self._stand_in, leaves)))

    def _stand_in(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        plain: Any
        if isinstance(value, tuple):
            parts = list(map(self._stand_in, value))
            if all(new is old for new, old in zip(parts, value, strict=True)):
                return value
            plain = type(value)(*parts) if pytree.is_namedtuple_instance(value) else tuple(parts)
        elif isinstance(value, Tensor) and is_func_wrapper(value):
            plain, requires_grad = first_example(value)
            vars(plain.requires_grad_(requires_grad)).update(attributes_of(value))
            self._wrappers[id(plain)] = value
        else:
            return value
        self._stand_ins[id(value)] = plain
        return plain


def _has_wrapper(value: object) -> bool:
    return any(isinstance(x, Tensor) and is_func_wrapper(x) for x in pytree.tree_leaves(value))


class _Stopped(Exception):
    """Carries a failed check out through the transforms."""


def _attempt(
    entry: CacheEntry, pure: PureForward, operands: Operands, tensors: dict[int, Tensor]
) -> Outcome | Failed:
    places, reach = tuple(tensors), entry.executable.reach
    numbers = {i: x for i, x in enumerate(operands.arrays) if i not in tensors}
    reader = _Reader(entry.executable, pure, places)
    step = DerivedOp(
        pure.of(places),
        Fixed(numbers, run_time_sizes(operands)),
        pure.buffer_shapes(places),
        reader.specs,
        lambda: reader.sources,
        pure.report.checks,
        operands.home,
        curved=renumbered(reach.curved, places),
        reads=[renumbered(each, places) for each in reach.reads],
        unrecorded=lambda: {places.index(i): node for i, node in reach.unrecorded.items()},
    )
    try:
        results = step(list(tensors.values()))
    except _Stopped as stopped:
        return stopped.args[0]
    values = [reader.numbers.get(slot, x) for slot, x in enumerate(results)]
    return Outcome(values, [], pure.report, [])


class _Reader:
    """Reads the notes of a run, which under `vmap` have an entry for each example."""

    sources: Sources

    def __init__(self, executable: Executable, pure: PureForward, places: Places) -> None:
        self._lowered, self._reach = executable.lowered, executable.reach
        self._pure, self._places = pure, places
        self.numbers: dict[int, object] = {}

    def specs(self, notes: Notes) -> list[TensorSpec | None]:
        self._stop_if_failed(statuses(notes))
        nodes: Any = self._lowered.exported.graph.output_node().args[0]
        count = len(self._lowered.traced_results)
        specs = list(map(self._spec, range(count), nodes, notes.results))
        ran = [x.value if type(x) is Constant else _each(x).any() for x in notes.results[count:]]
        self.sources = [renumbered(each, self._places) for each in self._reach.sources(ran)]
        return specs + [None] * len(ran)

    def _stop_if_failed(self, examples: list[list[int]]) -> None:
        if not (failures := [status for status in examples if status[0]]):
            return
        first = min(number for number, *_ in failures)
        check = self._pure.report.checks[first - 1]
        seen = [observed for number, *observed in failures if number == first]
        if decision_checked_by(check.node) is not None and seen.count(seen[0]) < len(examples):
            what = "under vmap, the examples take different paths through the model's Python"
            way_out = "Write this line with torch.where or torch.cond, or call once for each."
            raise UnsupportedError(located(check.node, what, way_out))
        raise _Stopped(Failed(check, seen[0] if check.site is None else max(seen)))

    def _spec(self, slot: int, node: Any, note: Any) -> TensorSpec | None:
        traced, result = self._lowered.traced_results[slot], self._pure.results[slot]
        if not isinstance(traced, Tensor):
            self.numbers[slot] = note.value if type(note) is Constant else _common(note, node)
            return None
        live = (_common(size, node) for size in note)
        sizes = getattr(result, "sizes", result.shape)
        shape = [size if is_static(size) else next(live) for size in sizes]
        return TensorSpec(shape, traced.dtype, boundary.HOST if traced.is_cpu else traced.device)


def _each(note: jax.Array) -> np.ndarray:
    return boundary.download(note).ravel()


def _common(note: jax.Array, node: Node) -> Any:
    first, *others = np.unique(_each(note)).tolist() or [0]
    if others:
        what = (
            "under vmap, a size or a number that the call returns differs between the examples: "
            f"it is {first} in one and {others[0]} in another"
        )
        way_out = "Return a tensor whose shape is the same for all, or call once for each."
        raise UnsupportedError(located(node, what, way_out))
    return first
