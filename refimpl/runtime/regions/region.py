"""Grows a region: as many of the nodes after a given one as can run together, right now."""

import heapq
import operator
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch.fx import Node

from refimpl.lowerings.registry import LOWERINGS
from refimpl.runtime import scalars
from refimpl.runtime.regions.rows import Rows, op_name, run_time_sizes, tensors_of
from refimpl.runtime.regions.rowwise import is_rowwise
from refimpl.runtime.regions.selections import READS, WRITES, Selections
from refimpl.runtime.regions.sinks import is_scatter, is_total
from refimpl.runtime.regions.work import is_costly, is_heavy
from refimpl.runtime.symbols import new_symbols, symbols_of

# These keep the search from each node short, however long the graph.
_DEEPEST_LOOK_BACK = 48
_LONGEST_STATIC_DETOUR = 12

_BY_INDEX = (*READS, *WRITES, "embedding", "index_select", "index_add", "index_copy", "gather")
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


@dataclass
class Progress:
    """How far the walk of a graph has come."""

    order: dict[Node, int]
    selections: Selections
    # The nodes that have run, and the symbols that have a value or shape a buffer.
    done: Container[Node]
    known: set[sympy.Symbol] = field(default_factory=set)
    placed: set[sympy.Symbol] = field(default_factory=set)
    # What regions have computed. For a node that hasn't had its turn, the value waits here.
    results: dict[Node, Any] = field(default_factory=dict)
    # Nodes that a mask or a region has taken, and that must not run in another.
    taken: set[Node] = field(default_factory=set)


class Region:
    """With `rowwise` the members can run a tile at a time, and without it in a bucket."""

    def __init__(self, start: Node, rows: Rows, progress: Progress, rowwise: bool) -> None:
        self.rows, self.rowwise, self._progress = rows, rowwise, progress
        self._members: set[Node] = set()
        # Members that add their rows into something whole, which no other member may read.
        self.sinks: set[Node] = set()
        # Members that come from a heavy or a random op, and so can't be computed a second time.
        self.costly: set[Node] = set()
        self._ready: dict[Node, bool] = {}
        self._detours: dict[Node, int] = {}
        self._frontier = [(progress.order[start], start)]
        while self._frontier:
            self._joins(heapq.heappop(self._frontier)[1], 0)
        self.members = sorted(self._members, key=progress.order.__getitem__)
        self._trim()
        self.outputs = [node for node in self.members if self._is_output(node)]
        self._keep_only_what_outputs_need()

    def only_here(self) -> set[Node]:
        """The members that don't also run at full capacity, for a reader outside."""
        found = self.costly | self.sinks
        for node in reversed(self.members):
            if all(user in found or not _reads_values(user) for user in node.users):
                found.add(node)
        return found.intersection(self.members)

    def mixes_rows_heavily(self) -> bool:
        """Whether tiles would leave a heavy op, or the statistics between two, at full capacity."""
        rows, selections = self.rows, self._progress.selections

        def is_of_these_rows(node: Node) -> bool:
            # A size such as that of two joined selections has regions of its own.
            return any(size.free_symbols <= rows.symbols for size in run_time_sizes(node))

        return any(
            (is_heavy(node) or op_name(node) == "_native_batch_norm_legit_functional")
            and not (is_rowwise(node, rows, selections) or is_total(node, rows))
            for node in self.members
            if node in self.costly and any(map(is_of_these_rows, (node, *node.all_input_nodes)))
        )

    def _joins(self, node: Node, depth: int) -> bool:
        if node in self._members:
            return True
        if node in self._progress.results or not self._may_join(node):
            return False
        operands = node.all_input_nodes
        if node in self._progress.done and is_costly(node):
            return False
        if not all(self._is_ready(operand, depth + 1) for operand in operands):
            return False
        if not self.sinks.isdisjoint(operands) or not self.costly.isdisjoint(_checked(node)):
            return False
        if self._is_sink(node):
            if (
                is_scatter(node, self.rows, self._progress.selections)
                and node.args[0] in self.costly
            ):
                return False
            self.sinks.add(node)
        elif not self.rows.touch(node):
            detour = 1 + max(self._detours.get(operand, 0) for operand in operands)
            if detour > _LONGEST_STATIC_DETOUR or is_costly(node):
                return False
            self._detours[node] = detour
        self._members.add(node)
        if is_costly(node) or not self.costly.isdisjoint(operands):
            self.costly.add(node)
        for user in node.users:
            if user not in self._progress.done:
                heapq.heappush(self._frontier, (self._progress.order[user], user))
        return True

    def _is_sink(self, node: Node) -> bool:
        if is_scatter(node, self.rows, self._progress.selections):
            return True
        return self.rowwise and is_total(node, self.rows)

    def _may_join(self, node: Node) -> bool:
        progress, rows = self._progress, self.rows
        if node in progress.taken or not tensors_of(node) or not self._can_run(node):
            return False
        if is_rowwise(node, rows, progress.selections) or self._is_sink(node):
            return True
        # An op that has run and isn't row-wise, such as the `nonzero` itself, is an input.
        return not self.rowwise and node not in progress.done and rows.determine(node)

    def _can_run(self, node: Node) -> bool:
        """Whether its sizes are all settled, though it may not be its turn yet."""
        progress, own = self._progress, self.rows.symbols
        if node.target not in LOWERINGS and node.target is not operator.getitem:
            return False
        if new_symbols(node) and not (
            new_symbols(node) <= own and is_rowwise(node, self.rows, progress.selections)
        ):
            return False
        if not all(size.free_symbols - own <= progress.placed for size in run_time_sizes(node)):
            return False
        return symbols_of(node) - own <= progress.known

    def _is_ready(self, node: Node, depth: int) -> bool:
        """Whether a member can have this operand: as a member, from outside, or computed early."""
        if node in self._members:
            return True
        if node not in self._ready:
            self._ready[node] = self._look_back(node, depth)
        return self._ready[node]

    def _look_back(self, node: Node, depth: int) -> bool:
        progress = self._progress
        near = depth <= _DEEPEST_LOOK_BACK
        if near and self.rows.shape(node) and self._joins(node, depth):
            return True
        if node in progress.done or node in progress.results:
            return True
        if node.target in scalars.SIZE_READERS:
            return symbols_of(node) - self.rows.symbols <= progress.known
        if not near or node in progress.taken or is_costly(node):
            return False
        if node.target not in scalars.SCALAR_OPS and not (tensors_of(node) and self._can_run(node)):
            return False
        return all(
            self._is_ready(operand, depth + 1)
            and operand not in self.costly
            and operand not in self.sinks
            for operand in node.all_input_nodes
        )

    def _trim(self) -> None:
        """Static ops belong in a bucket only on the way to more ops on the rows."""
        for node in reversed(self.members):
            static = node in self._detours and node.target is not operator.getitem
            if static and self._members.isdisjoint(node.users):
                self._members.remove(node)
        self.members = [node for node in self.members if node in self._members]

    def _is_output(self, node: Node) -> bool:
        if node in self.sinks:
            return True
        outside = [user for user in node.users if user not in self._members]
        return node in self.costly and any(_reads_values(user) for user in outside)

    def _keep_only_what_outputs_need(self) -> None:
        needed = set(self.outputs)
        for node in reversed(self.members):
            if node in needed:
                needed.update(node.all_input_nodes)
        self.searched = self.members
        self.members = [node for node in self.members if node in needed]


def _reads_values(node: Node) -> bool:
    return node.target not in scalars.SIZE_READERS and op_name(node) != "_assert_tensor_metadata"


def _checked(node: Node) -> list[Node]:
    """The operands whose values the op checks. The plain walk does that, so it must have them."""
    name = op_name(node)
    if name in (*_BY_INDEX, *_SCATTERS):
        position = 1 if name in (*READS, *WRITES, "embedding") else 2
        index: Any = node.args[position]
        return [x for x in (index if isinstance(index, list | tuple) else [index]) if x is not None]
    if name in _DIVISIONS and not tensors_of(node)[0].is_floating_point():
        return [x for x in node.args[1:2] if isinstance(x, Node)]
    return []
