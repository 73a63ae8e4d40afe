"""`refimpl.compile`: PyTorch in, PyTorch out, tracing and compiling again only when it must."""

import functools
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import nn

from refimpl._torch_compat import pytree
from refimpl.frontends.explain import explain_compiled
from refimpl.frontends.lowered import check_kernels, logger, stage
from refimpl.frontends.module import CompiledModule
from refimpl.frontends.paths import Paths, Route
from refimpl.frontends.variant import Seed, Variant
from refimpl.frontends.watch import Unwatched, Watch, plain_value
from refimpl.frontends.weights import DeviceWeights
from refimpl.lowerings.precision import current_precision
from refimpl.runtime.bounds import DEFAULT_MEMORY_LIMIT, Bounds
from refimpl.runtime.program import lowering_table
from refimpl.tracing import capture
from refimpl.tracing.paths import trace_path
from refimpl.tracing.paths.decisions import Answers, Lessons
from refimpl.tracing.paths.tree import DEFAULT_MAX_PATHS, check_max_paths


def compile(
    model: Callable[..., Any],
    *,
    bounds: int | Mapping[str, int] | None = None,
    dynamic_shapes: Any = None,
    kernels: str = "auto",
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    max_paths: int = DEFAULT_MAX_PATHS,
) -> Any:
    """Returns a stand-in for a module or a function that runs it on JAX, with eager's results.

    `bounds` caps run-time sizes, which otherwise get the room that their operands imply or grow on
    demand. `dynamic_shapes` is `torch.export`'s. `kernels` is "auto", "pallas" or "xla". No padded
    buffer may need more than `memory_limit` bytes. Calls of one kind may take at most `max_paths`
    paths through the model's Python.
    """
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"compile takes a module or a function, not {type(model).__name__}")
    check_kernels(kernels)
    check_max_paths(max_paths)
    limits = Bounds(bounds, memory_limit)
    function = CompiledFunction(model, limits, dynamic_shapes, kernels, max_paths)
    if isinstance(model, nn.Module):
        return CompiledModule(model, function)
    return functools.update_wrapper(function, model, updated=())


class CompiledFunction(Unwatched):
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
        self._lock = threading.RLock()
        self._weights = DeviceWeights()
        self._watched: tuple[Watch, int] | None = None
        self._states: dict[tuple[Any, ...], int] = {}
        self._ignored: frozenset[str] = frozenset()
        self._by_call: dict[Any, Paths] = {}
        self._lessons = Lessons()
        self._by_ranks: dict[Any, list[Paths]] = {}
        self._last_traced: tuple[Any, Watch] | None = None
        self._recompiled: list[str] = []

    @property
    def compilations(self) -> int:
        """How many forward programs XLA has been asked to compile."""
        return len(self._recompiled) + bool(self._by_call)

    def explain(self) -> str:
        """The sizes, kernels and memory of each compiled program, and why each was needed."""
        every = dict.fromkeys(paths for group in self._by_ranks.values() for paths in group)
        routes = [route for paths in every for route in paths.routes]
        return explain_compiled([route.variant.executable for route in routes], self._recompiled)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As the decorator of a method, it binds `self` as a function would."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy follows a copy of the model, and compiles afresh."""
        options = self._bounds, self._dynamic_shapes, self._kernels, self._max_paths
        return CompiledFunction, (self._model, *options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():
            return self._model(*args, **kwargs)
        leaves: Sequence[Any] = args
        structure = None
        if kwargs or not all([type(arg) is torch.Tensor for arg in args]):  # noqa: C419
            leaves, structure = pytree.tree_flatten((args, kwargs))
        roots = [self._model]
        described = tuple([_described(leaf, roots) for leaf in leaves])
        watch, state = self._watch(roots)
        key = described, structure, _settings(), state
        with jax.enable_x64(True):
            paths = self._by_call.get(key) or self._find(key, watch, args, kwargs, leaves)
            seed = Seed()
            return paths.call(
                lambda variant: variant.attempt(leaves, watch, self._weights, seed),
                lambda known: self._trace(watch, args, kwargs, leaves, known),
            )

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

    def _find(self, key: Any, watch: Watch, args: Any, kwargs: Any, leaves: Any) -> Paths:
        described, *rest = key
        kinds = tuple(map(_without_sizes, described))
        with self._lock:
            group = self._by_ranks.setdefault((kinds, *rest), [])
            paths = next((each for each in group if each.accepts(leaves)), None)
            if paths is None:
                first = self._trace(watch, args, kwargs, leaves, {})
                paths = Paths(first, self._lessons, self._max_paths, self._recompiled)
                if self._last_traced:
                    self._recompiled.append(_difference(*self._last_traced, key, watch))
                    logger.info("compiling again: %s", self._recompiled[-1])
                self._last_traced = key, watch
                group.append(paths)
                # Tracing may have finished setting the model up, and the trace holds for that too.
                settled = *rest[:-1], self._watch(watch.roots)[1]
                if settled[-1] != rest[-1] and watch.same_tensors(self._watch(watch.roots)[0]):
                    self._by_ranks.setdefault((kinds, *settled), []).append(paths)
            self._by_call[key] = paths
            return paths

    def _trace(self, watch: Watch, args: Any, kwargs: Any, leaves: Any, known: Answers) -> Route:
        trace = functools.partial(
            capture,
            self._model,
            args,
            kwargs,
            dynamic_shapes=self._dynamic_shapes,
            decompositions=lowering_table(),
            grad=torch.is_grad_enabled(),
            stores=True,
            owners=watch.modules,
        )
        with stage("tracing"):
            path = trace_path(trace, known, leaves, self._lessons)
        if not watch.holds(watch.roots):
            self._ignore_tallies(watch)
        options = self._kernels, self._bounds, self._recompiled
        return Route(path, Variant(path.capture, watch.tensors, *options))

    def _ignore_tallies(self, before: Watch) -> None:
        """A log or a counter that the model's own run adds to would call for a trace every time."""
        if tallies := before.tallies(Watch(before.roots, self._ignored)):
            with self._lock:
                self._ignored |= tallies
                self._watched = None


def _without_sizes(described: tuple[Any, ...]) -> tuple[Any, ...]:
    """`Variant.accepts` compares what this leaves out, since one trace may serve several."""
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


def _settings() -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    precision = current_precision()
    return torch.is_grad_enabled(), autocast, precision, torch.get_default_dtype()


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
    names = "grad mode", "autocast", "the matmul precision", "the default dtype"
    changed = [name for name, a, b in zip(names, old_settings, settings, strict=True) if a != b]
    first, *others = changed + watch.differences(old_watch) or ["a dynamic size's range"]
    return f"{first} changed" + (f", and {len(others)} more" if others else "")
