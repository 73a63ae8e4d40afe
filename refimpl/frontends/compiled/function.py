"""The way of a call: look it up, hand its tensors over, run it, and commit."""

import functools
import types
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import torch
from torch import nn

from refimpl._torch_compat import Kwargs, is_transformed
from refimpl.frontends.compiled import verification
from refimpl.frontends.compiled.cache import Cache
from refimpl.frontends.compiled.calls import ModelCall
from refimpl.frontends.compiled.entry import CacheEntry, Failed
from refimpl.frontends.compiled.executable import Report
from refimpl.frontends.compiled.paths import Search
from refimpl.frontends.compiled.taps import run_backward
from refimpl.frontends.compiled.transformed import Transformed
from refimpl.frontends.compiled.variation import Undo
from refimpl.frontends.explain import explain_compiled
from refimpl.frontends.lowered import check_kernels
from refimpl.frontends.methods import reject_opaque_gradients
from refimpl.frontends.module import stand_in_for
from refimpl.runtime.bounds import DEFAULT_MEMORY_LIMIT, Bounds
from refimpl.tracing.dynamic_shapes import DynamicShapes, check_dimensions
from refimpl.tracing.path_tree import DEFAULT_MAX_PATHS, check_max_paths
from refimpl.tracing.state.holders import Wrapper
from refimpl.tracing.state.usage import LookUpAgain


def compile(
    model: Callable[..., object],
    *,
    bounds: int | Mapping[str, int] | None = None,
    dynamic_shapes: DynamicShapes | bool = None,
    kernels: str = "auto",
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    max_paths: int = DEFAULT_MAX_PATHS,
    verify: bool = False,
) -> Any:
    """Returns a stand-in for a module or a function that runs it on JAX, with eager's results.

    `bounds` caps run-time sizes, which otherwise get the capacity that their operands imply or
    grow on demand. A size or a number that changes becomes a run-time value: `dynamic_shapes=True`
    starts with every dimension so, `False` keeps all static, and `torch.export`'s form names some.
    `kernels` is "auto", "pallas" or "xla". No padded buffer may need more than `memory_limit`
    bytes. Calls of one kind may take at most `max_paths` paths through the model's Python. With
    `verify`, each new program is first compared with eager.
    """
    if not callable(model) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"compile takes a module or a function, not {type(model).__name__}")
    if not isinstance(dynamic_shapes, bool):
        check_dimensions(dynamic_shapes)
    check_kernels(kernels)
    check_max_paths(max_paths)
    if not isinstance(verify, bool):
        raise TypeError(f"verify must be True or False, not {verify!r}")
    limits = Bounds(bounds, memory_limit)
    function = CompiledFunction(model, limits, dynamic_shapes, kernels, max_paths, verify)
    if isinstance(model, nn.Module):
        return stand_in_for(model, function)
    return functools.update_wrapper(function, model, updated=())


class CompiledFunction(Wrapper):
    # Pickles name the class by this, and it is where the first release kept it.
    __module__ = "refimpl.frontends.compiled"

    def __init__(
        self,
        model: Callable[..., Any],
        bounds: Bounds,
        dynamic_shapes: DynamicShapes | bool,
        kernels: str,
        max_paths: int,
        verify: bool = False,
    ) -> None:
        self._model, self._options = model, (bounds, dynamic_shapes, kernels, max_paths)
        self._cache = Cache(model, *self._options)
        # The compilations that have matched eager, if they must.
        self._verified: set[Report] | None = set() if verify else None

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if torch.compiler.is_exporting():
            return self._model(*args, **kwargs)
        if not is_transformed():
            return self._run(args, kwargs, self._verified)
        transformed = Transformed(self._cache.describer, args, kwargs)
        with self._cache.lock, transformed.unwrapped() as plain:
            return self._run(*plain, self._verified, transformed)

    def _run(
        self,
        args: tuple[Any, ...],
        kwargs: Kwargs,
        verified: set[Report] | None,
        transformed: Transformed | None = None,
    ) -> object:
        cache = self._cache
        undos: list[Undo] = []
        with jax.enable_x64(True):
            while True:
                call = cache.describer.describe(args, kwargs)
                call.run_backward = self._run_backward
                try:
                    return self._attempt(call, verified, transformed)
                except LookUpAgain:
                    continue
                except Exception as error:
                    if (undo := cache.specialise(call, error)) is None:
                        # The fault was not in what varies, so that may go on varying.
                        for undo in undos:
                            undo()
                        raise
                    undos.append(undo)

    def _attempt(
        self, call: ModelCall, verified: set[Report] | None, transformed: Transformed | None
    ) -> object:
        cache, search = self._cache, None
        paths = cache.look_up(call)
        entry = paths.likeliest
        while True:
            with entry.lock:
                operands = entry.hand_over(call)
                if operands.roles.wanted:
                    reject_opaque_gradients(entry.path.capture.program.graph_module)
                if transformed is not None and torch.is_grad_enabled():
                    entry.executable.taps.reject("a torch.func transform")
                if transformed is None:
                    outcome = entry.run(operands, call, donates=verified is None)
                else:
                    outcome = transformed.run(entry, operands, call)
                if not isinstance(outcome, Failed):
                    call.progress = "passed"
                    if entry.path.raises is not None:
                        raise cache.exception_of(entry, call, paths)
                    if verified is not None and outcome.report not in verified:
                        self._verify(*call.as_given(), entry)
                        verified.add(outcome.report)
                    paths.credit(entry)
                    if entry.path.capture.stores:
                        cache.describer.forget_arguments()
                    if transformed is None:
                        return entry.commit(operands, outcome, call)
                    return transformed.commit(entry, operands, outcome, call)
            if outcome.check.site is not None:
                entry.executable.grow(outcome.check, outcome.observed)
                continue
            search, call.progress = search or Search(), "failed a check"
            search.note(entry, outcome)
            call.progress = "begun"
            entry = paths.best_for(search) or cache.trace_path(call, paths, search)

    def _run_backward(self, *args: object) -> Any:
        return self._backward_passes(*args)

    @functools.cached_property
    def _backward_passes(self) -> "CompiledFunction":
        bounds, _, kernels, max_paths = self._options
        return CompiledFunction(run_backward, replace(bounds, given=None), None, kernels, max_paths)

    def _verify(self, args: tuple[object, ...], kwargs: Kwargs, entry: CacheEntry) -> None:
        def unverified(*args: object, **kwargs: object) -> object:
            return self._run(args, kwargs, None)

        with self._cache.lock:
            verification.verify(self._model, unverified, args, kwargs, entry.lowered)

    @property
    def compilations(self) -> int:
        """How many forward programs XLA has been asked to compile."""
        return self._cache.compilations

    def explain(self) -> str:
        """The device, sizes, kernels and memory of each program, and why each was needed."""
        programs = (each.explain() for each in self._cache.executables.values())
        return explain_compiled(programs, self._cache.reasons.recompiled)

    def like(self, model: Callable[..., object]) -> "CompiledFunction":
        """Another model, compiled with the same options."""
        return CompiledFunction(model, *self._options, self._verified is not None)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        """As the decorator of a method, it binds `self` as a function would."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy follows a copy of the model, and compiles afresh."""
        return CompiledFunction, (self._model, *self._options, self._verified is not None)
