"""Runs a loop of tiles on a mesh: each shard loops over its own rows, with no collective inside.

The shards' results leave `shard_map` side by side, and ordinary ops then combine them.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from torch.fx import Node

from refimpl.kernels._half import is_half
from refimpl.lowerings.call import Layout
from refimpl.lowerings.dtypes import cast, highest, is_inexact, lowest
from refimpl.lowerings.reductions import extreme
from refimpl.lowerings.selection import coordinates, live_true
from refimpl.padded import Padded, filled, positions, replaced, resized, taken, window
from refimpl.planning.loops import End, Loop
from refimpl.planning.shards import Split
from refimpl.planning.symbols import traced_values
from refimpl.runtime import narrowing, tiles
from refimpl.runtime.expressions import Interval
from refimpl.runtime.frame import Frame, RowAxes


def loop(
    frame: Frame,
    node: Node,
    plan: Loop,
    operands: Sequence[Any],
    split: Split | None = None,
    mask: Padded | None = None,
) -> list[Any]:
    mesh = split and _mesh_with(frame.walk.row_axes, [mask, *operands])
    if not (split and mesh and frame.sizes.interval(plan.rows).high > 0):
        return tiles.loop(frame, node, plan, operands)
    shards = _Shards(frame, split, operands, mask)
    parts, statuses = shards.run(mesh)
    if statuses is not None:
        # A shard with no rows would object to that, as `amax` does.
        statuses = jnp.where(shards.counted[:, None], statuses, 0)
        frame.ledger.include(tiles.first_in_program_order(frame, plan, statuses))
    layouts = (frame.layout(node, traced) for traced in traced_values(node))
    rest = iter(parts)
    results = [x for end in plan.ends for x in shards.combined(end, rest, layouts)]
    relayed = {i: shards.joined(next(rest), i) for i in split.loop.relayed}
    return results + [relayed.get(i, operands[i].data) for i in plan.relayed]


def _mesh_with(axes: RowAxes, operands: Sequence[Any]) -> Any:
    meshes = (jax.typeof(x.data).sharding.mesh for x in operands if isinstance(x, Padded))
    return next((mesh for mesh in meshes if set(axes) <= set(mesh.shape_tuple)), None)


class _Share(NamedTuple):
    """Shard `number` has the `live` rows from `start` on."""

    number: jax.Array
    start: jax.Array
    live: jax.Array


class _Shards:
    """Without a mask, the shards take equal shares of the live rows."""

    def __init__(
        self, frame: Frame, split: Split, operands: Sequence[Any], mask: Padded | None
    ) -> None:
        self._frame, self._split, self._operands = frame, split, operands
        self._key = frame.draw_key() if split.loop.is_random else None
        self._count = count = frame.walk.shards
        capacity = int(frame.sizes.interval(split.loop.rows).high)
        live = jnp.clip(frame.sizes.value(split.loop.rows), 0, capacity).astype(jnp.int32)
        numbers = jnp.arange(count, dtype=jnp.int32)
        if mask is None:
            self._mask, self._room = None, -(-capacity // count)
            most = (live + count - 1) // count
            starts, lives = numbers * most, jnp.clip(live - numbers * most, 0, most)
        else:
            self._mask = self._in_parts(live_true(mask), 0)
            self._room = min(capacity, self._mask.size // count)
            lives = self._mask.reshape(count, -1).sum(1, dtype=jnp.int32)
            starts = (lives * (numbers < numbers[:, None])).sum(1, dtype=jnp.int32)
        self._live, self._shares = live, _Share(numbers, starts, lives)
        # The shards whose extremes and checks count. With no rows at all, those are of no rows.
        self.counted = (lives > 0) | (live == 0)

    def run(self, mesh: Any) -> tuple[list[jax.Array], jax.Array | None]:
        """The results of `Split.loop`, and any status, with a row for each shard."""
        axes, operands = tuple(name for name, _ in self._frame.walk.row_axes), self._operands
        whole = {i: x.data for i, x in enumerate(operands) if isinstance(x, Padded)}
        parts = {i: self._in_parts(whole.pop(i), dim) for i, dim in self._split.parted.items()}
        whole = {i: x for i, x in whole.items() if i not in self._split.columns}
        wide = {i: x.astype(jnp.float32) for i, x in whole.items() if is_half(x.dtype)}
        whole |= {i: lax.stop_gradient(whole[i]) for i in wide}
        own = PartitionSpec(axes)
        along = {i: PartitionSpec(*[None] * dim, axes) for i, dim in self._split.parted.items()}
        # No result is replicated, so there is nothing to check, and Pallas refuses the check.
        return jax.shard_map(
            self._run_narrowed,
            mesh=mesh,
            in_specs=(own, own, along, PartitionSpec(), PartitionSpec()),
            out_specs=own,
            axis_names=set(axes),
            check_vma=False,
        )(self._shares, self._mask, parts, whole, wide)

    def combined(self, end: End, parts: Iterator[Any], layouts: Iterator[Layout]) -> list[Any]:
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
            lives = _per_shard(self._shares.live, data)
            total = _sum(jnp.where(lives > 0, data, 0) * cast(lives, data.dtype))
            return [total / cast(self._live, data.dtype)]
        beside, counted = next(parts), _per_shard(self.counted, data)
        if end.place is None:
            ties = jnp.where(counted, jnp.maximum(beside, 1), 0)
            return [extreme(end.kind, data, ties, (0,))[0]]
        next(layouts)
        beside = beside + _per_shard(self._shares.start, data) * end.place.factor
        find, filler = (jnp.argmax, lowest) if end.kind == "argmax" else (jnp.argmin, highest)
        best = find(jnp.where(counted, data, jnp.asarray(filler(data.dtype), data.dtype)), 0)
        # Where every value equals the filler, the first shard with rows has the first of them.
        best = jnp.maximum(best, jnp.argmax(self.counted))
        return [jnp.take_along_axis(x, best[None], 0, mode="clip")[0] for x in (data, beside)]

    def joined(self, parts: jax.Array, operand: int) -> jax.Array:
        """The whole of a tensor that is cut as `operand` is."""
        whole = _end_to_end(parts, self._split.parted[operand])
        return resized(whole, self._operands[operand].shape)

    def _in_parts(self, data: jax.Array, dim: int) -> jax.Array:
        return resized(data, replaced(data.shape, dim, self._count * self._split.part))

    def _rows(self, parts: jax.Array, end: End, shape: Sequence[int]) -> jax.Array:
        """Closes the gaps between the shards' live rows."""
        assert end.place is not None
        (dim, factor), entries = end.place, positions([shape[end.place.dim]], 0)
        starts = self._shares.start * factor
        owners = (entries >= starts[1:, None]).sum(0, dtype=jnp.int32)
        source = owners * parts.shape[dim + 1] + entries - starts[owners]
        return resized(taken(_end_to_end(parts, dim), dim, source), shape)

    def _run_narrowed(self, *args: Any) -> Any:
        """Narrowing doesn't look into a `shard_map`."""
        traced, shapes = jax.make_jaxpr(partial(self._run_one, *args), return_shape=True)()
        results = [jnp.asarray(x)[None] for x in narrowing.evaluate(traced)]
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _run_one(
        self,
        share: _Share,
        mask: Any,
        parts: dict[int, Any],
        whole: dict[int, Any],
        wide: dict[int, Any],
    ) -> tuple[list[jax.Array], jax.Array | None]:
        outer, split, rows = self._frame, self._split, self._split.loop.rows
        number, start, live = (x[0] for x in share)
        live = jnp.clip(live, 0, self._room)
        sizes = outer.sizes.fork(forgetting=frozenset(rows.free_symbols))
        sizes.bind(rows, live, Interval(0, self._room))
        key = None if self._key is None else jax.random.fold_in(self._key, number)
        frame = outer.inner(key, sizes)
        frame.capacities.inherit(outer.capacities)

        operands, onto = list(self._operands), {end.onto for end in split.loop.ends}
        for i, data in parts.items():
            operands[i] = Padded(data, replaced(operands[i].sizes, split.parted[i], split.part))
        for i, data in whole.items():
            data = _with_gradient_of(wide[i], data) if i in wide else data
            x = Padded(jnp.zeros_like(data) if i in onto else data, operands[i].sizes)
            if place := split.loop.cuts[i]:
                dim, factor = place
                own = window(x.data, dim, start * factor, self._room * factor)
                # Its padding is the next shard's rows, which must get none of its cotangent.
                x = filled(Padded(own, replaced(x.sizes, dim, live * factor)), 0, [dim])
            operands[i] = x
        if mask is not None:
            within, *others = (x.data for x in coordinates(mask, self._room, live))
            columns = [within + number * split.part, *others]
            for i, chosen in split.columns.items():
                data = jnp.stack([columns[each] for each in chosen], 1).astype(int)
                data = data.reshape(self._room, *operands[i].shape[1:])
                operands[i] = Padded(data, replaced(operands[i].sizes, 0, live))
            operands.append(Padded(within.astype(int), (live,)))
        results = tiles.loop(frame, split.node, split.loop, operands)
        return results, None if frame.ledger.is_empty else frame.ledger.status()


@jax.custom_jvp
def _with_gradient_of(wide: jax.Array, half: jax.Array) -> jax.Array:
    """The shards' gradients add up in float32. XLA's CPU back end may abort on a bfloat16 sum."""
    return half


_with_gradient_of.defjvp(lambda given, tangents: (given[1], tangents[0].astype(given[1].dtype)))


def _sum(parts: jax.Array) -> jax.Array:
    return parts.sum(0, dtype=parts.dtype)


def _per_shard(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _end_to_end(parts: jax.Array, dim: int) -> jax.Array:
    count, *shape = parts.shape
    return jnp.moveaxis(parts, 0, dim).reshape(replaced(shape, dim, count * shape[dim]))
