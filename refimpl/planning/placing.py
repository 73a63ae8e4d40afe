"""Decides which regions run in loops or in buckets, and at what sizes."""

from collections import defaultdict
from collections.abc import Set

import sympy
from torch.fx import Graph, Node

from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning import work
from refimpl.planning.loops import Loop, extract
from refimpl.planning.regions import Region
from refimpl.planning.rows import Rows
from refimpl.planning.schedules import Workload
from refimpl.planning.selections import Selections
from refimpl.planning.sinks import Sinks
from refimpl.planning.survey import Survey, capacity_of
from refimpl.planning.symbols import run_time_sizes, without_factor

# About a quarter of a buffer that fits its input is dead, and most of any other.
_FITTED_WORK = 4
_MOST_ELEMENTS_OF_A_TILE = 2**25


def place_regions(graph: Graph, selections: Selections, survey: Survey) -> None:
    placer = _Placer(graph, selections, survey, survey.varying)
    placer.place_all()
    machine = survey.machine
    for node in graph.nodes:
        is_costly = _varies(node) and work.work_of([node], machine) > machine.least_work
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
        sizes = self._sizes_of(node)
        if self._survey.fitted.issuperset(sizes):
            return "its buffer fits its input"
        if max(capacity_of(size, node) for size in sizes) < 2 * min(self._survey.machine.tiles):
            return "it has too few rows to divide"
        return "a loop over it would cost more than it saves"

    def _sizes_of(self, node: Node) -> list[sympy.Basic]:
        sizes = (size for each in (node, *node.all_input_nodes) for size in run_time_sizes(each))
        found = [size for size in dict.fromkeys(map(without_factor, sizes)) if size in self._sizes]
        return sorted(found, key=lambda size: -capacity_of(size, node))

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
        machine = self._survey.machine
        if bucket.left_by_tiles() > machine.mixing_share * work.work_of(bucket.members, machine):
            candidates.reverse()
        if any(map(self._take, candidates)):
            return True
        passed.update([start], candidates[0].searched)
        return False

    def _take(self, region: Region) -> bool:
        survey, members, size = self._survey, list(region.members), region.rows.size
        is_fitted = size in survey.fitted
        if region.saving() < survey.machine.least_work * (_FITTED_WORK if is_fitted else 1):
            return False
        capacity = min(capacity_of(size, node) for node in members)
        if capacity < 2:
            return False
        own = sum(map(work.is_heavy, members))
        region_count = max(self._heavy_ops // own, 1) if own else len(self._selections.counts) or 1
        others = {x for node in members for x in self._sizes_of(node)}
        others = {x for x in others - survey.fitted if not x.has(*size.free_symbols)}
        is_nested, is_inner = region.tiled and bool(others), self._sizes is not survey.varying
        load = Workload(
            members, region.rows, capacity, region_count, is_fitted, is_nested, is_inner
        )
        schedule = (load.in_tiles if region.tiled else load.in_buckets)(survey.machine)
        if schedule is None:
            return False
        most = min(_MOST_ELEMENTS_OF_A_TILE, survey.memory_limit // 16)
        on_tpu = load.beside(schedule, survey.tpu, most) if survey.tpu else schedule
        loop = extract(region, self._sinks, schedule, on_tpu)
        if load.is_nested:
            self._place_inside(loop, others)
        return True

    def _place_inside(self, loop: Loop, sizes: Set[sympy.Basic]) -> None:
        for node in loop.body.nodes:
            kept = {
                x: most
                for x, most in node.meta.get("capacities", {}).items()
                if not x.has(loop.tile)
            }
            node.meta["capacities"] = kept | {loop.tile: loop.schedule.tile_sizes[0]}
        _Placer(loop.body, Selections(Graph()), self._survey, sizes).place_all()


def _varies(node: Node) -> bool:
    return node.op == "call_function" and any(map(run_time_sizes, (node, *node.all_input_nodes)))
