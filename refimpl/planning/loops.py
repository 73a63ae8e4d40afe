"""Turns a region into one node, which holds its body."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from refimpl.lowerings.reductions import EXTREMES
from refimpl.planning.backward_passes import body_in_loop
from refimpl.planning.nodes import (
    Builder,
    changed,
    erase_unread,
    is_aten,
    is_inexact,
    is_random,
    items_of,
    kept_shape,
    onwards,
    tensor_of,
    tensor_operands,
    wide,
)
from refimpl.planning.regions import Region
from refimpl.planning.rows import RowDim, dropped_dims
from refimpl.planning.schedules import Schedule
from refimpl.planning.sinks import Sinks
from refimpl.planning.symbols import Shaped, tensors_of, traced_values
from refimpl.tracing.recording.backward_op import custom_backward

aten = torch.ops.aten


class End(NamedTuple):
    """How the body's next results, for one tile each, give the loop's.

    rows    one result, joined along `place`
    whole   one result of a bucket, as it is
    sum     one result, added up, and added to the operand `onto`, for which the body gets zeros
    mean    one result, weighted by the tile's share of the rows
    amax, amin, max, min
            the extreme, and how many elements tie for it. With `gives_ties` the loop gives both
    argmax, argmin
            the extreme, and its position along `place`. The loop gives both
    """

    kind: str
    place: RowDim | None = None
    onto: int | None = None
    gives_ties: bool = False


@dataclass
class Loop:
    """The loop's results are those of its `ends`, and then the `relayed` operands, unchanged.

    If later nodes read a relayed operand and not the original, their gradients share one buffer.
    """

    rows: sympy.Basic
    body: Graph
    ends: list[End]
    # For each operand, where a tile's rows are cut from it. A bucket cuts them too, or XLA would
    # hoist its gathers out of its loop, and so run those of every bucket.
    cuts: list[RowDim | None]
    relayed: list[int]
    is_random: bool
    # What the body calls the number of a tile's live rows.
    tile: sympy.Symbol
    schedule: Schedule
    on_tpu: Schedule

    def __repr__(self) -> str:
        way, kinds = (
            "buckets" if self.schedule.mixes is None else "tiles",
            [x.kind for x in self.ends],
        )
        return f"<{self.rows} in {way} of {list(self.schedule.tile_sizes)}: {', '.join(kinds)}>"


def extract(region: Region, sinks: Sinks, schedule: Schedule, on_tpu: Schedule) -> Loop:
    """Replaces the region's members with a `loop` node."""
    return _Extraction(region, sinks).replace(schedule, on_tpu)


class _Extraction:
    def __init__(self, region: Region, sinks: Sinks) -> None:
        self._region, self._rows = region, region.rows
        members = set(region.members)
        for node, role in region.sinks.items():
            if role in ("add", "write"):
                members.update(sinks.as_addition(node, role, region.rows))
        self._graph = next(iter(members)).graph
        self._members = [node for node in self._graph.nodes if node in members]
        self._body = Graph()
        self._output = self._body.output([])
        self._copies: dict[Node, Node] = {}
        self._operands: list[Node] = []
        self._cuts: list[RowDim | None] = []
        self._ends: list[End] = []
        self._results: list[Node] = []
        # For each of the loop's results, the node that it stands for, and its traced value.
        self._gives: list[tuple[Node | None, Shaped]] = []

    def replace(self, *schedules: Schedule) -> Loop:
        region = self._region
        for node in self._members:
            if node not in region.sinks:
                self._copies[node] = self._copy(node)
            elif node.target is not operator.getitem:
                self._sink(node, region.sinks[node])
        for node in region.outputs:
            if node not in region.sinks:
                place = self._rows.place(tensor_of(node)) if region.tiled else None
                self._end(End("rows" if place else "whole", place), node, self._copies[node])
        self._output.args = (self._results,)

        last = [node for node in self._members if node.target is not operator.getitem][-1]
        later = set(onwards(last.next)).difference(self._members)
        gathered = {node.args[0] for node in self._members if region.is_gather(node)}
        relayed = [
            position
            for position, x in enumerate(self._operands)
            if x in gathered and is_inexact(tensor_of(x)) and not later.isdisjoint(x.users)
        ]
        draws = any(map(is_random, self._members))
        size, tile = self._rows.size, self._name_tile()
        loop = Loop(size, self._body, self._ends, self._cuts, relayed, draws, tile, *schedules)
        self._insert(loop, last, later)
        return loop

    def _name_tile(self) -> sympy.Symbol:
        """A sum of sizes gets a name, so that its terms keep their values inside the loop."""
        size = self._rows.size
        if size.is_Symbol:
            return size
        tile = sympy.Symbol(f"tile of {size}", integer=True, nonnegative=True)

        def renamed(x: Shaped) -> Shaped:
            return Shaped(tuple(tile if each == size else each for each in x.shape), x.dtype)

        for node in self._body.nodes:
            node.meta["val"] = changed(node.meta.get("val"), renamed)
        return tile

    def _insert(self, loop: Loop, last: Node, later: set[Node]) -> None:
        place, relayed = last.next, [self._operands[position] for position in loop.relayed]
        values = [value for _, value in self._gives] + list(map(tensor_of, relayed))
        way = self._placement()
        node = Builder(place, last, placement=way).add(values, "loop", loop, self._operands)
        waiting = set()
        for index, (old, _) in enumerate(self._gives):
            if old is not None:
                build = Builder(place, old, placement=way)
                item = Builder(place, old, placement=way, leaves_loop=True).item(node, index)
                new = build.cast(item, tensor_of(old).dtype)
                old.replace_all_uses_with(new, lambda user: user not in self._region.members)
                waiting.add(new)
        for index, old in enumerate(relayed, len(self._gives)):
            old.replace_all_uses_with(Builder(place, old).item(node, index), later.__contains__)
        members = set(self._members)
        for each in list(onwards(self._members[0])):
            if each is node:
                break
            if each not in members and not waiting.isdisjoint(each.all_input_nodes):
                waiting.add(each)
                place.prepend(each)
        erase_unread(self._members)

    def _placement(self) -> str:
        return "in a live-tile loop" if self._region.tiled else "in size buckets"

    def _copy(self, node: Node, *given: Node) -> Node:
        """The node in the body. `given` replace its first arguments."""
        args, kwargs = map_arg((node.args[len(given) :], node.kwargs), self._inside)
        build = Builder(self._output, node, placement=self._placement())
        made = build.add(node.meta["val"], node.target, *given, *args, **kwargs)
        made.name = node.name
        if node.target is custom_backward:
            made.meta["body"] = body_in_loop(node)
        return made

    def _inside(self, node: Node) -> Node:
        if node not in self._copies:
            # In `x[keep] / len(x[keep])` the size is that of the whole, not of the tile.
            self._copies[node] = self._operand(node, node.meta["val"] if tensors_of(node) else None)
        return self._copies[node]

    def _operand(self, node: Node, value: Shaped | None) -> Node:
        with self._body.inserting_before(self._output):
            made = self._body.placeholder(node.name)
        made.meta = {
            "val": value,
            "capacities": node.meta["capacities"],
            "traced": node.meta["traced"],
        }
        self._operands.append(node)
        self._cuts.append(self._rows.place(value) if value else None)
        return made

    def _end(self, end: End, node: Node | None, *results: Node) -> None:
        self._ends.append(end)
        self._results += results
        self._gives.append((node, tensor_of(results[0])))

    def _sink(self, node: Node, role: str) -> None:
        if role in EXTREMES:
            return self._extreme(node, role)
        if node.target is custom_backward:
            zeros = self._copy(node)
            for item, index in items_of(node).items():
                self._end(End("sum"), item, Builder(self._output, zeros).item(zeros, index))
            return None
        x = tensor_of(node)
        summed = Shaped(x.shape, _summable(x.dtype, repeats=not node.meta.get("distinct")))
        if role in ("sum", "mean"):
            partial = self._copy(node)
            if is_inexact(x):
                partial.meta["val"] = summed
            partial = Builder(self._output, partial).cast(partial, summed.dtype)
            return self._end(End(role), node, partial)
        base = tensor_operands(node)[0]
        zeros, onto = self._operand(base, summed), len(self._operands) - 1
        partial = self._copy(node, zeros)
        partial.meta |= {"val": summed, "scatters_onto_0": True, "stays": True}
        build = Builder(partial)
        values = tensor_operands(partial)[-1]
        if x.dtype == torch.bool:
            partial.replace_input_with(values, build.cast(values, summed.dtype))
        self._end(End("sum", onto=onto), node, partial)

    def _extreme(self, node: Node, role: str) -> None:
        partial = self._copy(node)
        build, source = Builder(self._output, partial), tensor_operands(partial)[0]
        if len(traced_values(node)) == 2:
            parts = {index: item for item, index in items_of(node).items()}
            found = build.item(partial, 0), build.item(partial, 1)
            place = self._rows.place(tensor_of(source))
            self._end(End(f"arg{role}", place), parts.get(0), *found)
            return self._gives.append((parts.get(1), tensor_of(found[1])))
        result, x = tensor_of(node), tensor_of(source)
        if not (is_aten(node) and is_inexact(result)):
            ties = build.op(result.shape, torch.int32, aten.full.default, result.shape, 1)
        else:
            dims = dropped_dims(node)
            kept = build.view(partial, kept_shape(x, dims))
            tied = build.op(x.shape, torch.bool, aten.eq.Tensor, source, kept)
            nan = build.op(x.shape, torch.bool, aten.ne.Tensor, source, source)
            tied = build.like(tied, aten.logical_or.default, tied, nan)
            count = aten.sum.dim_IntList, tied, dims, result.ndim == x.ndim
            ties = build.op(result.shape, torch.int32, *count, dtype=torch.int32)
        self._end(End(role), node, partial, ties)


def _summable(dtype: torch.dtype, repeats: bool) -> torch.dtype:
    """The dtype in which terms of `dtype` add up, given whether several may meet in one place."""
    if dtype == torch.bool:
        return torch.int32 if repeats else torch.int8
    return wide(dtype) if repeats else dtype
