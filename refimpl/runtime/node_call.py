"""The runtime's side of `Call`: what a lowering learns of its node."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NoReturn, Protocol

import jax
import jax.numpy as jnp
import torch
from torch.fx import Node

from refimpl.errors import RefimplError, UnsupportedError
from refimpl.kernels._half import is_half
from refimpl.lowerings.call import Layout, Options
from refimpl.lowerings.dtypes import jax_dtype
from refimpl.padded import Extent, is_static
from refimpl.planning.nodes import arguments
from refimpl.planning.selections import WRITES
from refimpl.planning.symbols import SYMBOLIC, TENSORS, expr_of, traced_values
from refimpl.runtime.capacities import Capacities
from refimpl.runtime.checks import Check, CheckList, located
from refimpl.runtime.sizes import SizeTable
from refimpl.runtime.tile_sum import tile_sum
from refimpl.tracing.origin import as_traced, origin_of

_EXPANSIONS = (torch.ops.aten.expand.default, torch.ops.aten.repeat.default)


class Surroundings(Protocol):
    """What the frame that runs a node offers it."""

    sizes: SizeTable
    checks: CheckList
    capacities: Capacities

    @property
    def options(self) -> Options: ...

    def layout(self, node: Node, traced: torch.Tensor) -> Layout: ...

    def draw_key(self) -> jax.Array | None: ...


def description(value: object) -> Hashable:
    """Of a node's traced value."""
    if isinstance(value, tuple | list):
        return tuple(map(description, value))
    if isinstance(value, TENSORS):
        return value.dtype, description(value.shape)
    if isinstance(value, SYMBOLIC):
        return expr_of(value)
    return repr(value) if isinstance(value, bool | float) else value


def shown_to_lowering(node: Node) -> Hashable:
    """All that a `NodeCall` tells of a node, beyond its arguments and the shapes."""
    traced, call = as_traced(node), node.meta.get("torch_fn", (None, None))
    shown = [traced.target, call[1], node.meta.get("distinct"), node.meta.get("in_range")]
    for operand in traced.all_input_nodes:
        if isinstance(x := operand.meta.get("val"), torch.Tensor):
            shown.append((x.dtype, description([*x.stride(), x.storage_offset()])))
        if operand.target in (*_EXPANSIONS, torch.ops.aten._to_copy.default):
            source = description(operand.all_input_nodes[0].meta["val"])
            shown.append((operand.target, source, operand.meta.get("torch_fn") == call))
    return tuple(shown)


class NodeCall:
    """Whatever this reads from the graph belongs in `shown_to_lowering` too."""

    def __init__(self, frame: Surroundings, node: Node) -> None:
        self._frame, self._node = frame, node
        self.options = frame.options
        for traced in traced_values(node):
            if isinstance(traced, TENSORS) and all(map(is_static, traced.shape)):
                frame.capacities.reject_if_impossible(node, traced)

    @property
    def dtype(self) -> jnp.dtype:
        return jax_dtype(traced_values(self._node)[0].dtype)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.result(0).shape

    @cached_property
    def sizes(self) -> tuple[Extent, ...]:
        return self.result(0).sizes

    def result(self, index: int) -> Layout:
        return self._frame.layout(self._node, traced_values(self._node)[index])

    def capacity(self, size: Extent, at_most: int | None) -> int:
        frame, node = self._frame, self._node
        traced = traced_values(node)[0]
        exprs = [expr_of(each) for each in traced.shape] if isinstance(traced, TENSORS) else []
        new = [dim for dim, expr in enumerate(exprs) if not frame.sizes.knows(expr)]
        if new:
            capacity = frame.capacities.choose(node, exprs[new[0]], size, at_most, new[0])
            shape = [
                capacity if dim in new else frame.sizes.interval(expr).high
                for dim, expr in enumerate(exprs)
            ]
            frame.capacities.reject_if_too_large(node, traced, [int(n) for n in shape])
            return capacity
        # Tracing knows this size already, as it does for a second selection by the same mask.
        known = max(self.shape, default=0)
        return known if at_most is None else min(known, at_most)

    def is_part_of(self, *functions: str) -> bool:
        return origin_of(self._node).op in functions

    def indexes_by_mask(self) -> bool:
        indices = as_traced(self._node).all_input_nodes[1:]
        is_read = self._node.target not in WRITES
        by_mask = is_read and any(x.meta["val"].dtype == torch.bool for x in indices)
        return by_mask or self._node.meta.get("distinct", False)

    def is_expanded(self, argument: str, dim: int) -> bool:
        operand: Any = arguments(as_traced(self._node)).get(argument)
        if getattr(operand, "target", None) not in _EXPANSIONS:
            return False
        source, result = (x.meta["val"] for x in (operand.args[0], operand))
        size = (*[1] * (result.ndim - source.ndim), *source.shape)[dim]
        return is_static(size) and size == 1

    def is_transposed(self, argument: str) -> bool:
        x = arguments(as_traced(self._node))[argument].meta["val"]
        return isinstance(x, torch.Tensor) and is_static(step := x.stride(-2)) and step == 1

    def summed(
        self, steps: Sequence[Callable[[jax.Array], jax.Array]], counts: jax.Array, onto: jax.Array
    ) -> jax.Array:
        return tile_sum([lambda i, step=step: [step(i)] for step in steps], counts, [onto])[0]

    def widened_from(self) -> jnp.dtype | None:
        sources = set()
        for operand in as_traced(self._node).all_input_nodes:
            # A user's own `.float()` asks for float32 gradients too, so that one doesn't count.
            same_call = operand.meta.get("torch_fn") == self._node.meta.get("torch_fn", ())
            if operand.target is not torch.ops.aten._to_copy.default or not same_call:
                return None
            sources.add(jax_dtype(traced_values(operand.all_input_nodes[0])[0].dtype))
        half = sources.pop()
        return half if is_half(half) and not sources and self.dtype == jnp.float32 else None

    def storage(self) -> tuple[list[Extent], Extent]:
        operand = as_traced(self._node).all_input_nodes[0].meta["val"]
        symbolic = *operand.stride(), operand.storage_offset()
        *strides, offset = (self._frame.sizes.value(expr_of(each)) for each in symbolic)
        return strides, offset

    def check(self, ok: jax.Array | bool, message: str, *observed: Extent) -> None:
        self._frame.checks.add(ok, Check(self._node, message), *observed)

    def indexes_in_range(self) -> bool:
        return self._node.meta.get("in_range", False)

    def refuse(self, reason: str, way_out: str = "") -> NoReturn:
        if not way_out:
            reason = f"{origin_of(self._node).place} can't be lowered: {reason}"
            way_out = "Write it with other ops, or give it a lowering with @refimpl.lowers."
        raise UnsupportedError(located(self._node, reason, way_out))

    def key(self) -> jax.Array:
        key = self._frame.draw_key()
        if key is None:
            what = f"{origin_of(self._node).place} draws random numbers"
            way_out = "Pass prng_key=jax.random.key(seed) to apply, or trace the model in eval()."
            raise RefimplError(located(self._node, what, way_out))
        return key
