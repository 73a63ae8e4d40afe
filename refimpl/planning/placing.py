"""Decides which regions run in loops or in buckets, and at what sizes."""

from collections import defaultdict
from collections.abc import Set
from typing import Any

import sympy
from torch.fx import Graph, Node

from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning import work
from refimpl.planning.loops import extract
from refimpl.planning.regions import Region
from refimpl.planning.rows import Rows
from refimpl.planning.selections import Selections
from refimpl.planning.sinks import Sinks
from refimpl.planning.survey import Survey, room
from refimpl.planning.symbols import run_time_sizes, without_factor

# With more regions than this in a graph, each gets fewer sizes of tile to compile.
_MANY_REGIONS = 8


def place_regions(graph: Graph, selections: Selections, survey: Survey) -> None:
    placer = _Placer(graph, selections, survey, survey.sparse)
    placer.place_all()
    for node in graph.nodes:
        is_costly = _varies(node) and work.work_of([node]) > work.TUNING.least_work
        if is_costly and "placement" not in node.meta:
            node.meta["placement"] = f"at full capacity, as {placer.why_not(node)}"


class _Placer:
    """`sizes` are those to loop over."""

    def __init__(
        self, graph: Graph, selections: Selections, survey: Survey, sizes: Set[sympy.Basic]
    ) -> None:
        self._graph, self._selections, self._survey, self._sizes = graph, selections, survey, sizes
        self._sinks = Sinks(selections)
        self._heavy_ops = sum(work.is_heavy(node) for node in graph.nodes if run_time_sizes(node))

    def place_all(self) -> None:
        # What is left after the first round are gathers that no region wanted for itself.
        for repeats_gathers in (True, False):
            self._done: set[Node] = set()
            passed: dict[sympy.Basic, set[Node]] = defaultdict(set)
            while self._place_next(passed, repeats_gathers):
                pass

    def why_not(self, node: Node) -> str:
        if node in self._survey.makers:
            return "it makes a new size"
        if node.target not in LOWERINGS:
            return "it runs a graph of its own"
        if not self._sizes_of(node):
            return "its buffer fits its input"
        if max(room(size, node) for size in self._sizes_of(node)) < 2 * min(work.TUNING.tiles):
            return "it has too few rows to divide"
        return "a loop over it would cost more than it saves"

    def _sizes_of(self, node: Node) -> list[sympy.Basic]:
        sizes = (size for each in (node, *node.all_input_nodes) for size in run_time_sizes(each))
        found = [size for size in dict.fromkeys(map(without_factor, sizes)) if size in self._sizes]
        return sorted(found, key=lambda size: -room(size, node))

    def _place_next(self, passed: dict[sympy.Basic, set[Node]], repeats_gathers: bool) -> bool:
        for node in self._graph.nodes:
            if node.target not in LOWERINGS or node in self._done:
                continue
            for size in self._sizes_of(node):
                if node not in passed[size] and self._try(
                    node, size, passed[size], repeats_gathers
                ):
                    return True
            self._done.add(node)
        return False

    def _try(self, start: Node, size: sympy.Basic, passed: set[Node], repeats: bool) -> bool:
        shared = start, Rows(size), self._survey, self._sinks, passed
        tiles, bucket = (
            Region(*shared, tiled=tiled, repeats_gathers=repeats) for tiled in (True, False)
        )
        candidates = [tiles, bucket] if bucket.mixers else [tiles]
        if bucket.left_by_tiles() > work.TUNING.mixing_share * work.work_of(bucket.members):
            candidates.reverse()
        if any(map(self._take, candidates)):
            return True
        passed.update([start], candidates[0].searched)
        return False

    def _take(self, region: Region) -> bool:
        if region.saving() < work.TUNING.least_work:
            return False
        members, size = list(region.members), region.rows.size
        capacity = min(room(size, node) for node in members)
        if capacity < 2:
            return False
        amount, own = work.work_of(members), sum(map(work.is_heavy, members))
        within = work.rows_within_a_row(members, region.rows, capacity)
        peers = max(self._heavy_ops // own, 1) if own else len(self._selections.counts) or 1
        others = {
            x for node in members for x in self._sizes_of(node) if not x.has(*size.free_symbols)
        }
        if not region.tiled:
            rooms = work.bucket_sizes(len(members), capacity, within, peers)
        elif others:
            # The other size is cut up inside the loop, so this one needn't make up for its width.
            within, rooms = 1, work.tile_sizes(amount, capacity, 1, kinds=1)
        else:
            kinds = 1 if not own else 2 if peers > _MANY_REGIONS else len(work.TUNING.tiles) + 1
            rooms = work.tile_sizes(amount, capacity, within, kinds)
        if not rooms:
            return False
        loop = extract(region, self._sinks)
        loop.rooms = rooms
        if region.tiled:
            loop.mixes = work.cheapest_mixes(rooms, within)
            loop.saving = work.saving_tiles(rooms, within, peers)
            if others:
                self._place_inside(loop.body, size, rooms[0], others)
        return True

    def _place_inside(self, body: Graph, size: Any, tile: int, sizes: Set[sympy.Basic]) -> None:
        for node in body.nodes:
            rooms = node.meta.get("rooms", {})
            kept = {x: most for x, most in rooms.items() if not x.has(*size.free_symbols)}
            node.meta["rooms"] = kept | {size: tile}
        _Placer(body, Selections(Graph()), self._survey, sizes).place_all()


def _varies(node: Node) -> bool:
    return node.op == "call_function" and any(map(run_time_sizes, (node, *node.all_input_nodes)))
