"""Follows reads and writes of tensors' memory, on behalf of the blocks that may not have run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import NoReturn

from torch import Tensor
from torch.fx import Node

from refimpl._torch_compat.patches import swapped
from refimpl.tracing.blocks.cutting import Cut
from refimpl.tracing.code.frames import Line
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.recording.recorder import Recorder

_SHARED = "it rebinds a tensor whose memory is written later, and read by another name"


class BlockMemory:
    """After `if c: x = f(x)`, the new `x` is the old one's memory only where `c` was false.

    The graph takes them to be separate. That is right unless one of them is written, and another
    then read.
    """

    def __init__(self, recorder: Recorder, refuse: Callable[[Line, str], NoReturn]) -> None:
        self._recorder, self._refuse = recorder, refuse
        self.journals: list[dict[Slot, Slot]] = []
        self.moved: dict[Node, Line] = {}
        self._given: set[Slot] = set()
        self._maybe_same: dict[Slot, dict[Slot, Line]] = {}
        self._stale: dict[Slot, Line] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        aliases = self._recorder.aliases
        with swapped((aliases, "read"), self._read), swapped((aliases, "write"), self._write):
            yield

    def may_be_the_same(self, tensors: Iterable[Tensor], line: Line) -> None:
        roots = {self._recorder.aliases.slot(tensor).root for tensor in tensors}
        # A copy that eager makes only at some sizes may be the same memory too.
        roots |= {x.root for root in roots for p in root.pairs for x in (p.copy, p.source)}
        group: dict[Slot, Line] = {}
        for root in roots:
            group |= self._maybe_same.get(root, {root: line})
        self._maybe_same |= dict.fromkeys(group, group)

    def located(self, tensor: Tensor) -> None:
        """Called when the model uses where in its memory `tensor` lies."""
        for line in self._maybe_same.get(self._recorder.aliases.slot(tensor).root, {}).values():
            self._refuse(line, "the model looks at the memory of its result")

    def is_new(self, slot: Slot, cut: Cut) -> bool:
        """Whether the innermost block, which starts at `cut`, made `slot`."""
        return not cut.is_outside(self.journals[-1].get(slot, slot).node)

    def take_back(self) -> None:
        """Undoes the writes of the innermost block."""
        for slot, was in self.journals[-1].items():
            vars(slot).update(vars(was))

    def _read(self, read: Callable[[Slot], Node], slot: Slot) -> Node:
        if slot in self._stale:
            self._refuse(self._stale[slot], _SHARED)
        if slot.node in self.moved:
            self._refuse(self.moved[slot.node], "a tensor that it makes is kept for later")
        # An input that isn't contiguous starts as a clone of its placeholder.
        if all(node.op == "placeholder" for node in slot.node.all_input_nodes) and (
            slot.node.op == "placeholder" or not slot.node.meta.get("stack_trace")
        ):
            self._given.add(slot)
        for journal in self.journals:
            if slot not in journal:
                journal[slot] = copy(slot)
        return read(slot)

    def _write(
        self, write: Callable[..., None], slot: Slot, *args: object, **kwargs: object
    ) -> None:
        for other, line in self._maybe_same.get(slot, {}).items():
            if other is not slot:
                if other in self._given:
                    self._refuse(line, _SHARED)
                self._stale[other] = line
        write(slot, *args, **kwargs)
