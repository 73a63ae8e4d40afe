"""The ops that end a loop by combining its rows into something whole: reductions and scatters."""

from collections.abc import Callable

import torch
from torch.fx import Node

from refimpl.lowerings.reductions import EXTREMES
from refimpl.planning import backward_passes
from refimpl.planning.nodes import (
    Builder,
    arguments,
    is_builtin,
    is_inexact,
    tensor_of,
    tensor_operands,
)
from refimpl.planning.rows import APART, Rows
from refimpl.planning.selections import WRITES, Selections
from refimpl.planning.symbols import traced_values
from refimpl.tracing.recording.backward_op import custom_backward

aten = torch.ops.aten

_COMBINED_BY_LOOPS = ("sum", "mean", *EXTREMES, "add", "write")


class Sinks:
    def __init__(self, selections: Selections) -> None:
        self._selections = selections

    def role(self, node: Node, rows: Rows, is_inside: Callable[[Node], bool]) -> str | None:
        """As `Rows.role`, but None where a loop can't combine the op's results."""
        if node.target is custom_backward:
            return backward_passes.role(node, rows)
        role = self._masked_role(node, rows) or rows.role(node)
        if role == APART:
            return role
        if role not in _COMBINED_BY_LOOPS or not _loop_can_combine(node, role):
            return None
        if role not in ("add", "write"):
            return role
        base, *indices, values = tensor_operands(node)
        # What a write replaces is cleared before the loop.
        early = [base, *indices] if role == "write" else [base]
        return None if any(map(is_inside, early)) or values is base else role

    def _masked_role(self, node: Node, rows: Rows) -> str | None:
        selection = self._selections.written_by(node)
        if selection is None or self._selections.counts.get(selection.mask) != rows.size:
            return None
        return "add" if arguments(node)["accumulate"] else "write"

    def as_addition(self, node: Node, role: str, rows: Rows) -> list[Node]:
        """Turns a scatter into one that adds. Gives the new nodes that run on the rows."""
        build = Builder(node)
        if self._masked_role(node, rows):
            return self._by_mask(node, role, build)
        return self._by_indices(node, rows, build) if role == "write" else []

    def _by_mask(self, node: Node, role: str, build: Builder) -> list[Node]:
        base, _, values, *_ = arguments(node).values()
        mask, dim, chosen = self._selections.of(node)  # type: ignore[misc]
        if role == "write":
            base = _cleared(base, build.cast(chosen, torch.bool), dim, build)
        columns = self._selections.columns(mask, build)
        _make_addition(node, base, [None] * dim + columns, values)
        return columns

    def _by_indices(self, node: Node, rows: Rows, build: Builder) -> list[Node]:
        """Of several rows with one target the last is kept, and eager gives each a gradient."""
        given, (base, *vectors, values) = arguments(node), tensor_operands(node)
        whole, count = tensor_of(base).shape, tensor_of(vectors[0]).shape
        if node.target in WRITES:
            dim = list(given["indices"]).index(vectors[0])
        else:
            dim = given["dim"] % len(whole)
        indexed = whole[dim : dim + len(vectors)]
        order = build.op(count, torch.int32, aten.arange.start_step, 0, *count, dtype=torch.int32)
        nobody = build.full(indexed, -1, torch.int32)
        # The same op makes the same checks.
        where = [vectors] if node.target in WRITES else [0, *vectors]
        owners = Builder(node, stays=True).like(nobody, node.target, nobody, *where, order)
        base = _cleared(base, build.op(indexed, torch.bool, aten.ge.Scalar, owners, 0), dim, build)
        winners = Builder(node, in_range=True).like(order, aten.index.Tensor, owners, vectors)
        wins = build.op(count, torch.bool, aten.eq.Tensor, winners, order)
        before = node.prev

        after = whole[dim + len(vectors) :]
        values = build.expand(values, (*whole[:dim], *count, *after))
        wins = build.view(wins, count + (1,) * len(after))
        values = build.like(values, "winners_only", values, wins)
        _make_addition(node, base, [None] * dim + vectors, values)
        added = []
        while (before := before.next) is not node:
            added.append(before)
        return added


def _loop_can_combine(node: Node, role: str) -> bool:
    """Of a user's op nothing is known but its facts."""
    if is_builtin(node):
        return True
    if role == "write" or len(traced_values(node)) != 1:
        return False
    if role != "add":
        return True
    # Each tile gets zeros for the first argument, in the shape and the dtype of the loop's total.
    (base, *others), result = tensor_operands(node), tensor_of(node)
    is_summed_as_it_is = result.dtype not in (torch.bool, torch.float16, torch.bfloat16)
    is_first = node.args[:1] == (base,)
    return bool(others) and is_first and tensor_of(base) == result and is_summed_as_it_is


def _cleared(base: Node, written: Node, dim: int, build: Builder) -> Node:
    """With what addition leaves unchanged. With 0.0, a value of -0.0 would lose its sign."""
    x, shape = tensor_of(base), tensor_of(written).shape
    written = build.view(written, shape + (1,) * (x.ndim - dim - len(shape)))
    return build.like(base, aten.masked_fill.Scalar, base, written, -0.0 if is_inexact(x) else 0)


def _make_addition(node: Node, base: Node, indices: list[Node | None], values: Node) -> None:
    node.target, node.args, node.kwargs = aten.index_put.default, (base, indices, values, True), {}
    node.meta |= {"in_range": True, "distinct": True}
