"""Runs a loop of tiles on a mesh: each shard loops over its own rows, with no collective inside.

The shards' results come out side by side, and ordinary ops then combine them.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import sympy
from jax.sharding import Mesh
from torch.fx import Node

from refimpl.lowerings.call import Layout
from refimpl.lowerings.dtypes import cast, is_inexact
from refimpl.lowerings.reductions import extreme
from refimpl.lowerings.selection import coordinates, live_true
from refimpl.padded import (
    GraphValue,
    Padded,
    expect_padded,
    filled,
    positions,
    replaced,
    resized,
    taken,
    window,
)
from refimpl.planning.loops import End, Loop
from refimpl.planning.shards import Split
from refimpl.planning.symbols import traced_values
from refimpl.runtime import narrowing, tiles
from refimpl.runtime.expressions import Interval
from refimpl.runtime.frame import Frame, RowAxes
from refimpl.runtime.per_shard import MeshAxes, end_to_end, per_shard


def loop(
    frame: Frame,
    node: Node,
    plan: Loop,
    operands: Sequence[GraphValue],
    split: Split | None = None,
    mask: Padded | None = None,
) -> list[jax.Array]:
    mesh = split and _mesh_with(frame.walk.row_axes, [mask, *operands])
    if not (split and mesh and frame.sizes.interval(plan.rows).high > 0):
        return tiles.loop(frame, node, plan, operands)
    shards = _Shards(frame, plan.rows, split, operands, mask)
    parts, statuses = shards.run(mesh)
    if statuses is not None:
        # A shard with no rows would object to that, as `amax` does.
        statuses = jnp.where(shards.counted[:, None], statuses, 0)
        frame.checks.include(tiles.first_in_program_order(frame, plan, statuses))
    layouts = (frame.layout(node, traced) for traced in traced_values(node))
    rest = iter(parts)
    results = [x for end in plan.ends for x in shards.combined(end, rest, layouts)]
    relayed = {i: shards.joined(next(rest), i) for i in split.loop.relayed}
    return results + [relayed.get(i, expect_padded(operands[i]).data) for i in plan.relayed]


def _mesh_with(axes: RowAxes, operands: Sequence[GraphValue]) -> Any:
    meshes = (jax.typeof(x.data).sharding.mesh for x in operands if isinstance(x, Padded))
    return next((mesh for mesh in meshes if set(axes) <= set(mesh.shape_tuple)), None)


class _Share(NamedTuple):
    """Shard `number` has the `live` rows from `start` on."""

    number: jax.Array
    start: jax.Array
    live: jax.Array


class _Shards:
    """Unless the rows stay in parts or come from a mask, the shards take equal shares of them."""

    def __init__(
        self,
        frame: Frame,
        rows: sympy.Basic,
        split: Split,
        operands: Sequence[Any],
        mask: Padded | None,
    ) -> None:
        self._frame, self._split, self._operands = frame, split, operands
        self._key = frame.draw_key() if split.loop.is_random else None
        self._count = count = frame.walk.shards
        capacity = int(frame.sizes.interval(rows).high)
        live = jnp.clip(frame.sizes.value(rows), 0, capacity).astype(jnp.int32)
        numbers = jnp.arange(count, dtype=jnp.int32)
        if mask is None:
            self._mask, self._shard_capacity = None, -(-capacity // count)
            most = self._shard_capacity if split.rows_stay else (live + count - 1) // count
            starts, lives = numbers * most, jnp.clip(live - numbers * most, 0, most)
        else:
            self._mask = self._in_parts(live_true(mask), 0, split.part)
            self._shard_capacity = min(capacity, self._mask.size // count)
            lives = self._mask.reshape(count, -1).sum(1, dtype=jnp.int32)
            starts = (lives * (numbers < numbers[:, None])).sum(1, dtype=jnp.int32)
        self._live, self._shares = live, _Share(numbers, starts, lives)
        # The shards whose extremes and checks count. With no rows at all, those are of no rows.
        self.counted = (lives > 0) | (live == 0)

    def run(self, mesh: Mesh) -> tuple[list[jax.Array], jax.Array | None]:
        """The results of `Split.loop`, and any status, with a row for each shard."""
        split, dims, arrays = self._split, [], []
        for i, (x, place) in enumerate(zip(self._operands, split.loop.cuts, strict=False)):
            dim, part = split.parted.get(i), split.part
            if place and split.rows_stay:
                dim, part = place.dim, self._shard_capacity * place.factor
            data = x.data if isinstance(x, Padded) and i not in split.columns else None
            arrays.append(data if dim is None else self._in_parts(x.data, dim, part))
            dims.append(dim)
        over = MeshAxes(mesh, tuple(name for name, _ in self._frame.walk.row_axes))
        return per_shard(self._run_narrowed, over, (0, 0, *dims), self._shares, self._mask, *arrays)

    def combined(
        self, end: End, parts: Iterator[jax.Array], layouts: Iterator[Layout]
    ) -> list[jax.Array]:
        data, (_, shape, sizes) = next(parts), next(layouts)
        if end.kind == "rows":
            # This clears the cotangent's padding, which would otherwise reach a live row.
            return [filled(Padded(self._rows(data, end, shape), sizes), 0).data]
        if end.onto is not None:
            if end.onto in self._split.parted:
                total = self.joined(data, end.onto)
            else:
                total = self._operands[end.onto].data.astype(data.dtype) + _sum(data)
            return [filled(Padded(total, sizes), 0).data if is_inexact(total.dtype) else total]
        if end.kind == "sum":
            return [_sum(data)]
        if end.kind == "mean":
            lives = _broadcastable(self._shares.live, data)
            total = _sum(jnp.where(lives > 0, data, 0) * cast(lives, data.dtype))
            return [total / cast(self._live, data.dtype)]
        beside, counted = next(parts), _broadcastable(self.counted, data)
        if end.place is None:
            return [extreme(end.kind, data, counted, (0,), jnp.maximum(beside, 1))[0]]
        next(layouts)
        beside = beside + _broadcastable(self._shares.start, data) * end.place.factor
        return tiles.best_of(end.kind, data, beside, counted)

    def joined(self, parts: jax.Array, operand: int) -> jax.Array:
        """The whole of a tensor that is cut as `operand` is."""
        whole = end_to_end(parts, self._split.parted[operand])
        return resized(whole, self._operands[operand].shape)

    def _in_parts(self, data: jax.Array, dim: int, part: int) -> jax.Array:
        return resized(data, replaced(data.shape, dim, self._count * part))

    def _rows(self, parts: jax.Array, end: End, shape: Sequence[int]) -> jax.Array:
        """Closes the gaps between the shards' live rows."""
        assert end.place is not None
        (dim, factor), entries = end.place, positions([shape[end.place.dim]], 0)
        if self._split.rows_stay:
            return resized(end_to_end(parts, dim), shape)
        starts = self._shares.start * factor
        owners = (entries >= starts[1:, None]).sum(0, dtype=jnp.int32)
        source = owners * parts.shape[dim + 1] + entries - starts[owners]
        return resized(taken(end_to_end(parts, dim), dim, source), shape)

    def _run_narrowed(self, *args: Any) -> Any:
        """Narrowing doesn't look into `per_shard`."""
        traced, shapes = jax.make_jaxpr(partial(self._run_one, *args), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), narrowing.evaluate(traced))

    def _run_one(
        self, share: _Share, mask: jax.Array | None, *arrays: jax.Array
    ) -> tuple[list[jax.Array], jax.Array | None]:
        outer, split, rows = self._frame, self._split, self._split.loop.tile
        number, start, live = (x[0] for x in share)
        live = jnp.clip(live, 0, self._shard_capacity)
        sizes = outer.sizes.fork(forgetting=frozenset([rows]))
        sizes.bind(rows, live, Interval(0, self._shard_capacity))
        key = None if self._key is None else jax.random.fold_in(self._key, number)
        frame = outer.inner(key, sizes)
        frame.capacities.inherit(outer.capacities)
        frame.capacities.place(rows)

        operands, onto = list(self._operands), {end.onto for end in split.loop.ends}
        for i, data in enumerate(arrays):
            if data is None:
                continue
            extents = operands[i].sizes
            if i in split.parted:
                operands[i] = Padded(data, replaced(extents, split.parted[i], split.part))
            elif place := split.loop.cuts[i]:
                dim, factor = place
                if not split.rows_stay:
                    data = window(data, dim, start * factor, self._shard_capacity * factor)
                # Its padding may be the next shard's rows, which must get none of its cotangent.
                operands[i] = filled(Padded(data, replaced(extents, dim, live * factor)), 0, [dim])
            else:
                operands[i] = Padded(jnp.zeros_like(data) if i in onto else data, extents)
        if mask is not None:
            within, *others = (x.data for x in coordinates(mask, self._shard_capacity, live))
            columns = [within + number * split.part, *others]
            for i, chosen in split.columns.items():
                data = jnp.stack([columns[each] for each in chosen], 1).astype(int)
                data = data.reshape(self._shard_capacity, *operands[i].shape[1:])
                operands[i] = Padded(data, replaced(operands[i].sizes, 0, live))
            operands.append(Padded(within.astype(int), (live,)))
        results = tiles.loop(frame, split.node, split.loop, operands)
        return results, None if frame.checks.is_empty else frame.checks.status()


def _sum(parts: jax.Array) -> jax.Array:
    return parts.sum(0, dtype=parts.dtype)


def _broadcastable(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))
