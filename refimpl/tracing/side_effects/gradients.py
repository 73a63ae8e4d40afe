"""Makes inputs of the `.grad`s that a call finds, and results of those that it leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import SymBool, Tensor

from refimpl.tracing.calls.optimisers import as_tensor
from refimpl.tracing.inputs import Inputs
from refimpl.tracing.recording.held_gradients import Gradient
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.objects import Packer, Parts
from refimpl.tracing.state.heap import Found
from refimpl.tracing.state.usage import StateUsage


def is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.layout is torch.strided


class Gradients:
    """Those of the `leaves`. Each that is there or is uncertain is an input, in the leaves' order.

    One more input then tells which of the uncertain ones are there, if any is uncertain.
    """

    def __init__(
        self, recorder: Recorder, inputs: Inputs, usage: StateUsage, leaves: Sequence[Found]
    ) -> None:
        self._recorder, self._held, self._leaves = recorder, recorder.aliases.gradients, leaves
        self._uncertain = [found for found in leaves if found.name in usage.uncertain]
        self._inputs = {}
        for found in leaves:
            gradient = found.value.grad
            if gradient is None and found.name in usage.uncertain:
                gradient = torch.empty_like(found.value, requires_grad=False)
            if is_dense(gradient):
                self._inputs[found] = inputs.add(f"{found.name}.grad", gradient)
        self._sparse = {x for x in leaves if x.value.grad is not None and x not in self._inputs}
        if self._uncertain:
            flags = torch.tensor([x.value.grad is not None for x in self._uncertain], device="cpu")
            self._flags = inputs.add("has_grad", flags)

    def begin(self) -> None:
        flags = {x: self._flags.value[i].item() for i, x in enumerate(self._uncertain)}
        for found in self._leaves:
            if found not in self._sparse:
                value = self._inputs[found].value if found in self._inputs else None
                self._held.put(found.value, value, flags.get(found, True))
        self._first = dict(self._held.by_leaf)

    def changed(self) -> dict[Found, Gradient]:
        now = {x: self._held.by_leaf.get(id(x.value)) for x in self._leaves}
        return {
            found: self._settled(gradient)
            for found, gradient in now.items()
            if gradient is not None and not _is_same(gradient, self._first.get(id(found.value)))
        }

    def _settled(self, gradient: Gradient) -> Gradient:
        """On a path that has asked, it is known whether the gradient is there."""
        leaf, value, is_there = gradient
        if isinstance(is_there, SymBool):
            known = self._recorder.sizes.static_value(is_there.node.expr)
            if known is not None:
                return Gradient(leaf, value if known is sympy.true else None)
        return gradient


def _is_same(gradient: Gradient, first: Gradient | None) -> bool:
    return (
        first is not None and gradient.value is first.value and gradient.is_there is first.is_there
    )


def with_gradients(packed: object, gradients: Sequence[Gradient], packer: Packer) -> Parts:
    """Stands for `packed`, and sets the `gradients` as it is put together."""
    asked = [x.is_there if isinstance(x.is_there, SymBool) else None for x in gradients]
    flags = {flag.node.expr: flag for flag in asked if flag is not None}
    places = {expr: place for place, expr in enumerate(flags)}
    conditions = [None if flag is None else places[flag.node.expr] for flag in asked]
    pairs = [(packer.pack(x.leaf), packer.pack(x.value)) for x in gradients]
    stacked = torch.stack(list(map(as_tensor, flags.values()))) if flags else None
    return Parts([packed, pairs, stacked], _SetGradients(tuple(conditions)))


@dataclass(frozen=True)
class _SetGradients:
    """For each gradient, `conditions` has the place of the flag that says if it is there."""

    conditions: tuple[int | None, ...]

    def __call__(self, values: Any) -> object:
        outputs, pairs, stacked = values
        flags = [] if stacked is None else stacked.tolist()
        for (leaf, value), condition in zip(pairs, self.conditions, strict=True):
            leaf.grad = value if condition is None or flags[condition] else None
        return outputs
