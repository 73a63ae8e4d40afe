"""Runs a cheap chain on every element, where it is, and applies the mask only at its end.

`x[m] = f(y[m])` becomes a `where`, and `x[m].mean()` a masked sum: nothing is gathered.
"""

import operator

import torch
from torch.fx import Graph, Node, map_arg

from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning import work
from refimpl.planning.masked_reductions import MaskedReduction
from refimpl.planning.nodes import (
    Builder,
    arguments,
    changed,
    erase_unread,
    is_inexact,
    is_random,
    items_of,
    tensor_of,
    tensor_operands,
)
from refimpl.planning.rows import APART, Rows
from refimpl.planning.selections import READS, WRITES, Selections
from refimpl.planning.survey import Survey, capacity_of
from refimpl.planning.symbols import run_time_sizes, tensors_of

aten = torch.ops.aten

PLACEMENT = "as a mask"


def apply_masks(graph: Graph, selections: Selections, survey: Survey) -> None:
    chains = _Chains(selections, survey)
    for node in list(graph.nodes):
        is_used_tensor = node.op == "call_function" and node.users and tensors_of(node)
        if is_used_tensor and node not in survey.makers:
            chains.visit(node)
    erase_unread([link for link in chains.masks if link in chains.spread])


class _Chains:
    def __init__(self, selections: Selections, survey: Survey) -> None:
        self._selections, self._survey = selections, survey
        self._counted = {count: mask for mask, count in selections.counts.items()}
        # For each link of a chain, its mask, and the node that does its work on every element.
        self.masks: dict[Node, Node] = {}
        self.spread: dict[Node, Node] = {}
        self._positions: dict[Node, int] = {}

    def visit(self, node: Node) -> None:
        for mask in filter(None, map(self._counted.get, run_time_sizes(node))):
            if self._is_link(node, mask):
                self.masks[node], self._positions[node] = mask, len(self.masks)
                return
        ended = self._write(node) if node.target in WRITES else self._reduction(node)
        if ended:
            items = items_of(node)
            for old, index in (items or {node: 0}).items():
                old.replace_all_uses_with(ended[index])
            erase_unread([node, *items])

    def _rows(self, mask: Node) -> Rows:
        return Rows(self._selections.counts[mask])

    def _is_link(self, node: Node, mask: Node) -> bool:
        rows = self._rows(mask)
        if node.target is operator.getitem:
            return self.masks.get(node.all_input_nodes[0]) is mask
        if work.is_heavy(node) or is_random(node) or rows.role(node) != APART:
            return False
        if any(place and place.factor != 1 for place in map(rows.place, tensors_of(node))):
            return False
        if node.target in READS and (selection := self._selections.of(node)):
            return selection.mask is mask and not rows.shape(node.args[0])
        # Any other operand's gradient would add up the unselected rows, and their NaNs.
        shares = LOWERINGS[node.target].padding == "pointwise"
        return all(
            self.masks.get(x) is mask if rows.shape(x) else shares for x in tensor_operands(node)
        )

    def _spreads(self, ends: list[Node], mask: Node, end: Node) -> bool:
        """Puts the chain that leads to `ends` on every element, if that is safe and it pays."""
        found, pending = set(), list(ends)
        while pending:
            if (link := pending.pop()) not in found and self.masks.get(link) is mask:
                found.add(link)
                pending += [] if self._starts_chain(link) else link.all_input_nodes
        chain = sorted(found, key=self._positions.__getitem__)
        capacity, machine = capacity_of(self._rows(mask).size, end), self._survey.machine
        if work.is_worth_gathering(chain, capacity, end.target in WRITES, machine):
            return False
        fresh = [link for link in chain if link not in self.spread]
        # An element that isn't selected must not fail a check.
        if any(self._survey.can_fail(link) for link in fresh if not self._starts_chain(link)):
            return False
        for link in fresh:
            self.spread[link] = self._on_every_element(link, mask)
        return True

    def _starts_chain(self, link: Node) -> bool:
        return link.target in READS and self._selections.of(link) is not None

    def _on_every_element(self, link: Node, mask: Node) -> Node:
        build, rows = Builder(link, placement=PLACEMENT), self._rows(mask)
        every = {rows.size: tensor_of(mask).numel()}
        shape = tensor_of(link).where(every).shape

        def guarded(x: Node) -> Node:
            """Keeps whatever the unselected elements give out of the gradient."""
            if not is_inexact(tensor_of(x)):
                return x
            chosen, x = self._chosen(link, mask, build), build.expand(x, shape)
            return build.like(x, aten.where.self, chosen, x, build.like(x, aten.detach.default, x))

        def operand(x: Node) -> Node:
            if rows.shape(x):
                return self.spread[x]
            return guarded(x) if tensors_of(x) and is_inexact(tensor_of(link)) else x

        if self._starts_chain(link):
            return guarded(build.view(link.all_input_nodes[0], shape))
        args, kwargs = map_arg((link.args, link.kwargs), operand)
        value = changed(link.meta["val"], lambda x: x.where(every))
        return build.add(value, link.target, *args, **kwargs)

    def _chosen(self, link: Node, mask: Node, build: Builder) -> Node:
        """The flat mask, in a shape that broadcasts against what `link` is spread to."""
        count, every = self._rows(mask).size, tensor_of(mask).numel()
        shape = [every if size == count else 1 for size in tensor_of(link).shape]
        return build.view(build.cast(self._selections.operand(mask), torch.bool), shape)

    def _write(self, node: Node) -> list[Node] | None:
        x, _, values, accumulates, *_ = arguments(node).values()
        if (selection := self._selections.written_by(node)) is None:
            return None
        (mask, dim, chosen), whole = selection, tensor_of(x)
        before, after = whole.shape[:dim], whole.shape[dim + tensor_of(mask).ndim :]
        if self._selections.counts.get(mask) in tensor_of(values).shape:
            if self.masks.get(values) is not mask or not self._spreads([values], mask, node):
                return None
            values = self.spread[values]
        build = Builder(node, placement=PLACEMENT)
        values = build.expand(values, (*before, tensor_of(mask).numel(), *after))
        values = build.view(build.cast(values, whole.dtype), whole.shape)
        if accumulates:
            values = build.like(x, aten.add.Tensor, x, values)
        chosen = build.view(
            build.cast(chosen, torch.bool), tensor_of(mask).shape + (1,) * len(after)
        )
        return [build.like(x, aten.where.self, chosen, values, x)]

    def _reduction(self, node: Node) -> list[Node] | None:
        operands = tensor_operands(node)
        masks = {self.masks.get(operand) for operand in operands}
        if len(masks) != 1 or (mask := masks.pop()) is None or work.is_heavy(node):
            return None
        role, reduced = self._rows(mask).role(node), MaskedReduction(node)
        if not reduced.takes(role) or not self._spreads(operands, mask, node):
            return None
        build = Builder(node, placement=PLACEMENT)
        spread = {x: (self.spread[x], self._chosen(x, mask, build)) for x in operands}
        return reduced.result(role, spread, build)
