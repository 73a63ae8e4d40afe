"""Follows which tensors share memory, so that a write can become a new value for each of them.

Every tensor that the model holds has a `Slot` with the node of its present value. A view's slot
also knows its base. A write is scattered up to the root, and other views are taken again when
they are next read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from refimpl._torch_compat import FakeTensor, OpOverload, is_alias_of
from refimpl.decomps.checks import known
from refimpl.decomps.strides import is_dense
from refimpl.errors import TraceError
from refimpl.tracing.fakes import is_symbolic
from refimpl.tracing.graphs import Body, Graphs

aten = torch.ops.aten


@dataclass(frozen=True)
class View:
    """`op(base, *args, **kwargs)`, or item `index` of that."""

    op: OpOverload
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    index: int | None = None
    grad_enabled: bool = True

    @property
    def detaches(self) -> bool:
        return self.op is aten.detach.default or not self.grad_enabled

    def take(self, base: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.grad_enabled):
            result = self.op(base, *self.args, **self.kwargs)
        return result if self.index is None else result[self.index]

    def put(self, base: Tensor, value: Tensor) -> Tensor:
        """`base`, with `value` in the place of this view."""
        match self.op.overloadpacket:
            case aten.view if self.op is aten.view.dtype:
                return value.contiguous().view(base.dtype)
            case aten.alias | aten.detach | aten.view | aten.squeeze | aten.unsqueeze:
                return value.reshape(base.shape)
            case aten.t | aten.transpose | aten._conj | aten._neg_view:
                return self.op(value, *self.args)
            case aten.permute:
                dims = [dim % base.ndim for dim in self.args[0]]
                return value.permute([dims.index(dim) for dim in range(base.ndim)])
            case aten.slice:
                return aten.slice_scatter(base, value, *self.args)
            case aten.select:
                return aten.select_scatter(base, value, *self.args)
            case aten.view_as_real:
                return torch.view_as_complex(value.contiguous())
            case aten.view_as_complex:
                return torch.view_as_real(value)
        positions = torch.arange(base.numel(), device=base.device).view(base.shape)
        covered = self.take(_with_strides_of(base, positions))
        return base.reshape(-1).index_put([covered], value).reshape(base.shape)


@dataclass(eq=False)
class Slot:
    node: Node
    body: Body | None  # Where it may be written: nowhere, for the input of a branch or loop.
    base: "Slot | None" = None
    view: View | None = None
    taken_from: Node | None = None
    pairs: list["Pair"] = field(default_factory=list)

    @property
    def root(self) -> "Slot":
        return self.base.root if self.base else self

    @property
    def is_plain_view(self) -> bool:
        """Whether it is a view whose fake has eager's offset into its root, and its gradient."""
        if self.base is None or self.view is None or self.view.detaches:
            return False
        val, base = self.node.meta["val"], self.base.node.meta["val"]
        exact = (
            is_alias_of(val, base) and not is_symbolic(self.view.args) and val.dtype == base.dtype
        )
        return exact and (self.base.base is None or self.base.is_plain_view)


@dataclass(eq=False)
class Pair:
    """A copy that eager would not have made at some sizes. It matters only after a write."""

    copy: Slot
    source: Slot
    aliases: Callable[[], bool]
    taken_from: Node
    written: Slot | None = None


class Aliases:
    def __init__(self, graphs: Graphs, lift: Callable[[Tensor], Node]) -> None:
        self._graphs, self._lift = graphs, lift
        self._slots: dict[int, tuple[Tensor, Slot]] = {}
        self._first_nodes: dict[int, Node] = {}

    def slot(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self._slots:
            if isinstance(tensor, FakeTensor):
                raise TraceError(
                    "the model uses a fake tensor that another trace left behind. "
                    "Build the model again, or delete the attribute that holds it."
                )
            self.assign(tensor, Slot(self._lift(tensor), self._graphs.root))
        return self._slots[id(tensor)][1]

    def assign(self, tensor: Tensor, slot: Slot) -> Tensor:
        self._slots[id(tensor)] = (tensor, slot)
        return tensor

    def tensor(self, node: Node) -> Tensor:
        """A tensor of this value that shares memory with no other."""
        val = node.meta["val"]
        if id(val) in self._slots:
            val = self._graphs.fakes.like(val)
        else:
            self._first_nodes[id(val)] = node
        return self.assign(val, Slot(node, self._graphs.body))

    def node(self, tensor: Tensor) -> Node:
        return self.read(self.slot(tensor))

    def as_view(self, result: Tensor, base: Tensor, view: View) -> Tensor:
        """`result`, marked as a view of `base` even if it was computed as a copy."""
        parent = self.slot(base)
        if result is not base and self.slot(result).root is parent.root:
            return result
        node = self.node(result)
        result = self.tensor(node) if result is base else result
        return self.assign(result, Slot(node, self._graphs.body, parent, view, self.read(parent)))

    def become(self, tensor: Tensor, other: Tensor) -> None:
        """Gives `tensor` the shape and memory of `other`, as `squeeze_` or `out=` does."""
        if (first := self._first_nodes.pop(id(tensor), None)) is not None:
            first.meta["val"] = self._graphs.fakes.like(tensor)
        self._graphs.fakes.run(setattr, tensor, "data", other)
        self.assign(tensor, self.slot(other))

    def pair(self, copy: Tensor, source: Tensor, aliases: Callable[[], bool]) -> None:
        if id(copy) in self._slots and id(source) in self._slots:
            pair = Pair(self.slot(copy), self.slot(source), aliases, self.node(source))
            pair.copy.pairs.append(pair)
            pair.source.root.pairs.append(pair)

    def read(self, slot: Slot) -> Node:
        for pair in [p for p in slot.pairs if p.written not in (None, slot)]:
            self._settle(pair)
        if slot.base is None or slot.view is None:
            return slot.node
        base = self.read(slot.base)
        if base is slot.taken_from:
            return slot.node
        taken = slot.view.take(self.tensor(base))
        if slot.view.detaches:
            taken = self._keeping_history(slot.node, taken)
        node = self.node(taken)
        if slot.body is self._graphs.body:
            slot.node, slot.taken_from = node, base
        return node

    def write(self, slot: Slot, value: Tensor, *, tracked: bool) -> None:
        """Stores `value`. A write that autograd doesn't track leaves the gradient as it was."""
        with torch.enable_grad():
            old = self.read(slot)
            if slot.base is None or slot.view is None:
                slot.node = self._replacement(old, value, tracked)
                for pair in slot.pairs:
                    pair.written = slot
                return
            whole = slot.view.put(self.tensor(self.read(slot.base)), value)
            self.write(slot.base, whole, tracked=tracked and not slot.view.detaches)
            if slot.view.detaches:
                slot.node = self._replacement(old, value, tracked)
                slot.taken_from = self.read(slot.base)

    def _replacement(self, old: Node, value: Tensor, tracked: bool) -> Node:
        if not tracked:
            value = self._keeping_history(old, value)
        if not _same_strides(old.meta["val"], value):
            value = _with_strides_of(self.tensor(old), value)
        return self.node(value)

    def _keeping_history(self, old: Node, value: Tensor) -> Tensor:
        """`value`, with the gradient of `old`."""
        value = self.tensor(self._graphs.detached(self.node(value)))
        if old not in self._graphs.differentiable:
            return value
        with torch.enable_grad():
            before = self.tensor(old)
            zero = before.detach() - before
            return value - torch.where(zero == 0, zero, 0)

    def _settle(self, pair: Pair) -> None:
        for slot in (pair.copy, pair.source.root):
            slot.pairs = [other for other in slot.pairs if other is not pair]
        if pair.aliases():
            copy = pair.copy
            copy.base, copy.view = pair.source, View(aten.alias.default)
            copy.taken_from = pair.taken_from
            if pair.written is copy:
                self.write(copy, self.tensor(copy.node), tracked=True)


def _same_strides(a: Tensor, b: Tensor) -> bool:
    layout = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(known(size == 1) or known(ours == theirs) for size, ours, theirs in layout)


def _with_strides_of(model: Tensor, value: Tensor) -> Tensor:
    """Later views were taken from the old layout, so a new value must have it too."""
    if _same_strides(model, value):
        return value
    if is_dense(model, range(model.ndim)):
        return value.clone(memory_format=torch.contiguous_format)
    if model.dtype != value.dtype:
        model = torch.empty_like(model, dtype=value.dtype)
    return aten.copy(model, value)
