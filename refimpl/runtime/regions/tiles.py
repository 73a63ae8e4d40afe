"""Runs a region on its live tiles, or in the one bucket that fits. A bucket is one large tile."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from torch.fx import Node

from refimpl.kernels._dispatch import vary_together
from refimpl.lowerings.dtypes import is_inexact
from refimpl.lowerings.selection import coordinates, live_true
from refimpl.padded import Extent, Padded, replaced, resized
from refimpl.runtime import scalars
from refimpl.runtime.frame import Frame
from refimpl.runtime.regions import sinks
from refimpl.runtime.regions.region import Progress, Region
from refimpl.runtime.regions.replay import Replay
from refimpl.runtime.regions.rows import is_random, op_name, tensors_of
from refimpl.runtime.regions.rowwise import is_rowwise
from refimpl.runtime.regions.selections import READS, is_mask
from refimpl.runtime.regions.tile_sum import tile_sum
from refimpl.runtime.symbols import expr_of


class Loop:
    """What the tiles of a region share. `whole` has every value from outside it, at capacity."""

    def __init__(
        self, frame: Frame, progress: Progress, region: Region, live: Extent, capacity: int
    ) -> None:
        self.frame, self.progress, self.region = frame, progress, region
        self.live, self.capacity = jnp.clip(live, 0, capacity).astype(jnp.int32), capacity
        self.members = set(region.members)
        self.whole = Replay(frame, region.rows, live, capacity, self._find)
        self.key = frame.draw_key() if any(map(is_random, region.members)) else None
        self.columns: dict[Node, list[Padded]] = {}
        self.buffers: dict[Node, Any] = {}
        self._fetch_inputs()

    def run(
        self, rooms: Sequence[int], counts: jax.Array, saving: Sequence[int]
    ) -> dict[Node, Padded]:
        """Runs `counts[i]` tiles of `rooms[i]` rows each. Gives the outputs and relayed inputs."""
        ends = list(map(self._sink, self.region.outputs))
        spans = counts * np.array(rooms, np.int32)
        firsts = jnp.cumsum(spans) - spans
        overhangs = self.region.rowwise and self.capacity % max(rooms) != 0

        def step(size: int, number: jax.Array) -> list[jax.Array]:
            tile = Tile(self, firsts[size] + number * rooms[size], rooms[size], overhangs)
            tile.replay.compute_all(x for x in self.region.members if x not in self.region.sinks)
            terms = [end.term(tile) for end in ends]
            if rooms[size] == max(rooms):
                self.buffers = tile.replay.walk.buffers
            return terms

        steps = [partial(step, size) for size in range(len(rooms))]
        relayed = {node: self.whole.read(node) for node in self._relayed}
        found = tile_sum(
            steps, counts, [end.initial for end in ends], [x.data for x in relayed.values()], saving
        )
        results = {}
        for node, end, data in zip(self.region.outputs, ends, found, strict=False):
            dtype, _, sizes = self.whole.layout(node, tensors_of(node)[0])
            results[node] = Padded(end.finish(data).astype(dtype), sizes)
        for (node, x), data in zip(relayed.items(), found[len(ends) :], strict=True):
            results[node] = Padded(data, x.sizes)
        return results

    def _find(self, whole: Replay, node: Node) -> Any:
        if node in self.progress.done:
            return self.frame._read(node)
        if node in self.progress.results:
            return self.progress.results[node]
        if node.target in scalars.SIZE_READERS:
            return whole.sizes.value(expr_of(node.meta["val"]))
        return whole.compute(node)

    def _fetch_inputs(self) -> None:
        """Whatever comes from outside is computed here, as a step must leave nothing behind."""
        members, selections = self.region.members, self.progress.selections
        inputs = {
            x: None for node in members for x in node.all_input_nodes if x not in self.members
        }
        values = {node: self.whole.read(node) for node in inputs}
        for node in members:
            if self.selects(node) and (mask := selections.of(node).mask) not in self.columns:  # type: ignore[union-attr]
                chosen = live_true(self.whole.read(mask))
                self.columns[mask] = coordinates(chosen, self.capacity, self.live)
        # Under shard_map, a replicated weight's gradient must be summed after the loop, and not in
        # it, where each shard takes a different number of steps.
        tensors = {node: x for node, x in values.items() if isinstance(x, Padded)}
        self.live, varied = vary_together((self.live, [x.data for x in tensors.values()]))
        gathered = {node.args[0] for node in members if op_name(node) in READS}
        self._relayed = []
        for (node, x), data in zip(tensors.items(), varied, strict=True):
            self.whole.give(node, Padded(data, x.sizes))
            shared = node in gathered and len(node.users) > 1 and node in self.progress.done
            if shared and data is x.data and is_inexact(x.dtype):
                self._relayed.append(node)

    def selects(self, node: Node) -> bool:
        """Whether a member reads or writes the rows by a mask."""
        selections, rows = self.progress.selections, self.region.rows
        if selections.of(node) is None:
            return False
        if op_name(node) in READS:
            return is_rowwise(node, rows, selections) and any(map(is_mask, node.args[1]))  # type: ignore[arg-type]
        return node in self.region.sinks and any(map(is_mask, node.args[1]))  # type: ignore[arg-type]

    def _sink(self, node: Node) -> sinks.Sink:
        selections, rows = self.progress.selections, self.region.rows
        if node not in self.region.sinks:
            dtype, shape, _ = self.whole.layout(node, tensors_of(node)[0])
            initial = sinks.nothing(shape, sinks.summable(dtype, repeats=False))
            return sinks.Sink(initial, lambda tile: tile.spread(node, initial))
        if not sinks.is_scatter(node, rows, selections):
            return sinks.total(node, self.whole, rows)
        selection = selections.of(node) if self.selects(node) else None
        columns = self.columns[selection.mask] if selection else None
        return sinks.scatter(node, self.whole, selections, columns, self.members)


class Tile:
    """The `room` rows from `start` on, of which `live` are live."""

    def __init__(self, loop: Loop, start: jax.Array, room: int, overhangs: bool) -> None:
        self._loop, self._start, self._overhangs = loop, start, overhangs
        self.room, self.live = room, jnp.clip(loop.live - start, 0, room)
        key = None if loop.key is None else jax.random.fold_in(loop.key, start)
        self.replay = Replay(loop.frame, loop.region.rows, self.live, room, self._find, key)
        self.replay.scalars = loop.whole

    def cut(self, data: jax.Array, dim: int, factor: int) -> jax.Array:
        """This tile's part of a whole buffer."""
        start, length = self._start * factor, self.room * factor
        is_whole = length == data.shape[dim]
        if self._overhangs or is_whole or data.shape[dim] < self._loop.capacity * factor:
            # XLA would move a slice that overhangs back inside the buffer. It would see that a
            # whole one is the same at every step, and hoist its users out of a loop of no steps.
            return data.at[self._entries(data.ndim, dim, factor)].get(mode="fill", fill_value=0)
        return lax.dynamic_slice_in_dim(data, start, length, dim, allow_negative_indices=False)

    def spread(self, node: Node, like: jax.Array) -> jax.Array:
        """A whole buffer that holds this tile's part of a member, and zeros."""
        data, shape = self.replay.read(node).data.astype(like.dtype), like.shape
        place = self._loop.region.rows.place_in(node)
        if place is None or not self._loop.region.rowwise:
            return resized(data, shape)
        zeros, (dim, factor) = jnp.zeros(shape, data.dtype), place
        if self._overhangs:
            return zeros.at[self._entries(data.ndim, dim, factor)].add(data, mode="drop")
        start = self._start * factor
        return lax.dynamic_update_slice_in_dim(
            zeros, data, start, dim, allow_negative_indices=False
        )

    def _entries(self, rank: int, dim: int, factor: int) -> tuple[Any, ...]:
        entries = self._start * factor + jnp.arange(self.room * factor, dtype=jnp.int32)
        return replaced([slice(None)] * rank, dim, entries)

    def _find(self, replay: Replay, node: Node) -> Any:
        loop = self._loop
        if node not in loop.members:
            return self._input(node)
        if not loop.selects(node):
            return replay.compute(node)
        mask, dim = loop.progress.selections.of(node)  # type: ignore[misc]
        columns = [Padded(self.cut(x.data, 0, 1), [self.live]) for x in loop.columns[mask]]
        return replay.compute_on(node, replay.read(node.all_input_nodes[0]), [None] * dim + columns)

    def _input(self, node: Node) -> Any:
        x, region = self._loop.whole.read(node), self._loop.region
        if not isinstance(x, Padded) or not region.rows.shape(node):
            return x
        _, shape, sizes = self.replay.layout(node, tensors_of(node)[0])
        place = region.rows.place_in(node) if region.rowwise else None
        return Padded(resized(self.cut(x.data, *place) if place else x.data, shape), sizes)
