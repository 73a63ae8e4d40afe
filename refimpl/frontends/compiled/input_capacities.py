"""Chooses the buffers for the inputs whose sizes vary, so that few compilations serve them all."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from refimpl.frontends.lowered import capacity_for
from refimpl.planning.nodes import arguments
from refimpl.planning.symbols import expr_of

aten = torch.ops.aten

# What grows at each call, as a decoder's cache does, would soon outgrow a smaller buffer.
_LEAST_GROWING_CAPACITY = 64
# A buffer that is compiled already also serves sizes a little under its half.
_SLACK = 4 / 3
# Up to here, the items of a list get equal buffers, or each mix of lengths would be compiled.
_MOST_SHARED_CAPACITY = 128


class Append(NamedTuple):
    """Result `slot` is an operand with `length` more entries along `dim`."""

    slot: int
    dim: int
    length: int


class InputCapacities:
    """Sizes that differ by a constant get equal buffers, with spare capacity for appends.

    `spare` is that capacity, for each size. `appends` are by the operand's position.
    """

    def __init__(self, graph: Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self.appends = _appends(graph, inputs)
        self.spare: dict[sympy.Basic, int] = {}
        self.numbers = {i for i, x in enumerate(inputs) if type(x.meta["val"]) is torch.SymInt}
        self._places: list[tuple[int, int, int, int]] = []
        terms: dict[sympy.Basic, int] = {}
        items: dict[Any, set[int]] = defaultdict(set)
        for position, node in enumerate(inputs):
            for dim, size in enumerate(getattr(node.meta["val"], "shape", ())):
                if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                    append = self.appends.get(position)
                    spare = append.length if append and append.dim == dim else 0
                    self.spare[expr_of(size)] = max(spare, self.spare.get(expr_of(size), 0))
                    group = terms.setdefault(size.node.expr.as_coeff_Add()[1], len(terms))
                    self._places.append((position, dim, group, spare))
                    items[_but_for_its_index(node, dim)].add(group)
        self._lists = [groups for groups in items.values() if len(groups) > 1]
        growing = {group for _, _, group, spare in self._places if spare}
        self._least = [_LEAST_GROWING_CAPACITY * (group in growing) for group in terms.values()]
        self._chosen: list[tuple[int, ...]] = []

    def of(self, tensors: Sequence[Any]) -> dict[int, dict[int, int]]:
        """By position and dimension. A run-time int has no dimension."""
        found: dict[int, dict[int, int]] = {position: {} for position in self.numbers}
        if self._places:
            needed = self._least.copy()
            for position, dim, group, spare in self._places:
                needed[group] = max(needed[group], tensors[position].shape[dim] + spare)
            for groups in self._lists:
                earlier = (capacities[group] for capacities in self._chosen for group in groups)
                shared = max([*(needed[group] for group in groups), *earlier])
                for group in groups:
                    needed[group] = max(needed[group], min(shared, _MOST_SHARED_CAPACITY))
            capacities = self._choose(needed)
            for position, dim, group, _ in self._places:
                found.setdefault(position, {})[dim] = capacities[group]
        return found

    def _choose(self, needed: list[int]) -> tuple[int, ...]:
        """Sizes on both sides of a power of two would otherwise take each of its combinations."""
        allowed = [range(size, capacity_for(int(size * _SLACK)) + 1) for size in needed]
        serving = [x for x in self._chosen if all(map(range.__contains__, allowed, x))]
        if serving:
            return min(serving, key=math.prod)
        capacities = tuple(
            max(
                [
                    capacity_for(size),
                    *(x[group] for x in self._chosen if x[group] in allowed[group]),
                ]
            )
            for group, size in enumerate(needed)
        )
        self._chosen.append(capacities)
        return capacities


def _but_for_its_index(node: Node, dim: int) -> Hashable:
    """What `targets[0]["boxes"]` and `targets[1]["boxes"]` have in common."""
    others = [str(size) for i, size in enumerate(node.meta["val"].shape) if i != dim]
    return re.sub(r"_\d+(?=_|$)", "_", node.name), dim, *others


def _appends(graph: Graph, inputs: list[Node]) -> dict[int, Append]:
    found = {}
    results: Any = graph.output_node().args[0]
    for slot, node in enumerate(results):
        if isinstance(node, Node) and node.target is aten.cat.default:
            first = node.all_input_nodes[0]
            shape = node.meta["val"].shape
            dim = arguments(node)["dim"] % len(shape)
            if first in inputs and _is_like(first.meta["val"], node.meta["val"], dim):
                length = expr_of(shape[dim]) - expr_of(first.meta["val"].shape[dim])
                if length.is_Integer and length > 0:
                    found[inputs.index(first)] = Append(slot, dim, int(length))
    return found


def _is_like(operand: torch.Tensor, result: torch.Tensor, dim: int) -> bool:
    if (operand.dtype, operand.ndim) != (result.dtype, result.ndim):
        return False
    return isinstance(size := operand.shape[dim], torch.SymInt) and not size.node.expr.is_number
