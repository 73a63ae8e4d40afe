"""Finds the programs that serve a call's arguments and Python state, and traces those it lacks."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refimpl._torch_compat import pytree
from refimpl.frontends.compiled.entry import Call, Entry
from refimpl.frontends.compiled.paths import Paths, Search
from refimpl.frontends.compiled.watch import Watch, plain_value
from refimpl.frontends.compiled.weights import PlainWeights
from refimpl.frontends.lowered import logger, stage
from refimpl.lowerings.precision import current_precision
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.program import lowering_table
from refimpl.tracing import capture
from refimpl.tracing.paths import trace_path
from refimpl.tracing.paths.decisions import Answers, Lessons, Path


class Cache:
    """`recompiled` has the reason for each compilation after the first."""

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
        self._lock = threading.RLock()
        self._watched: tuple[Watch, int] | None = None
        self._states: dict[tuple[Any, ...], int] = {}
        self._ignored: frozenset[str] = frozenset()
        self._by_call: dict[Any, Paths] = {}
        self._by_ranks: dict[Any, list[Paths]] = {}
        self._lessons = Lessons()
        self._last_traced: tuple[Any, Watch] | None = None

    @property
    def compilations(self) -> int:
        return len(self.recompiled) + bool(self._by_call)

    def entries(self) -> list[Entry]:
        every = dict.fromkeys(paths for group in self._by_ranks.values() for paths in group)
        return [entry for paths in every for entry in paths.entries]

    def look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Paths]:
        leaves: Sequence[Any] = args
        structure = None
        if kwargs or not all([isinstance(arg, torch.Tensor) for arg in args]):  # noqa: C419
            leaves, structure = pytree.tree_flatten((args, kwargs))
        roots = [self._model]
        described = tuple([_described(leaf, roots) for leaf in leaves])
        watch, state = self._watch(roots)
        call, key = Call(args, kwargs, leaves, watch), (described, structure, _settings(), state)
        return call, self._by_call.get(key) or self._find(key, call)

    def trace_path(self, call: Call, paths: Paths, search: Search) -> Entry:
        with self._lock:
            # Another thread may have traced it meanwhile.
            if entry := paths.best_for(search):
                return entry
            path = self._trace(call, search.known)
            search.reject_if_tried(path)
            paths.add(entry := self._entry(path, call), self._max_paths, self._lessons)
            self._note(f"another path is taken at {search.question.line}")
            return entry

    def exception_of(self, entry: Entry, call: Call) -> Exception:
        """What the model raises on this path. One that quotes a tensor must quote this call's."""
        path = self._trace(call, entry.path.answers) if entry.path.quotes_data else entry.path
        error = path.raises or entry.path.raises
        assert error is not None
        return error.with_traceback(path.traceback)

    def _watch(self, roots: Sequence[Any]) -> tuple[Watch, int]:
        """The model's Python state now, and a number that is the same for equal states."""
        watched = self._watched
        if watched is None or not watched[0].holds(roots):
            with self._lock:
                watch = Watch(roots, self._ignored)
                state = self._states.setdefault(tuple(watch.values.items()), len(self._states))
                watched = self._watched = watch, state
                self._weights.keep_only(watch.tensors)
        return watched

    def _find(self, key: Any, call: Call) -> Paths:
        described, *rest = key
        kinds, watch = tuple(map(_without_sizes, described)), call.watch
        with self._lock:
            group = self._by_ranks.setdefault((kinds, *rest), [])
            # Sizes are fixed only before the first decision, so all the paths take the same inputs.
            paths = next((each for each in group if each.likeliest.accepts(call.leaves)), None)
            if paths is None:
                paths = Paths(self._entry(self._trace(call, {}), call))
                if self._last_traced:
                    self._note(_difference(*self._last_traced, key, watch))
                self._last_traced = key, watch
                group.append(paths)
                # Tracing may have finished setting the model up, and the trace holds for that too.
                settled = *rest[:-1], self._watch(watch.roots)[1]
                if settled[-1] != rest[-1] and watch.same_tensors(self._watch(watch.roots)[0]):
                    self._by_ranks.setdefault((kinds, *settled), []).append(paths)
            self._by_call[key] = paths
            return paths

    def _trace(self, call: Call, known: Answers) -> Path:
        trace = functools.partial(
            capture,
            self._model,
            call.args,
            call.kwargs,
            dynamic_shapes=self._dynamic_shapes,
            decompositions=lowering_table(),
            grad=torch.is_grad_enabled(),
            stores=True,
            owners=call.watch.modules,
        )
        with stage("tracing"):
            path = trace_path(trace, known, call.leaves, self._lessons)
        if not call.watch.holds(call.watch.roots):
            self._ignore_tallies(call.watch)
        return path

    def _entry(self, path: Path, call: Call) -> Entry:
        return Entry(
            path, call.watch.tensors, self._weights, self._kernels, self._bounds, self._note
        )

    def _note(self, reason: str) -> None:
        self.recompiled.append(reason)
        logger.info("compiling again: %s", reason)

    def _ignore_tallies(self, before: Watch) -> None:
        """A log or a counter that the model's own run adds to would call for a trace every time."""
        if tallies := before.tallies(Watch(before.roots, self._ignored)):
            with self._lock:
                self._ignored |= tallies
                self._watched = None


def _without_sizes(described: tuple[Any, ...]) -> tuple[Any, ...]:
    """`Entry.accepts` compares what this leaves out, since one trace may serve several."""
    if described[0] is torch.Tensor:
        return len(described[1]), *described[2:]
    return (int,) if described[0] is int else described


_ASPECTS = "type", "shape", "dtype", "device", "requires_grad"


def _described(leaf: Any, roots: list[Any]) -> tuple[Any, ...]:
    """What a trace depends on of an argument. An object joins `roots`, to be watched."""
    if isinstance(leaf, torch.Tensor):
        return torch.Tensor, leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    plain = plain_value(leaf)
    if plain is None:
        roots.append(leaf)
    return plain or (type(leaf), None)


_SETTINGS = "grad mode", "autocast", "CUDA autocast", "the matmul precision", "the default dtype"


def _settings() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        current_precision(),
        torch.get_default_dtype(),
    )


def _difference(old_key: Any, old_watch: Watch, key: Any, watch: Watch) -> str:
    (old_leaves, old_structure, old_settings, _), (leaves, structure, settings, _) = old_key, key
    if structure != old_structure or len(leaves) != len(old_leaves):
        return "the arguments have another structure"
    for position, (old, new) in enumerate(zip(old_leaves, leaves, strict=True)):
        if old != new:
            is_tensor = old[0] is new[0] is torch.Tensor
            aspects = _ASPECTS if is_tensor else ("type", "value")
            what, before, after = next(
                x for x in zip(aspects, old, new, strict=False) if x[1] != x[2]
            )
            return f"the {what} of input {position} changed from {before} to {after}"
    changed = [name for name, a, b in zip(_SETTINGS, old_settings, settings, strict=True) if a != b]
    first, *others = changed + watch.differences(old_watch) or ["a dynamic size's range"]
    return f"{first} changed" + (f", and {len(others)} more" if others else "")
