"""Finds the programs that serve a call's arguments and Python state, and traces those it lacks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import pytree
from refimpl.frontends.compiled.entry import Call, Entry
from refimpl.frontends.compiled.executable import Executable
from refimpl.frontends.compiled.fingerprint import fingerprint
from refimpl.frontends.compiled.keys import (
    Key,
    described,
    difference,
    identities,
    layouts,
    settings,
    sharing_containers,
)
from refimpl.frontends.compiled.paths import Paths, Search
from refimpl.frontends.compiled.watch import Watch
from refimpl.frontends.compiled.weights import PlainWeights
from refimpl.frontends.lowered import Lowered, logger, stage
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.program import lowering_table
from refimpl.tracing.capturing import Capture, capture, release
from refimpl.tracing.driving import trace_path
from refimpl.tracing.paths.decisions import Answers, Lessons, Path, decision_checked_by
from refimpl.tracing.recording.graphs import ancestors
from refimpl.tracing.state.habits import Habits, Learnt, Whole

_MOST_STATES = 256
_MOST_VALUES_OF_A_COUNTER = 32


class Cache:
    """`recompiled` has the reason for each compilation after the first.

    Traces that give the same graph share one of the `executables`, so a change of state that the
    graph doesn't show costs no compilation.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        bounds: Bounds,
        dynamic_shapes: Any,
        kernels: str,
        max_paths: int,
    ) -> None:
        self._model, self._bounds, self._max_paths = model, bounds, max_paths
        self._dynamic_shapes, self._kernels = dynamic_shapes, kernels
        self._weights = PlainWeights()
        self.recompiled: list[str] = []
        self.executables: dict[Any, Executable] = {}
        # A trace puts stand-ins in the model, so no call may write to it meanwhile.
        self.lock = self._weights.lock
        self._watched: tuple[Watch, object] | None = None
        self._states: dict[tuple[Any, ...], object] = {}
        self._by_call: dict[Key, Paths] = {}
        self._by_ranks: dict[Key, list[Paths]] = {}
        self._lessons, self._habits = Lessons(), Habits()
        self._last_traced: tuple[Key, Any] | None = None

    @property
    def compilations(self) -> int:
        return len(self.recompiled) + bool(self.executables)

    def look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Paths]:
        while True:
            try:
                call, key = self._call(args, kwargs)
                return call, self._by_call.get(key) or self._find(key, call)
            except Learnt:
                continue

    def trace_path(self, call: Call, paths: Paths, search: Search) -> Entry:
        with self.lock:
            # Another thread may have traced it meanwhile.
            if entry := paths.best_for(search):
                return entry
            path = self._trace(call, search.known)
            search.reject_if_tried(path)
            if path.capture.counters and len(paths.entries) >= self._max_paths:
                self._stop_counting(list(path.capture.counters.values()))
            entry, executable_key = self._entry(path, call)
            paths.add(entry, self._max_paths, self._lessons)
            self._keep(executable_key, entry, f"another path is taken at {search.question.line}")
            if path.capture.is_single:
                self._forget(lambda key, each: each is paths)
            return entry

    def exception_of(self, entry: Entry, call: Call) -> Exception:
        """What the model raises on this path. One that quotes a tensor must quote this call's."""
        path = entry.path
        if path.quotes_data:
            with self.lock, suppress(Learnt):
                path = self._trace(call, path.answers)
        error = path.raises or entry.path.raises
        assert error is not None
        return error.with_traceback(path.traceback)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Key]:
        if whole := self._habits.whole:
            args = tuple([Whole([x]) if i in whole else x for i, x in enumerate(args)])
            kwargs = {name: Whole([x]) if name in whole else x for name, x in kwargs.items()}
        leaves: Sequence[Any] = args
        structure = None
        met: Any = []
        if kwargs or not all([isinstance(arg, Tensor) for arg in args]):  # noqa: C419
            leaves, structure = pytree.tree_flatten((args, kwargs), is_leaf=met.append)
        roots = [self._model]
        kinds = tuple([described(leaf, roots) for leaf in leaves])
        watched = self._watched
        if watched is None or not watched[0].holds(roots):
            watched = self._watch(roots)
        watch, state = watched
        if met and (shared := sharing_containers(args, kwargs, met, leaves, watch.heap)):
            self._habits.whole |= shared
            raise Learnt
        same = identities(leaves, watch.places) if watch.places or len(leaves) > 1 else None
        strides = layouts(leaves) if self._habits.heeds_layouts else ()
        key = kinds, structure, settings(), same, strides, state
        return Call(args, kwargs, leaves, watch), key

    def _watch(self, roots: Sequence[Any]) -> tuple[Watch, object]:
        """The model's Python state now, and a token that is the same for equal states."""
        with self.lock:
            watch = Watch(roots, self._habits)
            values = tuple(watch.values)
            state = self._states[values] = self._states.pop(values, None) or object()
            if len(self._states) > _MOST_STATES:
                oldest = self._states.pop(next(iter(self._states)))
                self._forget(lambda key, paths: key[-1] is oldest)
            self._weights.keep_only(watch.tensors)
            watched = self._watched = watch, state
            return watched

    def _forget(self, is_stale: Callable[[Key, Paths], bool]) -> None:
        self._by_call = {key: x for key, x in self._by_call.items() if not is_stale(key, x)}
        groups = {k: [x for x in xs if not is_stale(k, x)] for k, xs in self._by_ranks.items()}
        self._by_ranks = {key: group for key, group in groups.items() if group}

    def _find(self, key: Key, call: Call) -> Paths:
        by_rank = tuple(map(_without_sizes, key[0])), *key[1:]
        with self.lock:
            group = self._by_ranks.get(by_rank, [])
            # Sizes are fixed only before the first decision, so all the paths take the same inputs.
            paths = next((each for each in group if each.likeliest.accepts(call.leaves)), None)
            if paths is None:
                entry, executable_key = self._entry(self._trace(call, {}), call)
                last, self._last_traced = self._last_traced, (key, call.watch.values)
                self._keep(executable_key, entry, last and difference(*last, *self._last_traced))
                paths = Paths(entry)
                if entry.path.capture.is_single:
                    return paths
                self._by_ranks[by_rank] = [*group, paths]
            self._by_call[key] = paths
            return paths

    def _trace(self, call: Call, known: Answers) -> Path:
        """Raises `Learnt` if the call must be looked up again, by the model's new habits."""
        # Another thread may have changed them since this call was looked up.
        is_latest = self._watched is not None and self._watched[0] is call.watch
        if not is_latest and Watch(call.watch.roots, self._habits).values != call.watch.values:
            raise Learnt
        counters = [reading.name(key) for reading, key in call.watch.counters]
        try:
            path = self._traced(call, known, self._habits, call.watch.counts())
        except Learnt:
            self._watched = None
            raise
        except Exception:
            self._watched = None
            if counters and self._runs_on_plain_numbers(call, counters):
                self._stop_counting(counters)
            raise
        if counters and path.raises and self._runs_on_plain_numbers(call, counters):
            self._stop_counting(counters)
        if needed := _counters_needed_by_value(path):
            self._stop_counting(needed)
        return path

    def _traced(self, call: Call, known: Answers, habits: Habits, counts: list[Tensor]) -> Path:
        def trace(shape_env: Any) -> Capture:
            environments.append(shape_env)
            return capture(
                self._model,
                call.args,
                call.kwargs,
                dynamic_shapes=self._dynamic_shapes,
                decompositions=lowering_table(),
                grad=torch.is_grad_enabled(),
                shape_env=shape_env,
                habits=habits,
                roots=call.watch.roots,
            )

        environments: list[Any] = []
        with stage("tracing"):
            path = trace_path(trace, known, [*call.leaves, *counts], self._lessons)
        for each in environments:
            release(each)
        return path

    def _runs_on_plain_numbers(self, call: Call, counters: list[str]) -> bool:
        """Whether a failure was that of the stand-ins, and not one that eager would have too."""
        habits = self._habits.copy()
        habits.fix(counters)
        try:
            return self._traced(call, {}, habits, []).raises is None
        except Learnt:
            return True
        except Exception:
            return False

    def _stop_counting(self, counters: list[str]) -> None:
        """Their values become part of the state, and each new one is traced."""
        self._habits.fix(counters)
        self._watched = None
        raise Learnt

    def _entry(self, path: Path, call: Call) -> tuple[Entry, Any]:
        program = path.capture.program
        key = settings(), fingerprint(program)
        executable = self.executables.get(key) or Executable(
            Lowered(program, self._kernels), self._bounds, partial(_note, self.recompiled)
        )
        return Entry(path, executable, call.watch, self._weights), key

    def _keep(self, key: Any, entry: Entry, reason: str | None) -> None:
        if key not in self.executables:
            if self.executables:
                _note(self.recompiled, str(reason))
            self.executables[key] = entry.executable


def _note(reasons: list[str], reason: str) -> None:
    """No method, since JAX's caches would keep the cache alive through it, and so the model."""
    reasons.append(reason)
    logger.info("compiling again: %s", reason)


def _without_sizes(kind: tuple[Any, ...]) -> tuple[Any, ...]:
    """`Entry.accepts` compares what this leaves out, since one trace may serve several."""
    if issubclass(kind[0], Tensor):
        return kind[0], len(kind[1]), *kind[2:]
    return (int,) if kind[0] is int else kind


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
