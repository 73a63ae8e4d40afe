"""Traces calls, with a run-time value for each number and size that has been seen to change."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from refimpl.frontends.compiled.calls import Describer, ModelCall, present
from refimpl.frontends.compiled.variation import Dims, Undo
from refimpl.frontends.lowered import stage
from refimpl.runtime.program import lowering_table
from refimpl.tracing.capturing import Capture, capture, release
from refimpl.tracing.driving import trace_path
from refimpl.tracing.dynamic_shapes import DynamicShapes
from refimpl.tracing.inputs import Inputs
from refimpl.tracing.paths.decisions import Answers, BranchProfile, Path, decision_checked_by
from refimpl.tracing.recording.graphs import ancestors
from refimpl.tracing.recording.sizes import Sizes
from refimpl.tracing.state.usage import LookUpAgain, StateUsage, Variables, is_countable
from refimpl.tracing.stores import MOST_COUNTERS

_MOST_VALUES_OF_A_COUNTER = 32
_MOST_KINDS_TO_COMPARE = 64
# Two values may be those of two modes, such as training and evaluation.
_VALUES_OF_A_RESTLESS_NUMBER = 3


class Tracer:
    """`changing` are the counters that the caller changes, rather than the model."""

    def __init__(
        self,
        model: Callable[..., object],
        dynamic_shapes: DynamicShapes | bool,
        usage: StateUsage,
        describer: Describer,
    ) -> None:
        self._model, self._usage, self._describer = model, usage, describer
        self._declared = None if isinstance(dynamic_shapes, bool) else dynamic_shapes
        self._numbers: dict[int, dict[str, str]] = {}
        self._values: dict[str, set[str]] = defaultdict(set)
        self._with_gradients: set[frozenset[str]] = set()
        self.profile = BranchProfile()
        self.changing: set[str] = set()

    def count_what_changed(self, call: ModelCall) -> int:
        """Compares the call with the last that was traced and that differs in numbers alone.

        There may be none, if other state changes too. So a number's values are also counted.
        Returns the call's family: a hash of its kind, but for its numbers.
        """
        self._note_gradients(call)
        names, declared = call.names(), Inputs(self._model, call.args, call.kwargs, self._declared)
        given = [i for i, x in enumerate(declared.leaves) if is_countable(x.example) and not x.dims]
        held = {reading.name(key): reading.parts[key] for reading, key in call.watch.numbers()}
        numbers = held | {names[i]: call.leaves[i] for i in given}
        leaves = tuple(x[:1] if i in given else x for i, x in enumerate(call.kind.leaves))
        state = tuple(pair for pair in call.watch.all_values() if pair[0] not in held)
        kind = hash(call.kind._replace(leaves=leaves, state=state))
        now = {name: repr(number) for name, number in numbers.items()}
        before = self._numbers.pop(kind, now)
        self._numbers = dict([*self._numbers.items(), (kind, now)][-_MOST_KINDS_TO_COMPARE:])
        changed = {name for name in now if before.get(name, now[name]) != now[name]}
        for name, value in now.items():
            if len(self._values[name]) < _VALUES_OF_A_RESTLESS_NUMBER:
                self._values[name].add(value)
        changed |= {x for x in now if len(self._values[x]) == _VALUES_OF_A_RESTLESS_NUMBER}
        changed -= self._usage.fixed | self._usage.counters
        if 0 < len(changed) <= MOST_COUNTERS:
            self._usage.counters |= changed
            self.changing |= changed
            self._describer.forget()
            raise LookUpAgain
        return kind

    def _note_gradients(self, call: ModelCall) -> None:
        """Two sets are those before and after a backward pass. A third shows that data decides."""
        pairs = zip(call.watch.leaves, call.gradients, strict=True)
        now = frozenset(found.name for found, x in pairs if x is not None)
        sets = {each - self._usage.uncertain for each in (*self._with_gradients, now)}
        self._with_gradients = sets
        if len(sets) >= _VALUES_OF_A_RESTLESS_NUMBER:
            self._usage.uncertain |= frozenset.union(*sets) - frozenset.intersection(*sets)
            self._describer.forget()
            raise LookUpAgain

    def trace(self, call: ModelCall, dims: Dims, known: Answers) -> Path:
        """Raises `LookUpAgain` if the state's usage has changed."""
        if not self._describer.is_current(call):
            raise LookUpAgain
        counters, inputs = call.counters(), list(map(present, call.inputs(held_in(dims, call))))
        try:
            path = self._traced(call, dims, known, self._usage, inputs)
        except LookUpAgain:
            self._describer.forget()
            raise
        except Exception:
            self._describer.forget()
            if counters and self._runs(call, dims, constants=counters):
                self.stop_counting(counters)
            raise
        if counters and path.raises and self._runs(call, dims, constants=counters):
            self.stop_counting(counters)
        if dims and path.raises and self._runs(call, {}, constants=counters):
            raise path.raises
        if needed := _counters_needed_by_value(path):
            self.stop_counting(needed)
        return path

    def stop_counting(self, counters: list[str]) -> None:
        """Their values become part of the state, and each new one is traced."""
        self._usage.fix(counters)
        self._describer.forget()
        raise LookUpAgain

    def give_up(self, numbers: set[str]) -> Undo | None:
        def undo() -> None:
            self._usage.fixed -= numbers
            self._usage.counters |= numbers
            self._describer.forget()

        self._usage.fix(numbers)
        self._describer.forget()
        return undo if numbers else None

    def _traced(
        self,
        call: ModelCall,
        dims: Dims,
        known: Answers,
        usage: StateUsage,
        inputs: Sequence[object],
    ) -> Path:
        def trace(shape_env: Sizes) -> Capture:
            environments.append(shape_env)
            return capture(
                self._model,
                call.args,
                call.kwargs,
                dynamic_shapes=self._declared,
                decompositions=lowering_table(),
                grad=torch.is_grad_enabled(),
                shape_env=shape_env,
                usage=usage,
                variables=variables,
            )

        names, named, count = call.names(), call.named(), len(call.leaves)
        variables = Variables(
            call.watch.roots,
            {i: names[i] for i in call.counted if names[i] in usage.counters},
            {position: each for position, each in dims.items() if position < count},
            [(*named[count + place], dims[count + place]) for place in held_in(dims, call)],
        )
        environments: list[Sizes] = []
        with stage("tracing"):
            path = trace_path(trace, known, inputs, self.profile)
        for each in environments:
            release(each)
        return path

    def _runs(self, call: ModelCall, dims: Dims, constants: list[str]) -> bool:
        """Whether a failure was that of the stand-ins, and not one that eager would have too."""
        usage = self._usage.copy()
        usage.fix(constants)
        inputs, count = list(map(present, call.inputs(held_in(dims, call)))), len(call.leaves)
        del inputs[count : count + len(call.counters())]
        with suppress(Exception):
            try:
                return self._traced(call, dims, {}, usage, inputs).raises is None
            except LookUpAgain:
                return True
        return False


def held_in(dims: Dims, call: ModelCall) -> list[int]:
    """Which of the watch's tensors have a size that varies."""
    return sorted(position - len(call.leaves) for position in dims if position >= len(call.leaves))


def _counters_needed_by_value(path: Path) -> list[str]:
    """Those that would take a path for each of their many values."""
    counters = path.capture.counters
    if not counters:
        return []
    endless = {
        index
        for index, decision in enumerate(path.decisions)
        if decision.others is None or len(decision.others) > _MOST_VALUES_OF_A_COUNTER
    }
    checks = (x for x in path.capture.program.graph.nodes if decision_checked_by(x) in endless)
    return [counters[node.name] for node in ancestors(checks) if node.name in counters]
