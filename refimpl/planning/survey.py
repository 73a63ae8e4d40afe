"""What the planner must be told about a graph, since only the lowerings know it."""

from typing import Protocol

import sympy
from torch.fx import Node

from refimpl.planning.machines import Machine
from refimpl.planning.symbols import Shaped, SizeExpr


class Survey(Protocol):
    """A walk of the graph that computes nothing. It fills in each `node.meta["capacities"]`."""

    # The nodes that give a size its value or its capacity.
    makers: set[Node]
    # The sizes that have no static value, and those of them whose buffers are over half full.
    varying: set[sympy.Basic]
    fitted: set[sympy.Basic]
    machine: Machine
    # A TPU's, if the program may be exported for one from another platform.
    tpu: Machine | None
    memory_limit: int

    def can_fail(self, node: Node) -> bool:
        """Whether a node's lowering can fail."""


# The capacity of each size, as it stands at one node.
CapacityTable = dict[sympy.Basic, int]


def capacity_of(size: SizeExpr, node: Node) -> int:
    found = size if isinstance(size, int) else sympy.sympify(size.xreplace(node.meta["capacities"]))
    return int(found) if isinstance(found, int | sympy.Integer) else 1


def at_capacity(x: Shaped, node: Node) -> Shaped:
    return Shaped(tuple(capacity_of(size, node) for size in x.shape), x.dtype)
