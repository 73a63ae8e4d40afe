"""Makes cost follow the live data: cheap masks, loops over live tiles, and size buckets.

The plain walk still visits every node, and so makes every check, size and bounds key as it always
does. These passes only give some nodes their value another way. Whatever then has no reader, such
as a product at full capacity, is dead code, which JAX drops.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from refimpl.padded import Padded, is_static, resized
from refimpl.runtime.checks import Ledger
from refimpl.runtime.frame import Frame
from refimpl.runtime.regions import work
from refimpl.runtime.regions.masks import Masks
from refimpl.runtime.regions.region import Progress, Region
from refimpl.runtime.regions.rows import Rows, run_time_sizes, without_factor
from refimpl.runtime.regions.selections import Selections
from refimpl.runtime.regions.tiles import Loop
from refimpl.runtime.symbols import symbols_of


class LiveFrame(Frame):
    _is_plain = True

    def run(self, module: GraphModule, operands: Sequence[Any]) -> list[Any]:
        nodes = list(module.graph.nodes)
        self._is_plain = not (work.TUNING.enabled and any(map(run_time_sizes, nodes)))
        if not self._is_plain:
            selections = Selections(module.graph)
            self._masks = Masks(self, selections, nodes)
            order = {node: position for position, node in enumerate(nodes)}
            self._progress = Progress(order, selections, self._values)
            self._progress.taken |= self._masks.covered
            self._heavy_ops = sum(work.is_heavy(x) for x in nodes if run_time_sizes(x))
            self._searched: set[tuple[Node, sympy.Basic, bool]] = set()
            self._tiled: dict[Node, Any] = {}
            for node in module.graph.find_nodes(op="placeholder"):
                self._note_symbols(node)
        return super().run(module, operands)

    def _step(self, node: Node) -> Any:
        if self._is_plain:
            return super()._step(node)
        value = self._value_of(node)
        self._note_symbols(node)
        return value

    def _value_of(self, node: Node) -> Any:
        if node in self._masks.ends:
            self._plain(node)
            return self._finish(node, node.meta["val"], self._masks.result(node, self._read), True)
        if node not in self._progress.taken:
            self._start_region(node)
        plain = self._plain(node)
        result = self._progress.results.get(node)
        return plain if result is None else Padded(resized(result.data, plain.shape), plain.sizes)

    def _plain(self, node: Node) -> Any:
        if not self._progress.selections.cannot_fail(node):
            return super()._step(node)
        # A check that can't fail would still keep its indices, and cost each output a pass.
        ledger, self.ledger = self.ledger, Ledger([])
        value = super()._step(node)
        self.ledger = ledger
        return value

    def _note_symbols(self, node: Node) -> None:
        self._progress.known |= symbols_of(node)
        self._progress.placed.update(*(size.free_symbols for size in run_time_sizes(node)))

    def _note_buffers(self, node: Node) -> None:
        if not self._is_plain and node in self._tiled:
            self.walk.buffers[node] = self._tiled[node]
        else:
            super()._note_buffers(node)

    def _is_stored(self, node: Node) -> bool:
        return self._is_plain or node not in self._tiled

    def _start_region(self, node: Node) -> None:
        """Runs the region that starts at `node`, if there is one that pays."""
        if node.target is operator.getitem or not isinstance(
            node.meta.get("val"), torch.Tensor | tuple | list
        ):
            return
        sizes = [size for each in (node, *node.all_input_nodes) for size in run_time_sizes(each)]
        names = [x for x in dict.fromkeys(map(without_factor, sizes)) if self._may_loop_over(x)]
        for name in sorted(names, key=lambda name: -self.sizes.interval(name).high):
            for rowwise in (False, True):
                if (node, name, rowwise) not in self._searched and self._try(node, name, rowwise):
                    return

    def _may_loop_over(self, size: sympy.Basic) -> bool:
        if not size.free_symbols <= self._progress.placed or is_static(self.sizes.value(size)):
            return False
        # `compile` gives a dynamic input a buffer that fits it already.
        fitted = self.walk.bounds.grow is not None and not free_unbacked_symbols(size)
        return not fitted and 1 < self.sizes.interval(size).high < math.inf

    def _rows(self, size: sympy.Basic) -> Rows:
        """`size`, and the symbols that a check or a shared mask shows to be equal to it."""
        if not size.is_Symbol:
            return Rows(frozenset([size]))
        selections, live = self._progress.selections, self.sizes.value(size)
        names = {
            x for x in self._progress.placed if self.sizes.knows(x) and self.sizes.value(x) is live
        }
        masks = [selections.masks[name] for name in names if name in selections.masks]
        return Rows(frozenset(names.union(*(selections.counts[mask] for mask in masks))))

    def _try(self, start: Node, size: sympy.Basic, rowwise: bool) -> bool:
        region = Region(start, self._rows(size), self._progress, rowwise)
        self._searched.update((node, size, rowwise) for node in region.searched)
        if not region.outputs or not (rowwise or region.mixes_rows_heavily()):
            return False
        if not all(torch.is_tensor(node.meta["val"]) for node in region.outputs):
            return False
        capacity = int(self.sizes.interval(size).high)
        # A later selection by the same mask has no range yet.
        table = self.sizes.fork()
        for name in region.rows.names:
            table.limit(name, self.sizes.interval(size))
        on_rows = [
            node for node in region.members if region.rows.shape(node) or work.is_heavy(node)
        ]
        amount = work.work_of(on_rows, table)
        if amount < work.TUNING.least_work:
            return False
        within = work.rows_within_a_row(on_rows, table, capacity)
        own = sum(map(work.is_heavy, on_rows))
        peers = (
            max(self._heavy_ops // own, 1) if own else len(self._progress.selections.counts) or 1
        )
        if rowwise:
            rooms = work.tile_sizes(amount, capacity, within, peers)
        else:
            rooms = work.bucket_sizes(len(region.members), capacity, within, peers)
        if not rooms:
            return False

        loop = Loop(self, self._progress, region, self.sizes.value(size), capacity)
        if rowwise:
            counts = work.tile_counts(rooms, within, loop.live)
            saving = work.saving_tiles(rooms, within, peers)
        else:
            counts, saving = work.bucket_counts(rooms, loop.live), []
        self._record(region, loop, loop.run(rooms, counts, saving))
        return True

    def _record(self, region: Region, loop: Loop, results: dict[Node, Padded]) -> None:
        progress = self._progress
        progress.taken |= (region.costly | region.sinks) & loop.members
        for node, value in results.items():
            if node in loop.members:
                progress.results[node] = value
            else:
                self._values[node] = value
        placement = "in a live-tile loop" if region.rowwise else "in size buckets"
        for node in filter(region.only_here().__contains__, region.members):
            self.walk.placements[node] = placement
            if node not in results and node in loop.buffers:
                self._tiled[node] = self.walk.buffers[node] = loop.buffers[node]
