"""Runs a `loop` node on its live tiles, or in the one bucket that fits, which is a large tile."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from torch.fx import Node

from refimpl.effects import STATUS_LENGTH
from refimpl.kernels._dispatch import vary_together
from refimpl.lowerings.call import Layout
from refimpl.lowerings.dtypes import cast, highest, is_inexact, lowest
from refimpl.lowerings.reductions import extreme, extreme_position
from refimpl.padded import GraphValue, Padded, expect_padded, filled, positions, replaced, resized
from refimpl.planning.loops import End, Loop
from refimpl.planning.rows import RowDim
from refimpl.planning.schedules import Schedule
from refimpl.planning.symbols import traced_values
from refimpl.runtime.expressions import Interval
from refimpl.runtime.frame import Frame
from refimpl.runtime.tile_sum import StepPlan, sum_traced
from refimpl.tracing.origin import as_traced, checkpoints_of


def loop(frame: Frame, node: Node, plan: Loop, operands: Sequence[GraphValue]) -> list[jax.Array]:
    run = _TileLoop(frame, plan, operands)
    layouts = iter([frame.layout(node, traced) for traced in traced_values(node)])
    ends = [_ENDS[end.kind](run, end, layouts) for end in plan.ends]
    failures = jnp.zeros((run.most_tiles, STATUS_LENGTH), int)

    def step(size: int, number: jax.Array) -> list[jax.Array]:
        tile = _RowTile(run, size, number)
        results, status = tile.compute()
        terms = [term for end in ends for term in end.terms(tile, results)]
        return [
            *terms,
            jnp.zeros_like(failures) if status is None else tile.in_slot(failures, status),
        ]

    checks = len(frame.walk.checks)
    steps = [jax.make_jaxpr(partial(step, i))(run.counts[0]) for i in range(len(run.tile_sizes))]
    initial, counts = [total for end in ends for total in end.initial], run.counts
    may_fail = len(frame.walk.checks) > checks
    if plan.schedule.mixes is not None and (
        may_fail or any(isinstance(x, _MaxOrMin) for x in ends)
    ):
        # With no rows, an empty tile still makes the checks that don't depend on them.
        counts = counts + run.by_platform(run.empty_tile)
    # Under shard_map an operand may have been made to vary, and later nodes want it as it was.
    given = {i: expect_padded(operands[i]).data for i in plan.relayed}
    relays = [i for i in plan.relayed if expect_padded(run.operands[i]).data is given[i]]
    relayed = [given[i] for i in relays]
    totals = iter(sum_traced(steps, counts, initial + [failures] * may_fail, relayed, run.steps))
    results = [result for end in ends for result in end.results(totals, counts.sum())]
    if may_fail:
        frame.checks.include(first_in_program_order(frame, plan, next(totals)))
    return results + [next(totals) if i in relays else given[i] for i in plan.relayed]


def first_in_program_order(frame: Frame, plan: Loop, statuses: jax.Array) -> jax.Array:
    order = {node: i for i, node in enumerate(as_traced(plan.body.output_node().prev).graph.nodes)}
    ranks = [len(order), *(order.get(as_traced(check.node), 0) for check in frame.walk.checks)]
    return statuses[jnp.argmin(jnp.asarray(ranks, jnp.int32)[statuses[:, 0]])]


class _TileLoop:
    """What the tiles of a loop share. It runs `counts[i]` tiles of `tile_sizes[i]` rows each."""

    def __init__(self, frame: Frame, plan: Loop, operands: Sequence[GraphValue]) -> None:
        self.frame, self.plan = frame, plan
        self.key = frame.draw_key() if plan.is_random else None
        self.capacity = capacity = int(frame.sizes.interval(plan.rows).high)
        live = jnp.clip(frame.sizes.value(plan.rows), 0, capacity).astype(jnp.int32)
        # Under shard_map, a replicated weight's gradient must be summed after the loop, and not in
        # it, where each shard takes a different number of steps.
        tensors = {i: x for i, x in enumerate(operands) if isinstance(x, Padded)}
        self.live, varied = vary_together((live, [x.data for x in tensors.values()]))
        self.operands = list(operands)
        for (i, x), data in zip(tensors.items(), varied, strict=True):
            self.operands[i] = Padded(data, x.sizes)
        self.own, self.on_tpu = (_within(x, capacity) for x in (plan.schedule, plan.on_tpu))
        self.tile_sizes = sorted({*self.own.tile_sizes, *self.on_tpu.tile_sizes}, reverse=True)
        self.steps = self._steps()
        self.most_tiles = 1 if plan.schedule.mixes is None else sum(self.steps.most)
        self.overhangs = any(
            not capacity or capacity % x.tile_sizes[0] for x in (self.own, self.on_tpu)
        )
        self.counts = self.by_platform(self._counts)
        spans = self.counts * np.array(self.tile_sizes, np.int32)
        # A run-time `cumsum` is several ops on a CPU, and these are a few numbers.
        earlier = np.tri(len(self.tile_sizes), k=-1, dtype=np.int32)
        self.first_rows, self.first_slots = (
            (earlier * x).sum(1, x.dtype) for x in (spans, self.counts)
        )

    def by_platform(self, function: Callable[[Schedule, jax.Array], jax.Array]) -> jax.Array:
        own, on_tpu = (partial(function, x) for x in (self.own, self.on_tpu))
        if self.own.tile_sizes == self.on_tpu.tile_sizes:
            return own(self.live)
        return lax.platform_dependent(self.live, tpu=on_tpu, default=own)

    def _steps(self) -> StepPlan:
        own, on_tpu = (
            tuple(map(self.tile_sizes.index, x.tile_sizes)) for x in (self.own, self.on_tpu)
        )
        most = tuple(
            max(_most_runs(x, tile_size, self.capacity) for x in (self.own, self.on_tpu))
            for tile_size in self.tile_sizes
        )
        if any(map(checkpoints_of, self.plan.body.nodes)):
            return StepPlan(own, on_tpu, most, is_checkpointed=True)
        return StepPlan(own, on_tpu, most, tuple(map(self.tile_sizes.index, self.own.saving)))

    def empty_tile(self, schedule: Schedule, live: jax.Array) -> jax.Array:
        return ((live == 0) & np.equal(self.tile_sizes, schedule.tile_sizes[-1])).astype(jnp.int32)

    def _counts(self, schedule: Schedule, live: jax.Array) -> jax.Array:
        places, largest = (
            list(map(self.tile_sizes.index, schedule.tile_sizes)),
            schedule.tile_sizes[0],
        )
        if schedule.mixes is None:
            edges = np.zeros((2, len(self.tile_sizes)), np.int32)
            edges[:, places] = [*schedule.tile_sizes[1:], -1], schedule.tile_sizes
            return ((live > edges[0]) & (live <= edges[1])).astype(jnp.int32)
        mixes = np.zeros((len(schedule.mixes), len(self.tile_sizes)), np.int32)
        mixes[:, places], unit = schedule.mixes, math.gcd(*schedule.tile_sizes)
        whole, rest = jnp.divmod(live, largest)
        return jnp.asarray(mixes)[(rest + unit - 1) // unit] + whole * np.equal(
            self.tile_sizes, largest
        )


def _within(schedule: Schedule, capacity: int) -> Schedule:
    """Buckets end at the capacity, which an outer loop may have changed."""
    if schedule.mixes is not None:
        return schedule
    return Schedule(
        (
            max(capacity, 1),
            *(tile_size for tile_size in schedule.tile_sizes[1:] if tile_size < capacity),
        )
    )


def _most_runs(schedule: Schedule, tile_size: int, capacity: int) -> int:
    if schedule.mixes is None or tile_size not in schedule.tile_sizes:
        return int(tile_size in schedule.tile_sizes)
    size = schedule.tile_sizes.index(tile_size)
    return int(schedule.mixes[:, size].max()) if size else max(-(-capacity // tile_size), 1)


class _RowTile:
    """The `tile_size` rows from `start` on, of which `live` are live."""

    def __init__(self, run: _TileLoop, size: int, number: jax.Array) -> None:
        self._run, self.tile_size = run, run.tile_sizes[size]
        self.start = run.first_rows[size] + number * self.tile_size
        self._slot = run.first_slots[size] + number
        self.live = jnp.clip(run.live - self.start, 0, self.tile_size)

    def compute(self) -> tuple[Iterator[Padded], jax.Array | None]:
        """The body's results, and its status if it makes any check."""
        run, plan = self._run, self._run.plan
        sizes = run.frame.sizes.fork(forgetting=frozenset([plan.tile]))
        sizes.bind(plan.tile, self.live, Interval(0, self.tile_size))
        key = None if run.key is None else jax.random.fold_in(run.key, self.start)
        frame = run.frame.inner(key, sizes)
        frame.capacities.inherit(run.frame.capacities)
        frame.capacities.place(plan.tile)
        cleared = {end.onto for end in plan.ends}
        operands = list(run.operands)
        for i, node in enumerate(plan.body.find_nodes(op="placeholder")):
            if isinstance(x := operands[i], Padded):
                dtype, shape, extents = frame.layout(node, node.meta["val"], is_stored=False)
                data = jnp.zeros(shape, dtype) if i in cleared else self._cut(x.data, plan.cuts[i])
                operands[i] = Padded(resized(data, shape), extents)
        # What `explain()` describes is this platform's program.
        frame.is_noted = run.frame.is_noted and self.tile_size == run.own.tile_sizes[0]
        results = frame.run(plan.body, operands)
        return map(expect_padded, results), None if frame.checks.is_empty else frame.checks.status()

    def in_rows(self, like: jax.Array, data: jax.Array, place: RowDim) -> jax.Array:
        """Zeros of the shape of `like`, but for this tile's rows."""
        zeros, (dim, factor) = jnp.zeros(like.shape, like.dtype), place
        data = resized(data.astype(like.dtype), replaced(like.shape, dim, self.tile_size * factor))
        if like.size == 0:
            return zeros
        if self._run.overhangs or like.shape[dim] < self._run.capacity * factor:
            return zeros.at[self._entries(data.ndim, place)].add(data, mode="drop")
        start = self.start * factor
        return lax.dynamic_update_slice_in_dim(
            zeros, data, start, dim, allow_negative_indices=False
        )

    def in_slot(self, like: jax.Array, data: jax.Array) -> jax.Array:
        """Zeros with a row for each tile that may run, but for this tile's."""
        zeros, data = jnp.zeros(like.shape, like.dtype), resized(data, like.shape[1:])
        return lax.dynamic_update_index_in_dim(
            zeros, data.astype(like.dtype), self._slot, 0, allow_negative_indices=False
        )

    def _cut(self, data: jax.Array, place: RowDim | None) -> jax.Array:
        if place is None or data.size == 0:
            return data
        (dim, factor), run = place, self._run
        start, length = self.start * factor, self.tile_size * factor
        if run.overhangs or length == data.shape[dim] or data.shape[dim] < run.capacity * factor:
            # XLA would move a slice that overhangs back inside the buffer. It would see that a
            # whole one is the same at every step, and hoist its users out of a loop of no steps.
            return data.at[self._entries(data.ndim, place)].get(mode="fill", fill_value=0)
        return lax.dynamic_slice_in_dim(data, start, length, dim, allow_negative_indices=False)

    def _entries(self, rank: int, place: RowDim) -> tuple[jax.Array | slice, ...]:
        entries = self.start * place.factor + jnp.arange(
            self.tile_size * place.factor, dtype=jnp.int32
        )
        return replaced([slice(None)] * rank, place.dim, entries)


def _nothing(shape: Sequence[int], dtype: jnp.dtype) -> jax.Array:
    """What addition leaves unchanged. With 0.0, a result of -0.0 would lose its sign."""
    return jnp.full(
        shape, -0.0 if is_inexact(dtype) else 0, jnp.int8 if dtype == jnp.bool_ else dtype
    )


class _Sum:
    """Each kind of `End` is some totals, to which each tile adds a term."""

    def __init__(self, run: _TileLoop, end: End, layouts: Iterator[Layout]) -> None:
        self._run, self._end = run, end
        dtype, shape, self._sizes = next(layouts)
        if end.onto is not None:
            self.initial = [expect_padded(run.operands[end.onto]).data.astype(dtype)]
        elif end.kind in ("sum", "mean"):
            self.initial = [jnp.zeros(shape, dtype)]
        else:
            self.initial = [_nothing(shape, dtype)]

    def terms(self, tile: _RowTile, results: Iterator[Padded]) -> list[jax.Array]:
        data, (like,) = next(results).data, self.initial
        if self._end.place is not None:
            return [tile.in_rows(like, data, self._end.place)]
        data = resized(data.astype(like.dtype), like.shape)
        return [data * cast(tile.live, data.dtype) if self._end.kind == "mean" else data]

    def results(self, totals: Iterator[jax.Array], tiles: jax.Array) -> list[jax.Array]:
        total = next(totals)
        if self._end.onto is not None and is_inexact(total.dtype):
            return [filled(Padded(total, self._sizes), 0).data]
        return [total / cast(self._run.live, total.dtype) if self._end.kind == "mean" else total]


class _MaxOrMin:
    """Keeps each tile's extreme, so that the backward pass needn't find the same value again."""

    def __init__(self, run: _TileLoop, end: End, layouts: Iterator[Layout]) -> None:
        self._end, (self._dtype, shape, _) = end, next(layouts)
        slots = (run.most_tiles, *shape)
        self.initial = [_nothing(slots, self._dtype), jnp.zeros(slots, jnp.int32)]
        if end.place is not None or end.gives_ties:
            next(layouts)

    def terms(self, tile: _RowTile, results: Iterator[Padded]) -> list[jax.Array]:
        value, beside = next(results).data, next(results).data
        if self._end.place is not None:
            beside = beside + tile.start * self._end.place.factor
        return list(map(tile.in_slot, self.initial, (value, beside)))

    def results(self, totals: Iterator[jax.Array], tiles: jax.Array) -> list[jax.Array]:
        values, beside, kind = next(totals).astype(self._dtype), next(totals), self._end.kind
        ran = positions(values.shape, 0) < tiles
        if self._end.place is None:
            # In the padding nothing ties, and a share of no ties would be NaN.
            ties = jnp.where(ran, jnp.maximum(beside, 1), 0)
            found = extreme(kind, values, ran, (0,), ties)[0]
            if not self._end.gives_ties:
                return [found]
            return [found, jnp.where((values == found) | (values != values), ties, 0).sum(0)]
        return best_of(kind, values, beside, ran)


def best_of(kind: str, values: jax.Array, places: jax.Array, counted: jax.Array) -> list[jax.Array]:
    """The first of the best `counted` parts along dimension 0: its value and its place."""
    filler = (lowest if kind == "argmax" else highest)(values.dtype)
    best = extreme_position(kind, jnp.where(counted, values, jnp.asarray(filler, values.dtype)), 0)
    # Where every value equals the filler, the first part that counts has the first of them.
    best = jnp.maximum(best, jnp.argmax(counted, 0, keepdims=True))
    return [jnp.take_along_axis(x, best, 0, mode="clip")[0] for x in (values, places)]


_ENDS: dict[str, Any] = {
    **dict.fromkeys(["rows", "whole", "sum", "mean"], _Sum),
    **dict.fromkeys(["amax", "amin", "max", "min", "argmax", "argmin"], _MaxOrMin),
}
