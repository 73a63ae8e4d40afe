"""A derived function as a torch op, whose gradient, tangent and batched form are such ops again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Sharding
from torch import Tensor
from torch.fx import Node

from refimpl._torch_compat import (
    is_forward_mode,
    old_batch_level,
    with_old_batch,
    without_old_batch,
)
from refimpl.effects import STATUS_LENGTH
from refimpl.errors import UnsupportedError
from refimpl.frontends import boundary
from refimpl.frontends.compiled.derived import Derived, Fixed, Notes
from refimpl.frontends.compiled.tensor_specs import TensorSpec
from refimpl.frontends.device import views
from refimpl.frontends.device.tensor import DeviceTensor
from refimpl.frontends.device.values import compute_waiting
from refimpl.frontends.failures import naming_buffers
from refimpl.runtime.checks import Check, located

BufferShape = tuple[int, ...]
Sources = Sequence[frozenset[int]]
Tensors = Sequence[Tensor | None]


@dataclass(eq=False)
class DerivedOp:
    """`buffer_shapes` are the buffers' last dimensions, for the tensors and then for the results.

    `specs(notes)` describes the results, or raises. After that, `sources()` gives for each result
    the tensors that its gradient reaches. Those outside `curved` have a constant slope. `reads`
    are all the tensors that each result depends on, if that is known. `held` keeps `fixed` intact.
    `unrecorded()` gives a node under `no_grad` for each tensor whose tangent would meet one.
    """

    derived: Derived
    fixed: Fixed
    buffer_shapes: tuple[Sequence[BufferShape], Sequence[BufferShape]]
    specs: Callable[[Notes], Sequence[TensorSpec | None]]
    sources: Callable[[], Sources]
    checks: Sequence[Check]
    home: Sharding | None
    held: object = None
    curved: frozenset[int] | None = None
    reads: Sources | None = None
    unrecorded: Callable[[], Mapping[int, Node]] = dict
    known: list[Tensor | None] | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Tensors:
        # `is_grads_batched` uses an older `vmap`, which asks a custom function for no rule.
        levels = list(map(old_batch_level, tensors))
        if not (level := max(levels, default=0)):
            return _Apply.apply(self, *tensors)
        pairs = list(zip(tensors, levels, strict=True))
        step, dims = self.batched([0 if own == level else None for _, own in pairs])
        results = step([without_old_batch(x, level) if own == level else x for x, own in pairs])
        return [
            x if x is None or dim is None else with_old_batch(x, level)
            for x, dim in zip(results, dims, strict=True)
        ]

    def gradients(
        self,
        tensors: Sequence[Tensor],
        cotangents: Tensors,
        needed: Sequence[bool],
        known: Tensors | None = None,
    ) -> list[Tensor | None]:
        """One for each of the tensors. `known` has their values, if those have been computed."""
        sources, (buffer_shapes, results) = self.sources(), self.buffer_shapes
        given = {i: x for i, x in enumerate(cotangents) if x is not None and sources[i]}
        reached = frozenset().union(*(sources[i] for i in given))
        varied = tuple(i for i in sorted(reached) if needed[i])
        if not varied:
            return [None] * len(tensors)
        deeper = [self._beside(i, list(given), len(tensors)) for i in varied]
        specs = [_gradient_spec(tensors[i]) for i in varied]
        step = self._then(
            self.derived.vjp(varied, tuple(given)),
            ([*buffer_shapes, *(results[i] for i in given)], [buffer_shapes[i] for i in varied]),
            specs,
            deeper,
        )
        step.known = None if known is None else [known[i] for i in varied]
        found = step([*tensors, *given.values()])
        return list(map(dict(zip(varied, found, strict=True)).get, range(len(tensors))))

    def tangents(
        self, tensors: Sequence[Tensor], changes: Tensors, specs: Sequence[TensorSpec | None]
    ) -> list[Tensor | None]:
        """One for each result that has a derivative."""
        sources, (buffer_shapes, results) = self.sources(), self.buffer_shapes
        given = {i: x for i, x in enumerate(changes) if x is not None}
        for node in (node for i, node in self.unrecorded().items() if i in given):
            what = "forward-mode differentiation can't pass through code under no_grad"
            way_out = "Use torch.func.vjp or jacrev, or detach the tensors that enter it."
            raise UnsupportedError(located(node, what, way_out))
        wanted = tuple(i for i, each in enumerate(sources) if each)
        places = {position: len(tensors) + i for i, position in enumerate(given)}
        step = self._then(
            self.derived.jvp(tuple(given), wanted),
            ([*buffer_shapes, *(buffer_shapes[i] for i in given)], [results[i] for i in wanted]),
            [specs[i] for i in wanted],
            [sources[i] | {places[j] for j in sources[i] if j in places} for i in wanted],
        )
        found = step([*tensors, *given.values()]) if wanted else []
        return list(map(dict(zip(wanted, found, strict=True)).get, range(len(sources))))

    def batched(self, dims: Sequence[int | None]) -> tuple["DerivedOp", tuple[int | None, ...]]:
        """Over the first dimension of the tensors that have a dim. Also the results' dims."""
        batched = tuple(i for i, dim in enumerate(dims) if dim is not None)
        shared = tuple(i for i, each in enumerate(self.reads or ()) if each.isdisjoint(batched))
        step = replace(self, derived=self.derived.vmap(batched, shared))
        return step, tuple(None if i in shared else 0 for i in range(len(self.buffer_shapes[1])))

    def computed(self, tensors: Sequence[Tensor]) -> Tensors:
        if (known := self.known) is not None:
            # They will hold this step through their `grad_fn`.
            self.known = None
            return known
        tensors = [x.to_dense() if x.is_sparse else x for x in tensors]
        compute_waiting()
        homes = (views.read(x).sharding for x in tensors if type(x) is DeviceTensor)
        home = self.home or next(map(boundary.replicated, homes), None)
        with boundary.own_settings():
            arrays = list(map(_array, tensors, self.buffer_shapes[0]))
            boundary.await_writes(tensors)
            with naming_buffers(("an operand", x) for x in arrays):
                # A plain tensor is read where it lies, and may be written to once this returns.
                results, notes = jax.block_until_ready(self.derived.run(self.fixed, arrays))
            pairs = zip(self.specs(notes), results, strict=True)
            return [spec.tensor(_split_as(spec, x), home) if spec else None for spec, x in pairs]

    def _beside(self, position: int, given: Sequence[int], count: int) -> frozenset[int]:
        """What one tensor's gradient changes with: some cotangents, and some of the tensors."""
        sources = self.sources()
        through = {count + i: sources[x] for i, x in enumerate(given) if position in sources[x]}
        others = frozenset().union(*through.values())
        if self.curved is not None:
            others = others & self.curved if position in self.curved else frozenset()
        return others.union(through)

    def _then(
        self,
        derived: Derived,
        buffer_shapes: tuple[Sequence[BufferShape], Sequence[BufferShape]],
        specs: Sequence[TensorSpec | None],
        sources: Sources,
    ) -> "DerivedOp":
        own: Any = {
            "buffer_shapes": buffer_shapes,
            "specs": partial(_if_passed, self.checks, specs),
        }
        own["sources"] = lambda: sources
        return replace(self, derived=derived, curved=None, reads=None, **own)


def statuses(notes: Notes) -> list[list[int]]:
    """One for each example, if there are checks."""
    if notes.status is None:
        return []
    return boundary.download(notes.status).reshape(-1, STATUS_LENGTH).tolist()


def _if_passed(
    checks: Sequence[Check], specs: Sequence[TensorSpec | None], notes: Notes
) -> Sequence[TensorSpec | None]:
    """A backward pass that is written by hand may have checks."""
    for number, *observed in statuses(notes):
        if number:
            raise checks[number - 1].failure.exception(observed)
    return specs


def _gradient_spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec.of_gradient(
        tensor, views.read(tensor) if type(tensor) is DeviceTensor else None
    )


def _split_as(spec: TensorSpec, array: jax.Array) -> jax.Array:
    return jax.device_put(array, spec.sharding) if spec.is_split_like(array) else array


def _array(tensor: Tensor, buffer_shape: BufferShape) -> np.ndarray | jax.Array:
    buffer_shape = (*tensor.shape[: tensor.ndim - len(buffer_shape)], *buffer_shape)
    if type(tensor) is DeviceTensor:
        return views.read(tensor, buffer_shape).array()
    # NumPy's view would pin a weight's storage, and each later call would then have to copy it.
    shared = boundary.share(tensor) if buffer_shape == tensor.shape else None
    return boundary.to_argument(tensor, buffer_shape) if shared is None else shared


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(step: DerivedOp, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(step.computed(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.step, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        moving = [i for i, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        if is_forward_mode():
            ctx.save_for_forward(*tensors)
            ctx.specs = [None if x is None else TensorSpec.of(x) for x in output]
            moving = list(range(len(tensors)))
        pairs = zip(output, ctx.step.sources(), strict=True)
        ctx.mark_non_differentiable(
            *(x for x, sources in pairs if x is not None and sources.isdisjoint(moving))
        )

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.step.gradients(ctx.saved_tensors, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *changes: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(ctx.step.tangents(ctx.saved_tensors, changes, ctx.specs))

    @staticmethod
    def vmap(info: object, in_dims: Sequence[int | None], step: DerivedOp, *tensors: Tensor) -> Any:
        batched, dims = step.batched(in_dims[1:])
        pairs = zip(tensors, in_dims[1:], strict=True)
        return tuple(batched([x if dim is None else x.movedim(dim, 0) for x, dim in pairs])), dims
