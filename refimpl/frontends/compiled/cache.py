"""Finds the programs that serve a call's arguments and Python state, and traces those it lacks."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor

from refimpl.errors import BoundError, CheckError
from refimpl.frontends.compiled.calls import Describer, ModelCall
from refimpl.frontends.compiled.entry import CacheEntry
from refimpl.frontends.compiled.executable import Executable
from refimpl.frontends.compiled.fingerprint import fingerprint
from refimpl.frontends.compiled.guards import Guards
from refimpl.frontends.compiled.keys import Kind, settings
from refimpl.frontends.compiled.paths import Paths, Search
from refimpl.frontends.compiled.recompile_reasons import RecompileReasons
from refimpl.frontends.compiled.tracer import Tracer, held_in
from refimpl.frontends.compiled.unused_inputs import drop_unused_inputs
from refimpl.frontends.compiled.variation import Dims, Undo, Variation
from refimpl.frontends.compiled.weights import PlainWeights
from refimpl.frontends.lowered import Lowered
from refimpl.runtime.bounds import Bounds
from refimpl.tracing.dynamic_shapes import DynamicShapes
from refimpl.tracing.paths.decisions import Path
from refimpl.tracing.state.usage import LookUpAgain, StateUsage

# Beyond these, what was used longest ago goes. The paths of one trace count as one program.
_MOST_TRACES = 256
_MOST_PROGRAMS = 64
_MOST_SHAPES = 1024


@dataclass
class _Traces:
    """Those of one kind of call. The older have the more static shapes, and are tried first."""

    variation: Variation
    family: int | None
    kept: list[Paths] = field(default_factory=list)


class Cache:
    """Traces that give the same graph share one of the `executables`, so a change that the graph
    doesn't show costs no compilation."""

    def __init__(
        self,
        model: Callable[..., object],
        bounds: Bounds,
        dynamic_shapes: DynamicShapes | bool,
        kernels: str,
        max_paths: int,
    ) -> None:
        self._bounds, self._kernels, self._max_paths = bounds, kernels, max_paths
        self._starts_free, self._is_automatic = dynamic_shapes is True, dynamic_shapes is not False
        self._weights = weights = PlainWeights()
        # A trace puts stand-ins in the model, so no call may write to it meanwhile.
        self.lock = weights.lock
        self._usage = StateUsage()
        self.describer = Describer(
            model, self._usage, self.lock, lambda watch: weights.keep_only(watch.tensors)
        )
        self._tracer = Tracer(model, dynamic_shapes, self._usage, self.describer)
        self.reasons = RecompileReasons()
        self.executables: dict[Hashable, Executable] = {}
        self._by_kind: dict[Kind, _Traces] = {}
        self._by_shapes: dict[Hashable, Paths] = {}
        self._clock = count()

    @property
    def compilations(self) -> int:
        return len(self.reasons.recompiled) + bool(self.executables)

    def look_up(self, call: ModelCall) -> Paths:
        paths = self._by_shapes.get((call.kind, call.shapes)) or self._find(call)
        paths.used = next(self._clock)
        return paths

    def trace_path(self, call: ModelCall, paths: Paths, search: Search) -> CacheEntry:
        with self.lock:
            # Another thread may have traced it meanwhile.
            if entry := paths.best_for(search):
                return entry
            path = self._tracer.trace(call, paths.dims, search.known)
            search.reject_if_tried(path)
            if path.capture.counters and len(paths.entries) >= self._max_paths:
                self._tracer.stop_counting(list(path.capture.counters.values()))
            entry, key = self._entry(path, call, paths.dims)
            paths.add(entry, self._max_paths, self._tracer.profile)
            self._keep(key, entry, f"another path is taken at {search.question.line}")
            if path.capture.is_single:
                self._forget([paths])
            return entry

    def exception_of(self, entry: CacheEntry, call: ModelCall, paths: Paths) -> Exception:
        """What the model raises on this path. One that quotes a tensor must quote this call's."""
        path = entry.path
        if path.quotes_data:
            with self.lock, suppress(LookUpAgain):
                path = self._tracer.trace(call, paths.dims, path.answers)
        error = path.raises or entry.path.raises
        assert error is not None
        return error.with_traceback(path.traceback)

    def specialise(self, call: ModelCall, error: Exception) -> Undo | None:
        """Makes constants again of some of what became run-time values by itself, if there is any.

        An op may refuse a run-time size, or its padding may not fit in memory.
        """
        if isinstance(error, CheckError) or call.progress == "passed":
            return None
        with self.lock:
            paths, traces = (
                self._by_shapes.get((call.kind, call.shapes)),
                self._by_kind.get(call.kind),
            )
            numbers = self._tracer.changing.intersection(call.counters())
            # A number that sets a size is bounded by `bounds`, where a constant was not.
            blames_numbers = call.progress != "begun" or (numbers and isinstance(error, BoundError))
            undo = traces.variation.give_up(call) if traces and not blames_numbers else None
            if (undo := undo or self._tracer.give_up(numbers)) is None:
                return None
            self._forget([paths] if paths else [])
            for key in [key for key, x in self.executables.items() if x.latest is None][-1:]:
                del self.executables[key]
                self.reasons.drop_last()
            return undo

    def _find(self, call: ModelCall) -> Paths:
        with self.lock:
            traces = self._by_kind.get(call.kind)
            kept = traces.kept if traces else ()
            paths = next((each for each in kept if each.guards.hold(call.shapes)), None)
            if paths is None:
                paths = self._first_path(call, traces)
                self._by_kind[call.kind].kept.append(paths)
                paths.used = next(self._clock)
                self._evict()
                if paths.likeliest.path.capture.is_single:
                    self._forget([paths])
                    return paths
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes = {}
            self._by_shapes[call.kind, call.shapes] = paths
            return paths

    def _first_path(self, call: ModelCall, traces: _Traces | None) -> Paths:
        family = self._tracer.count_what_changed(call) if self._is_automatic else None
        if traces is None:
            traces = self._by_kind[call.kind] = _Traces(self._variation(call, family), family)
        if self._is_automatic:
            traces.variation.note(call)
        if traces.variation.ragged:
            # Each item may take its own side of a branch on its size.
            self._tracer.profile.start_joining()
        dims = traces.variation.dims(call)
        path = self._tracer.trace(call, dims, {})
        guards = _guards(path, call, dims)
        traces.variation.fixed |= guards.specialised
        entry, key = self._entry(path, call, dims)
        self._keep(key, entry, self.reasons.for_trace(call, guards.varying))
        return Paths(entry, guards, dims)

    def _variation(self, call: ModelCall, family: int | None) -> Variation:
        """A number that starts to vary makes a new kind of call, which keeps its sizes' history."""
        related = (x for x in self._by_kind.values() if family is not None and x.family == family)
        earlier = next((x.variation for x in reversed(self._by_kind.values())), None)
        kept = next((x.variation for x in related), None)
        return kept or Variation(call, self._starts_free, earlier)

    def _entry(self, path: Path, call: ModelCall, dims: Dims) -> tuple[CacheEntry, Hashable]:
        program = path.capture.program
        sources = _sources(path, call)
        kept = drop_unused_inputs(program, path.capture.counters)
        key = settings(), fingerprint(program)
        executable = self.executables.get(key) or Executable(
            Lowered(program, self._kernels), self._bounds, self.reasons.compiling_again
        )
        return CacheEntry(path, executable, self._weights, sources, kept, held_in(dims, call)), key

    def _keep(self, key: Hashable, entry: CacheEntry, reason: str) -> None:
        if key not in self.executables:
            if self.executables:
                self.reasons.compiling_again(reason)
            self.executables[key] = entry.executable

    def _evict(self) -> None:
        every = (paths for traces in self._by_kind.values() for paths in traces.kept)
        programs: set[Executable] = set()
        stale = []
        for age, paths in enumerate(sorted(every, key=lambda paths: -paths.used)):
            first = paths.entries[0].executable
            if age >= _MOST_TRACES or (len(programs) >= _MOST_PROGRAMS and first not in programs):
                stale.append(paths)
            else:
                programs.add(first)
        if stale or len(self._by_kind) > 2 * _MOST_TRACES:
            self._forget(stale)
            self._by_kind = {kind: x for kind, x in self._by_kind.items() if x.kept}
        if len(self.executables) > _MOST_PROGRAMS:
            kept = (paths for traces in self._by_kind.values() for paths in traces.kept)
            used = {entry.executable for paths in kept for entry in paths.entries}
            self.executables = {key: x for key, x in self.executables.items() if x in used}

    def _forget(self, stale: list[Paths]) -> None:
        self._by_shapes = {key: x for key, x in self._by_shapes.items() if x not in stale}
        for traces in self._by_kind.values():
            traces.kept = [paths for paths in traces.kept if paths not in stale]


def _guards(path: Path, call: ModelCall, dims: Dims) -> Guards:
    """Every path that is traced with these `dims` starts as this one does."""
    program, count = path.capture.program, len(call.leaves)
    pairs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    inputs = [node for node, spec in pairs if spec.target is None]
    held = [count + place for place in held_in(dims, call)]
    nodes = inputs[:count] + inputs[len(inputs) - len(held) :]
    return Guards(program, dict(zip(nodes, [*range(count), *held], strict=True)), call, bool(dims))


def _sources(path: Path, call: ModelCall) -> list[int | Tensor]:
    """For each weight, its place among the watch's tensors, or else itself."""
    program = path.capture.program
    stored = {**program.state_dict, **program.constants}
    state = [stored[x.target] for x in program.graph_signature.input_specs if x.target]
    return [call.watch.places.get(id(tensor), tensor) for tensor in state]
