"""Estimates the work of nodes at full capacity, in multiply-adds."""

from collections.abc import Iterable, Sequence

from torch.fx import Node

from refimpl.lowerings.facts import MOVE, PASS, OnKernel
from refimpl.planning.machines import Machine
from refimpl.planning.nodes import facts_of, stated, tensor_of
from refimpl.planning.survey import at_capacity
from refimpl.planning.symbols import tensors_of

# To clear one element of a fresh buffer.
_FILL = 2 * PASS
# A row of this many elements is gathered at the speed of a copy.
_WIDE_ROW = 64


def is_heavy(node: Node) -> bool:
    """Whether an op's work outgrows its tensors, as a product's does."""
    return callable(facts_of(node).work)


def elements(node: Node) -> int:
    """In the largest result."""
    return max((at_capacity(x, node).numel() for x in tensors_of(node)), default=0)


def products(node: Node) -> float:
    work = facts_of(node).work
    return stated(work, node, lambda x: at_capacity(x, node)) if callable(work) else 0


def work_of(nodes: Iterable[Node], machine: Machine) -> float:
    """Without what follows the live size by itself."""
    return sum(
        machine.pass_cost * _passes(node) + (0 if is_on_kernel(node, machine) else products(node))
        for node in nodes
    )


def is_on_kernel(node: Node, machine: Machine) -> bool:
    work = facts_of(node).work
    return machine.has_kernels and isinstance(work, OnKernel) and work.takes(tensor_of(node).dtype)


def filling(nodes: Iterable[Node], machine: Machine) -> float:
    """The work of clearing a buffer for each result."""
    return machine.pass_cost * _FILL * sum(map(elements, nodes))


def _passes(node: Node) -> float:
    work = facts_of(node).work
    if callable(work):
        return PASS * elements(node)
    if node.op != "call_function" or not hasattr(node.target, "namespace"):
        return 0
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    varying = [x for x in tensors if not isinstance(x.numel(), int)]
    return work * max((at_capacity(x, node).numel() for x in varying or tensors), default=0)


def is_worth_gathering(
    chain: Sequence[Node], capacity: int, writes: bool, machine: Machine
) -> bool:
    """Whether a loop over the selected rows would beat a mask over all of them.

    A write passes over the whole tensor either way, and a mask does a little more on the way.
    """
    widest = max(map(elements, chain), default=0)
    saved = work_of(chain, machine) - writes * machine.pass_cost * (2 * MOVE + _FILL) * widest
    return widest >= _WIDE_ROW * capacity and saved >= machine.least_work
