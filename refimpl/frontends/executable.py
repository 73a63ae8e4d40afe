"""One traced path of a compiled model, run on torch tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node

from refimpl.frontends.autograd import CompiledCall, gradient_sources
from refimpl.frontends.explain import explain_program
from refimpl.frontends.growth import Growth
from refimpl.frontends.layouts import has_images_on_cpu, with_lazy_transposes
from refimpl.frontends.lowered import Lowered, logger
from refimpl.frontends.paths_skipped import SkippedBlocks
from refimpl.frontends.tensors import extended, to_numpy, to_torch
from refimpl.padded import Padded, padded_dims
from refimpl.runtime.bounds import Bounds, bounds_key
from refimpl.runtime.checks import Check
from refimpl.runtime.frame import Walk
from refimpl.runtime.program import all_nodes
from refimpl.tracing.paths.decisions import decision_checked_by


@dataclass(frozen=True)
class Failed:
    """A call that stopped at a check. It has had no effect."""

    check: Check
    observed: list[int]

    @property
    def node(self) -> Node:
        return self.check.node

    def exception(self) -> Exception:
        return self.check.failure.exception(self.observed)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Report:
    """Rides out of `jit` with the results, so each compilation's status meets its own checks."""

    walk: Walk


class Executable:
    def __init__(self, lowered: Lowered, bounds: Bounds, recompiled: list[str]) -> None:
        self.lowered = lowered
        # A key of `bounds` that this path doesn't use may be meant for another.
        checks = map(decision_checked_by, all_nodes(lowered.program.module))
        self._is_only_path = all(index is None for index in checks)
        self._latest: tuple[Any, ...] | None = None
        self._skipped = SkippedBlocks(lowered.exported.graph_module)
        self._sources = gradient_sources(lowered.exported.graph_module, {})
        self._kinds = [
            (x.dtype, None if x.device.type == "cpu" else x.device) if torch.is_tensor(x) else None
            for x in lowered.traced_results
        ]
        self._reachable = sorted(frozenset().union(*self._sources))
        self._growth = Growth(lowered.exported.graph_module, {})
        self._bounds = replace(bounds, grow=self._growth.capacity)
        self._recompiled = recompiled
        self._shown: dict[str, Any] = {}
        self._outgrown = ""
        self._jit()

    def attempt(
        self, operands: Sequence[Any], arrays: Sequence[Any], seed: np.ndarray | None
    ) -> list[Any] | Failed:
        """Runs on `arrays`, which hold `operands`. Writes the new state and returns the outputs."""
        wanted: tuple[int, ...] = ()
        if torch.is_grad_enabled():
            wanted = tuple([i for i in self._reachable if operands[i].requires_grad])
        while True:
            self._growth.start(operands)
            results, status, report, linear = self._forward(wanted, arrays, seed)
            self._growth.start(None)
            number, *observed = (0,) if status is None else np.asarray(status).tolist()
            if not number:
                break
            check = report.walk.checks[number - 1]
            if check.site is None:
                return Failed(check, observed)
            self._growth.outgrown(check, observed[0])
            self._outgrown = f"{bounds_key(check.node)} needs {observed[0]}, and had {observed[1]}"
            self._jit()

        values = list(map(_from_jax, results, self._kinds))
        if wanted:
            self._record_gradients(values, results, operands, arrays, wanted, linear)
        for position, value in zip(self.lowered.mutated, values, strict=False):
            _write_back(operands[position], value, position in self.lowered.user_inputs)
        return values[len(self.lowered.mutated) :]

    def explain(self) -> str:
        """Describes the latest compilation, or gives "" before the first."""
        if self._latest is None:
            return ""
        with jax.enable_x64(True):
            traced = self._forward.trace(*self._latest)
        return explain_program(self.lowered.program.module, traced.out_info[2].walk, traced.jaxpr)

    def _jit(self) -> None:
        # A new partial each time, as JAX keys its cache on the function.
        run: Callable[..., Any] = partial(self._run)
        if has_images_on_cpu(self.lowered.program.module):
            run = with_lazy_transposes(run)
        self._forward = jax.jit(run, static_argnums=0)

    def _differentiable(self, wanted: tuple[int, ...]) -> list[int]:
        return [i for i, sources in enumerate(self._sources) if not sources.isdisjoint(wanted)]

    def _run(self, wanted: tuple[int, ...], arrays: Sequence[Any], seed: Any) -> Any:
        key = None if seed is None else jax.random.wrap_key_data(seed, impl="threefry2x32")

        def run(*varied: jax.Array) -> Any:
            operands = list(arrays)
            for position, data in zip(wanted, varied, strict=True):
                operands[position] = _with_buffer(operands[position], data)
            outcome = self.lowered.run(operands, key, self._bounds)
            results = [
                x.data if isinstance(x, Padded) and not padded_dims(x) else x
                for x in outcome.results
            ]
            status = outcome.status if outcome.walk.checks else None
            buffers = [_buffer(results[i]) for i in self._differentiable(wanted)]
            return buffers, (list(map(_Constant.wrap, results)), status, _Report(outcome.walk))

        if wanted:
            varied = [_buffer(arrays[i]) for i in wanted]
            _, linear, rest = jax.linearize(run, *varied, has_aux=True)
        else:
            linear, rest = None, run()[1]
        if self._is_only_path:
            self._bounds.reject_unused_keys({site.key for site in rest[2].walk.sites})
        self._note_compilation(wanted, arrays)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (arrays, seed))
        self._latest = wanted, *shapes
        logger.info("handing the program to XLA to compile")
        return *rest, linear

    def _note_compilation(self, wanted: tuple[int, ...], arrays: Sequence[Any]) -> None:
        names = [node.name for node in self.lowered.placeholders]
        now = {
            self._outgrown: True,
            "gradients are asked of other tensors": wanted,
            **{
                f"{names[i]} has a buffer of another shape": jnp.shape(_buffer(arrays[i]))
                for i in self.lowered.user_inputs
                if self.lowered.is_tensor(i)
            },
        }
        if self._shown:
            changed = [why for why, value in now.items() if self._shown.get(why) != value]
            self._recompiled.append(changed[0] if changed else "JAX's settings changed")
            logger.info("compiling again: %s", self._recompiled[-1])
        self._shown = now

    def _record_gradients(
        self,
        values: list[Any],
        results: list[Any],
        operands: Sequence[Any],
        arrays: Sequence[Any],
        wanted: tuple[int, ...],
        linear: Any,
    ) -> None:
        outputs = self._differentiable(wanted)
        read = self._skipped.operands_read(results)
        sources = (
            gradient_sources(self.lowered.exported.graph_module, read) if read else self._sources
        )
        rooms = [_buffer(results[i]).shape for i in outputs]
        layouts = tuple((_buffer(arrays[i]).shape, _buffer(arrays[i]).dtype) for i in wanted)
        originals = [(operands[i].shape, operands[i].dtype, operands[i].device) for i in wanted]

        def backward(cotangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
            given = {
                slot: extended(to_numpy(cotangent), rooms[slot])
                for slot, cotangent in enumerate(cotangents)
                if cotangent is not None
            }
            reached = frozenset().union(*(sources[outputs[slot]] for slot in given))
            with jax.enable_x64(True):
                gradients = _pull_back(layouts, linear, given)
            return [
                to_torch(_corner(gradient, shape), dtype).to(device)
                if position in reached
                else None
                for position, gradient, (shape, dtype, device) in zip(
                    wanted, gradients, originals, strict=True
                )
            ]

        tracked = CompiledCall.apply(
            backward, [values[i] for i in outputs], *(operands[i] for i in wanted)
        )
        for position, value in zip(outputs, tracked, strict=True):
            values[position] = value


@partial(jax.jit, static_argnums=0)
def _pull_back(layouts: Any, linear: Any, cotangents: dict[int, jax.Array]) -> list[jax.Array]:
    """Outputs with no cotangent are left out: zero times their infinite slope would be NaN."""

    def used(*tangents: jax.Array) -> dict[int, jax.Array]:
        outputs = linear(*tangents)
        return {slot: outputs[slot] for slot in cotangents}

    transposed = jax.linear_transpose(used, *(jax.ShapeDtypeStruct(*each) for each in layouts))
    # PyTorch's complex gradients are the conjugates of JAX's.
    return list(map(jnp.conj, transposed(jax.tree.map(jnp.conj, cotangents))))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Constant:
    """An output that tracing fixed, such as a string, which `jit` can't return as an array."""

    value: Any

    def __bool__(self) -> bool:
        return bool(self.value)

    @staticmethod
    def wrap(result: Any) -> Any:
        return result if isinstance(result, jax.Array | Padded) else _Constant(result)


def _buffer(x: Any) -> Any:
    return x.data if isinstance(x, Padded) else x


def _with_buffer(x: Any, data: jax.Array) -> Any:
    return Padded(data, x.sizes) if isinstance(x, Padded) else data


def _corner(buffer: jax.Array, sizes: Sequence[Any]) -> np.ndarray:
    array = np.asarray(buffer)
    return array[tuple(slice(int(size)) for size in sizes)] if sizes else array


def _from_jax(result: Any, kind: tuple[torch.dtype, torch.device | None] | None) -> Any:
    if isinstance(result, _Constant):
        return result.value
    array = _corner(result.data, result.sizes) if isinstance(result, Padded) else np.asarray(result)
    if kind is None:
        return array.item()
    dtype, device = kind
    return to_torch(array, dtype) if device is None else to_torch(array, dtype).to(device)


def _write_back(target: torch.Tensor, value: torch.Tensor, is_input: bool) -> None:
    if (is_input or value.requires_grad) and not (target.is_leaf and target.requires_grad):
        target.copy_(value)
    else:
        # Through .data, as eager's running statistics: a graph that saved the tensor stays valid.
        target.data.copy_(value.detach())
