"""PyTorch's higher-order ops as JAX control flow. A body returns its status with its results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.fx import GraphModule, Node

from refimpl.lowerings.dtypes import is_inexact
from refimpl.padded import Extent, GraphValue, Padded, filled, is_static, replaced, resized
from refimpl.runtime.carries import Carry
from refimpl.runtime.checks import Check, first_failure, passed
from refimpl.runtime.frame import GRAPH_OPS, Frame
from refimpl.runtime.while_loop import differentiable_while, staged

higher_order = torch.ops.higher_order

_Results = TypeVar("_Results")
_Buffers = list[jax.Array]
# A while loop's buffers, their sizes, the status so far, and the number of steps.
_State = tuple[_Buffers, _Buffers, jax.Array, jax.Array]
# A scan's step gives its state, and then what it emits and its status.
_Stepped = tuple[_Buffers, tuple[_Buffers, jax.Array]]
# An associative scan's buffers, their status, and whether they are live.
_Element = tuple[_Buffers, jax.Array, jax.Array]


def _fold(key: jax.Array | None, step: jax.Array) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, step)


def _truth(predicate: GraphValue) -> jax.Array:
    return jnp.asarray(predicate.data if isinstance(predicate, Padded) else predicate).any()


def _buffers(values: Sequence[GraphValue]) -> list[jax.Array]:
    return [x.data if isinstance(x, Padded) else jnp.asarray(x, _scalar_dtype(x)) for x in values]


def _scalar_dtype(scalar: object) -> type:
    return {"b": bool, "f": float}.get(jnp.result_type(scalar).kind, int)


def _like(buffers: Sequence[jax.Array], models: Sequence[GraphValue]) -> list[GraphValue]:
    """Buffers with the extents of `models`: a scan's state keeps its sizes from step to step."""
    return [
        Padded(resized(data, model.shape), model.sizes) if isinstance(model, Padded) else data
        for data, model in zip(buffers, models, strict=True)
    ]


def _first_slice(x: Padded) -> Padded:
    return Padded(jnp.zeros(x.shape[1:], x.dtype), x.sizes[1:])


def joined(branches: Sequence[Callable[[], _Results]], index: jax.Array) -> _Results:
    """`lax.switch` over branches whose `Padded` results may differ in capacity and in size."""

    def is_padded(x: object) -> bool:
        return isinstance(x, Padded)

    def widen(own: Any, *all_of: Any) -> GraphValue:
        if not is_padded(own):
            return None if own is None else _buffers([own])[0]
        shape = [max(capacities) for capacities in zip(*(x.shape for x in all_of), strict=True)]
        sizes = [
            size if all(is_static(x.sizes[dim]) and x.shape[dim] == capacity for x in all_of)
            else jnp.asarray(size, int)
            for dim, (size, capacity) in enumerate(zip(own.sizes, shape, strict=True))
        ]  # fmt: skip
        return Padded(resized(own.data, shape), sizes)

    runs, layouts = zip(*(staged(branch) for branch in branches), strict=True)
    widened = [
        lambda run=run: jax.tree.map(widen, run(), *layouts, is_leaf=is_padded) for run in runs
    ]
    return lax.switch(index, widened)


def cond(
    frame: Frame,
    node: Node,
    predicate: GraphValue,
    if_true: GraphModule,
    if_false: GraphModule,
    operands: Sequence[GraphValue],
) -> list[GraphValue]:
    key = frame.draw_key()
    branches = [
        lambda body=body: frame.run_inner(body, operands, key) for body in (if_false, if_true)
    ]
    if isinstance(predicate, bool):
        results, status = branches[predicate]()
    else:
        results, status = joined(branches, _truth(predicate).astype(jnp.int32))
    frame.checks.include(status)
    return results


def while_loop(
    frame: Frame,
    node: Node,
    condition: GraphModule,
    body: GraphModule,
    initial: Sequence[GraphValue],
    extra: Sequence[GraphValue],
) -> list[GraphValue]:
    key, carry = frame.draw_key(), Carry(frame, node, body, initial, extra)

    def tested(
        results: Sequence[GraphValue], status: jax.Array, count: jax.Array
    ) -> tuple[jax.Array, _State]:
        sizes, outgrown = carry.sizes(results)
        values = carry.values(_buffers(results), sizes)
        (go_on,), own = frame.run_inner(condition, [*values, *extra], _fold(key, 2 * count))
        status = first_failure([status, *outgrown, own])
        # After a failed check the state means nothing, and the loop might never end.
        return _truth(go_on) & (status[0] == 0), (_buffers(values), sizes, status, count)

    def step(state: _State) -> tuple[jax.Array, _State]:
        buffers, sizes, _, count = state
        operands = [*carry.values(buffers, sizes), *extra]
        return tested(*frame.run_inner(body, operands, _fold(key, 2 * count + 1)), count + 1)

    start = tested(initial, passed(), jnp.zeros((), jnp.int32))
    buffers, sizes, status, _ = differentiable_while(step, *start)
    frame.checks.include(status)
    return carry.values(buffers, sizes)


def scan(
    frame: Frame,
    node: Node,
    body: GraphModule,
    initial: Sequence[GraphValue],
    sequences: Sequence[Padded],
    extra: Sequence[GraphValue],
) -> list[GraphValue]:
    key, carried = frame.draw_key(), len(initial)
    length: Extent = sequences[0].sizes[0]
    capacity = min(x.shape[0] for x in sequences)
    slices = [_first_slice(x) for x in sequences]

    def step(buffers: _Buffers, items: _Buffers, count: jax.Array) -> _Stepped:
        operands = [*_like(buffers, initial), *_like(items, slices), *extra]
        results, status = frame.run_inner(body, operands, _fold(key, count))
        state = _buffers(_like(_buffers(results[:carried]), initial))
        return state, (_buffers(results[carried:]), status)

    run, (_, emitted) = staged(step, _buffers(initial), _buffers(slices), jnp.zeros((), jnp.int32))

    def live_step(buffers: _Buffers, inputs: tuple[_Buffers, jax.Array]) -> _Stepped:
        items, count = inputs
        if is_static(length):
            return run(buffers, items, count)
        nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), emitted)
        return lax.cond(
            count < length, lambda: run(buffers, items, count), lambda: (buffers, nothing)
        )

    inputs = [x.data[:capacity] for x in sequences], jnp.arange(capacity, dtype=jnp.int32)
    # Or each step up to the capacity would keep residuals, with a copy of the weights.
    each_step: Callable[..., Any] = (
        live_step if is_static(length) else jax.checkpoint(live_step, prevent_cse=False)
    )
    buffers, (stacked, statuses) = lax.scan(each_step, _buffers(initial), inputs)
    frame.checks.include(first_failure(statuses))
    return [*_like(buffers, initial), *stacked]


def map_(
    frame: Frame,
    node: Node,
    body: GraphModule,
    sequences: Sequence[Padded],
    extra: Sequence[GraphValue],
) -> list[GraphValue]:
    frame.checks.add(sequences[0].sizes[0] > 0, Check(node, "it can't map over a size of 0"))
    return scan(frame, node, body, [], sequences, extra)


def associative_scan(
    frame: Frame,
    node: Node,
    combine: GraphModule,
    sequences: Sequence[Padded],
    extra: Sequence[GraphValue],
) -> list[GraphValue]:
    key, slices = frame.draw_key(), [_first_slice(x) for x in sequences]
    capacity = min(x.shape[0] for x in sequences)

    def combined(left: _Element, right: _Element) -> _Element:
        (first, first_status, _), (second, second_status, live) = left, right
        # A padded element's NaN gradient must not reach the live prefix that it is combined with.
        first = [jnp.where(live, x, 0) if is_inexact(x.dtype) else x for x in first]
        operands = [*_like(first, slices), *_like(second, slices), *extra]
        results, status = frame.run_inner(combine, operands, key)
        status = first_failure([first_status, second_status, jnp.where(live, status, 0)])
        return _buffers(_like(_buffers(results), slices)), status, live

    elements = (
        [resized(filled(x, 1, [0]).data, replaced(x.shape, 0, capacity)) for x in sequences],
        jnp.tile(passed(), (capacity, 1)),
        jnp.arange(capacity) < sequences[0].sizes[0],
    )
    results, statuses, _ = lax.associative_scan(jax.vmap(combined), elements)
    frame.checks.include(first_failure(statuses))
    return list(results)


GRAPH_OPS.update(
    {
        higher_order.cond: cond,
        higher_order.while_loop: while_loop,
        higher_order.scan: scan,
        higher_order.map_impl: map_,
        higher_order.associative_scan: associative_scan,
    }
)
