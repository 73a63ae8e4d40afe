"""Follows which tensors share memory, so that a write can become a new value for each of them.

Every tensor that the model holds has a `Slot` with the node of its present value. A view's slot
also knows its base. A write is scattered up to the root, and other views are taken again when
they are next read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from refimpl._torch_compat import FakeTensor, is_alias_of
from refimpl.errors import TraceError
from refimpl.tracing.recording.fakes import is_symbolic
from refimpl.tracing.recording.graphs import Body, Graphs
from refimpl.tracing.recording.held_gradients import HeldGradients
from refimpl.tracing.recording.views import Footprint, View, with_strides_of

aten = torch.ops.aten


@dataclass(eq=False)
class Slot:
    node: Node
    body: Body | None  # Where it may be written: nowhere, for the input of a branch or loop.
    base: "Slot | None" = None
    view: View | None = None
    taken_from: Node | None = None
    pairs: list["Pair"] = field(default_factory=list)
    is_rebound: bool = False  # An input or a weight that now has its base's memory.
    is_data: bool = False  # Taken by `.data`, so autograd doesn't learn of a write through it.

    @property
    def root(self) -> "Slot":
        """The tensor that it views. A rebound one is its own, as the caller gets it back whole."""
        return self.base.root if self.base and not self.is_rebound else self

    @property
    def hides_writes(self) -> bool:
        return self.is_data or (self.base is not None and self.base.hides_writes)

    @property
    def overlaps(self) -> list[View]:
        """The views on the way to its memory that may show one element twice."""
        if self.base is None or self.view is None:
            return []
        own = self.view.may_overlap(self.base.node.meta["val"], self.node.meta["val"])
        return [self.view] * own + self.base.overlaps

    def is_all_of(self, other: "Slot") -> bool:
        """Whether it is `other`, or a view of it with each element in the same place."""
        if self is other or self.base is None or self.view is None:
            return self is other
        val, base = self.node.meta["val"], self.base.node.meta["val"]
        in_order = self.view.op in (aten.alias.default, aten.detach.default, aten.view.default)
        return in_order and str(val.shape) == str(base.shape) and self.base.is_all_of(other)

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
        # The slot in which each input and weight came.
        self._homes: dict[int, Slot] = {}
        # For a value that an untracked write made, the earlier one whose gradient it has.
        self._histories: dict[Node, Node] = {}
        self._copies: dict[Node, Node] = {}
        self.written: set[Slot] = set()
        self.gradients = HeldGradients()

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
        is_new_root = id(tensor) not in self._slots and slot.base is None
        if is_new_root and slot.node.op == "placeholder" and slot.body is self._graphs.root:
            self._homes[id(tensor)] = slot
        self._slots[id(tensor)] = (tensor, slot)
        return tensor

    def is_given(self, tensor: Tensor) -> bool:
        """Whether it is an input or a weight, which outlives the call."""
        self.slot(tensor)
        return id(tensor) in self._homes

    def given(self) -> dict[Slot, Tensor]:
        """The inputs and weights that still have the memory that they came with."""
        homes = ((self._slots[key], home) for key, home in self._homes.items())
        return {home: tensor for (tensor, slot), home in homes if slot is home and not home.base}

    def end_history(self, slot: Slot) -> None:
        """For a tensor that keeps its own place in autograd, if it got no history by a write."""
        first = self._histories.get(node := self.read(slot))
        if first is not None and first.op == "placeholder":
            slot.node = self._graphs.detached(node)

    def tensor(self, node: Node) -> Tensor:
        """A tensor of this value that shares memory with no other."""
        val = node.meta["val"]
        if id(val) in self._slots:
            val = self._graphs.fakes.like(val)
        else:
            self._first_nodes[id(val)] = node
        self._slots[id(val)] = (val, Slot(node, self._graphs.body))
        return val

    def node(self, tensor: Tensor) -> Node:
        return self.read(self.slot(tensor))

    def as_view(self, result: Tensor, base: Tensor, view: View) -> Tensor:
        """`result`, marked as a view of `base` even if it was computed as a copy."""
        parent = self.slot(base)
        if result is not base and self.slot(result).root is parent.root:
            return result
        node, whole = self.node(result), self.read(parent)
        result = self.tensor(node) if result is base else result
        return self.assign(result, Slot(node, self._graphs.body, parent, view, whole))

    def track(self, tensor: Tensor, leaf: Node) -> None:
        """Gives `tensor` the gradient of `leaf`, which had none so far, and keeps its value."""
        users = list(leaf.users)
        self._graphs.differentiable.add(leaf)
        if users:
            with self._graphs.inside(self._graphs.root), leaf.graph.inserting_before(min(users)):
                detached = self._graphs.detached(leaf)
            leaf.replace_all_uses_with(detached, lambda user: user is not detached)
        if (slot := self.slot(tensor)).node is not leaf:
            slot.node = self._replacement(leaf, self.tensor(slot.node), tracked=False)

    def become(self, tensor: Tensor, other: Tensor) -> None:
        """Gives `tensor` the shape and memory of `other`, as `squeeze_` or `out=` does."""
        self.lay_out(tensor, other)
        self.assign(tensor, self.slot(other))

    def rebind(self, tensor: Tensor, other: Tensor, history: Node) -> None:
        """Gives `tensor` the memory of `other` and the gradient of `history`, as `.data =` does.

        Its views keep the old memory. An input or a weight keeps its layout.
        """
        old, source, home = self.slot(tensor), self.slot(other), self._homes.get(id(tensor))
        if self._is_already(old, source, history):
            return
        value = self.read(source)
        self._leave(old, is_home=old is home)
        if home and self._is_already(home, source, history):
            self._return_to(home)
            self.assign(tensor, home)
            return
        new = self._keeping_history(history, self.tensor(value))
        new = with_strides_of(tensor if home else other, new)
        node, view = self.node(new), View(aten.detach.default)
        self._histories[node] = self._histories.get(history, history)
        if home is None:
            self.lay_out(tensor, other)
        slot = Slot(node, self._graphs.body, source, view, value, is_rebound=home is not None)
        self.assign(tensor, slot)

    def _is_already(self, slot: Slot, source: Slot, history: Node) -> bool:
        return source.is_all_of(slot) and self._history(history) is self._history(self.read(slot))

    def _leave(self, slot: Slot, is_home: bool) -> None:
        """Moves the memory to a slot beneath, which also shows a merged block that it was left."""
        node, memory = self.read(slot), Slot(slot.node, slot.body)
        _move(slot, memory)
        if is_home:
            # The graph will write the new value over the old one, which may still be a result.
            memory.node = self._graphs.call(aten.clone.default, (node,), {})
            self._copies[memory.node] = node
            self._histories[memory.node] = self._histories.get(node, node)
        slot.base, slot.view, slot.taken_from = memory, View(aten.alias.default), node

    def _return_to(self, home: Slot) -> None:
        assert home.base is not None
        _move(home.base, home)
        home.node = self._copies.get(home.node, home.node)

    def _history(self, node: Node) -> Node | None:
        while node.target is aten.alias.default:
            node = node.all_input_nodes[0]
        node = self._histories.get(node, node)
        return node if node in self._graphs.differentiable else None

    def lay_out(self, tensor: Tensor, other: Tensor) -> None:
        fakes = self._graphs.fakes
        if (first := self._first_nodes.pop(id(tensor), None)) is not None:
            first.meta["val"] = fakes.like(tensor)
        fakes.run(setattr, tensor, "data", other if fakes.is_our_fake(other) else fakes.like(other))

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
        if slot.is_rebound:
            node = self._replacement(slot.node, taken, tracked=not slot.view.detaches)
        else:
            node = self.node(
                self._keeping_history(slot.node, taken) if slot.view.detaches else taken
            )
        if slot.body is self._graphs.body:
            slot.node, slot.taken_from = node, base
        return node

    def write(
        self, slot: Slot, value: Tensor, *, tracked: bool, footprint: Footprint | None = None
    ) -> None:
        """Stores `value`. A write that autograd doesn't track leaves the gradient as it was.

        A slot with `overlaps` needs the write's `footprint`.
        """
        with torch.enable_grad():
            old = self.read(slot)
            if slot.base is None or slot.view is None:
                slot.node = self._replacement(old, value, tracked)
                self.written.add(slot)
                for pair in slot.pairs:
                    pair.written = slot
                return
            base, overlaps = self.tensor(self.read(slot.base)), slot.overlaps
            if footprint is not None and overlaps:
                whole, footprint = slot.view.put_part(base, value, footprint)
            else:
                whole = slot.view.put(base, value)
            self.write(
                slot.base, whole, tracked=tracked and not slot.view.detaches, footprint=footprint
            )
            if slot.view.detaches:
                slot.node = self._replacement(old, value, tracked)
                slot.taken_from = None if overlaps else self.read(slot.base)

    def _replacement(self, old: Node, value: Tensor, tracked: bool) -> Node:
        value = with_strides_of(self.tensor(old), value)
        if tracked:
            return self.node(value)
        node = self.node(with_strides_of(self.tensor(old), self._keeping_history(old, value)))
        self._histories[node] = self._histories.get(old, old)
        return node

    def _keeping_history(self, old: Node, value: Tensor) -> Tensor:
        """`value`, with the gradient of `old`."""
        bare = self._graphs.detached(self.node(value))
        if old not in self._graphs.differentiable:
            return self.tensor(bare)
        with torch.enable_grad():
            before = self.tensor(old).to(value.dtype)
            zero = before.detach() - before
            joined = self.tensor(bare) - torch.where(zero == 0, zero, 0)
        # What needs no gradient reads past these ops, so they are dropped unless something does.
        self._graphs.body.detached[self.node(joined)] = bare
        return joined

    def _settle(self, pair: Pair) -> None:
        for slot in (pair.copy, pair.source.root):
            slot.pairs = [other for other in slot.pairs if other is not pair]
        if pair.aliases():
            copy = pair.copy
            copy.base, copy.view = pair.source, View(aten.alias.default)
            copy.taken_from = pair.taken_from
            if pair.written is copy:
                self.write(copy, self.tensor(copy.node), tracked=True)


def _move(slot: Slot, to: Slot) -> None:
    """Lets `to` stand for the memory that `slot` stood for."""
    vars(to).update(vars(slot))
    slot.pairs = []
    for pair in to.pairs:
        if pair.copy is slot:
            pair.copy = to
        if pair.written is slot:
            pair.written = to
