"""Grows a region: as many of the nodes from a given one on as can run together."""

import operator
from collections.abc import Container

import torch
from torch.fx import Node

from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning import work
from refimpl.planning.backward_passes import makes_no_size
from refimpl.planning.nodes import facts_of, is_random, items_of, onwards, tensor_operands
from refimpl.planning.rows import APART, Rows
from refimpl.planning.selections import READS
from refimpl.planning.sinks import Sinks
from refimpl.planning.survey import Survey
from refimpl.planning.symbols import run_time_sizes, tensors_of
from refimpl.tracing.paths.decisions import line_doubted_by
from refimpl.tracing.recording.backward_op import custom_backward

aten = torch.ops.aten

_GATHERS = (*READS, aten.index_select.default, aten.embedding.default)
# This keeps a static stretch of the graph from being compiled once for each bucket.
_LONGEST_STATIC_DETOUR = 12


class Region:
    """With `tiled` the members can run a tile at a time, and without it in a bucket.

    They all run where the last of them stood, and what reads an earlier one waits until then. No
    assertion is made to wait, since the nodes after it may be wrong where it fails.
    """

    def __init__(
        self,
        start: Node,
        rows: Rows,
        survey: Survey,
        sinks: Sinks,
        passed: Container[Node],
        *,
        tiled: bool,
        repeats_gathers: bool,
    ) -> None:
        self.rows, self.tiled, self._survey, self._sinks = rows, tiled, survey, sinks
        self._repeats_gathers = repeats_gathers
        self.members: dict[Node, None] = {}
        # Members whose results for parts of the rows are combined, which no other member may read.
        self.sinks: dict[Node, str] = {}
        # Members that need all the rows at once.
        self.mixers: list[Node] = []
        # Gathers and views. One that is read outside the region is computed there again.
        self.cheap: set[Node] = set()
        self._waiting: set[Node] = set()
        self._detours: dict[Node, int] = {}
        for node in onwards(start):
            if node not in self.members and not self._visit(node, node not in passed):
                break
        self.searched = list(self.members)
        for node in reversed(self.searched):
            self._drop_if_spare(node)
        self.outputs = [node for node in self.members if self._is_output(node)]

    def is_gather(self, node: Node) -> bool:
        return node.target in _GATHERS and not self.rows.shape(node.args[0])

    def saving(self) -> float:
        """The work at full capacity that the region does away with."""
        repeated = [x for x in self.cheap if any(user not in self.members for user in x.users)]
        machine = self._survey.machine
        stored = work.filling(filter(self.rows.shape, self.outputs), machine)
        own = [x for x in self.members if x not in self._detours and x not in repeated]
        return max(work.work_of(own, machine) - stored, 0) if self.outputs else -1

    def left_by_tiles(self) -> float:
        """The work of the mixers, and of the buffers that loops would fill for them."""
        fed = {x for node in self.mixers for x in node.all_input_nodes if x in self.members}
        machine, stored = self._survey.machine, filter(self.rows.shape, fed - self.cheap)
        return work.work_of(self.mixers, machine) + work.filling(stored, machine)

    def _visit(self, node: Node, is_free: bool) -> bool:
        """Whether the region may go on past `node`."""
        operands = node.all_input_nodes
        waits = any(x in self._waiting or x in self.sinks for x in operands)
        if not waits and is_free and self._join(node):
            return not self._is_caught(node)
        if waits or any(x in self.members and x not in self.cheap for x in operands):
            self._waiting.add(node)
            return not (self._keeps_its_place(node) or self._is_caught(node))
        return True

    def _keeps_its_place(self, node: Node) -> bool:
        return node in self._survey.makers or not node.users

    def _is_caught(self, node: Node) -> bool:
        """The model catches its error, and may then not reach the next one, so it can't wait."""
        return line_doubted_by(node) is not None and self._survey.can_fail(node)

    def _join(self, node: Node) -> bool:
        is_op = makes_no_size(node) if node.target is custom_backward else node.target in LOWERINGS
        if not is_op or not tensors_of(node) or node.meta.get("stays"):
            return False
        inside = [x for x in node.all_input_nodes if x in self.members]
        if not self.rows.touch(node):
            detour = 1 + max((self._detours.get(x, 0) for x in inside), default=0)
            is_small = work.products(node) <= self._survey.machine.least_work
            if self.tiled or not inside or detour > _LONGEST_STATIC_DETOUR or not is_small:
                return False
            return self._add(node, detour=detour)
        if not self._is_determined(node):
            return False
        role = self._sinks.role(
            node, self.rows, lambda x: x in self.members and x not in self.cheap
        )
        if role or not self.tiled:
            self._add_cheap_operands(node)
        if role == APART:
            return self._add(
                node, is_cheap=self._may_repeat(node) and self.cheap.issuperset(inside)
            )
        if role and (self.tiled or role in ("add", "write")):
            return self._add(node, role=role)
        if self.tiled or not self._add(node):
            return False
        self.mixers += [] if role else [node]
        return True

    def _may_repeat(self, node: Node) -> bool:
        is_free = facts_of(node).work == 0 or self.is_gather(node)
        return is_free and self._repeats_gathers and not is_random(node)

    def _add_cheap_operands(self, node: Node) -> None:
        """Wherever they stand. Outside the region, each would fill a buffer of full capacity."""
        for x in node.all_input_nodes:
            is_new = x not in self.members and self.rows.shape(x) and not x.meta.get("stays")
            is_new = is_new and not self._is_caught(x)
            if (
                is_new
                and self._may_repeat(x)
                and self._is_determined(x)
                and self.rows.role(x) == APART
            ):
                self._add_cheap_operands(x)
                self._add(x, is_cheap=True)

    def _add(self, node: Node, role: str = "", is_cheap: bool = False, detour: int = 0) -> bool:
        if self._keeps_its_place(node):
            return False
        for each in (node, *items_of(node)):
            self.members[each] = None
            self.sinks |= {each: role} if role else {}
            self.cheap |= {each} if is_cheap else set()
            self._detours |= {each: detour} if detour else {}
        return True

    def _is_determined(self, node: Node) -> bool:
        """Whether each of its sizes that depends on these rows follows from their number."""
        own = self.rows.size
        sizes = [x for each in (node, *tensor_operands(node)) for x in run_time_sizes(each)]
        related = [size for size in sizes if size != own and size.free_symbols & own.free_symbols]
        if own.is_Symbol:
            # A size such as that of two joined selections has regions of its own.
            return all(size.free_symbols & self._survey.varying <= {own} for size in related)
        return self.tiled or not related

    def _drop_if_spare(self, node: Node) -> None:
        """A gather or a static op belongs only on the way to more ops on the rows."""
        group = node.all_input_nodes[0] if node.target is operator.getitem else node
        parts = list(items_of(group))
        readers = [user for each in parts or [group] for user in each.users]
        is_spare = group in self.cheap or group in self._detours
        if is_spare and not any(user in self.members for user in readers):
            for each in (group, *parts):
                self.members.pop(each, None)
                self.cheap.discard(each)

    def _is_output(self, node: Node) -> bool:
        return node not in self.cheap and any(user not in self.members for user in node.users)
