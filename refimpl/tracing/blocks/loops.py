"""Loops whose length only the data knows: rolled, or a fixed run of blocks that may be skipped.

`for e in hit.nonzero()` is `for e in range(len(hit)): if hit[e]`. Each `e` is then a constant, so
it can pick a module from a list, and no count or subset of hits makes a path.
"""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor
from torch.fx import Node

from refimpl._torch_compat import check_that
from refimpl.decomps.checks import known
from refimpl.tracing.blocks.flow import Block, flow_at
from refimpl.tracing.blocks.merger import Merger, has_hint
from refimpl.tracing.blocks.open_blocks import Start
from refimpl.tracing.blocks.rolling import Rolling, may_roll
from refimpl.tracing.code.frames import Line, unwatched

aten = torch.ops.aten

_MOST_CANDIDATES = 512
_MOST_STEPS_IN_ONE_PATH = 64
_KEEP_THE_ORDER = {
    *(aten.alias, aten.clone, aten.detach, aten.permute, aten.select, aten.slice, aten.squeeze),
    *(aten.t, aten.transpose, aten.unsqueeze, aten.view, aten._to_copy, aten.unbind),
}
_SORTED_DISTINCT = {aten._unique2, aten._unique}


@dataclass(frozen=True)
class Steps:
    """Step `i` gives `item(i)`, if `taken(i)` where there is such a test, up to `count`.

    Items that are copies, where eager has views of `stands_for`, serve while nothing is written.
    """

    count: int | SymInt
    taken: Callable[[int], bool | SymBool] | None
    item: Callable[[int], Any]
    stands_for: Tensor | None = None


@dataclass(frozen=True)
class LoopStandIn:
    """Stands in for an iterable. If its loop can't be blocks, each length is a path."""

    merger: Merger
    frame: FrameType
    steps: Callable[[], Steps]
    plainly: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[object]:
        flow, at = flow_at(self.frame)
        with unwatched():
            if flow.name(at) != "GET_ITER" or not self.merger.blocks.may_open:
                return iter(self.plainly())
            return self._items(self.steps())

    def _items(self, steps: Steps) -> Iterator[object]:
        # Before Python 3.12 a comprehension has a frame of its own.
        merger, frame = self.merger, sys._getframe(1)
        (flow, at), line = flow_at(frame), Line.of(frame)
        with unwatched():
            block = flow.block_of_for(at) if frame is self.frame else None
            body = block or flow.block_of_comprehension(at)
            if body and steps.taken is None and may_roll(merger, line, steps.count):
                rolling = Rolling(merger, frame, body, None if block else self.frame)
                items = rolling.items(steps.count, steps.item)
            elif block and merger.blocks.may_merge(line) and not has_hint(steps.count):
                items = _unrolled(merger, frame, block, steps)
            else:
                items = iter(self.plainly())
        yield from items


def counting(count: int | SymInt, item: Callable[[Any], object]) -> Steps:
    return Steps(count, None, item)


def rows_of(merger: Merger, x: Tensor) -> Steps:
    maker = None if has_hint(x.shape[0]) else _maker(merger.recorder.nodes(x), x)
    count, present = _candidates(merger, maker) if maker else (0, None)
    if present is None:
        return counting(x.shape[0], lambda step: x[step])
    options: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    return Steps(
        count,
        lambda step: present(step).item(),  # type: ignore[arg-type, return-value]
        lambda step: torch.full(x.shape[1:], step, **options),
        stands_for=x,
    )


def numbers_of(merger: Merger, x: Tensor) -> Steps:
    rows = rows_of(merger, x)
    return replace(rows, item=lambda step: rows.item(step).tolist(), stands_for=None)


def _maker(node: Node, x: Tensor) -> Node | None:
    """The `nonzero` or `unique` whose result `x` is, as a column and in the same order."""
    if x.dtype not in (torch.int64, torch.int32) or not known(x.numel() == x.shape[0]):
        return None
    while True:
        packet = getattr(node.target, "overloadpacket", None)
        if packet is aten.nonzero or packet in _SORTED_DISTINCT:
            return node
        if node.target is operator.getitem:
            if node.args[1] != 0:
                return None
        elif packet not in _KEEP_THE_ORDER:
            return None
        node = node.all_input_nodes[0]
        val = node.meta["val"]
        if isinstance(val, Tensor) and val.dtype not in (torch.int64, torch.int32):
            return None
        if isinstance(val, Tensor) and not known(val.numel() == x.shape[0]):
            return None


def _candidates(merger: Merger, maker: Node) -> tuple[Any, Callable[[int], Tensor] | None]:
    """How many values the result of `maker` is drawn from, and how to tell if it has one."""
    source = merger.recorder.aliases.tensor(maker.all_input_nodes[0])
    if maker.target is aten.nonzero.default:
        if source.ndim != 1 or not known(source.shape[0] <= _MOST_CANDIDATES):
            return 0, None
        mask = source != 0
        return mask.shape[0], lambda step: mask[step]
    if not ((source >= 0) & (source < _MOST_CANDIDATES)).all():
        return 0, None
    count = torch.cat([source.flatten() + 1, source.new_zeros(1)]).max().item()
    check_that(count <= _MOST_CANDIDATES)
    return count, lambda step: (source == step).any()


def _unrolled(merger: Merger, frame: FrameType, block: Block, steps: Steps) -> Iterator[object]:
    """The items, each in a block of its own where the loop in `frame` allows that."""
    blocks, profile, line = merger.blocks, merger.profile, Line.of(frame)
    slot = merger.recorder.aliases.slot
    is_short = known(steps.count <= _MOST_STEPS_IN_ONE_PATH)
    for step in itertools.count():
        with unwatched():
            merges = blocks.can_merge(line) and step < profile.ends.get(line, step + 1)
            # A long loop may end at each power of two, which bounds both paths and wasted steps.
            may_end = not merges or (not is_short and step >= 8 and step.bit_count() == 1)
            if known(steps.count <= step) or (may_end and not merger.goes_on(steps.count, step)):
                return
            taken = steps.taken(step) if steps.taken else steps.count > step
            if not known(taken) and merges:
                merger.enter(Start.of(frame), block, taken, step)  # type: ignore[arg-type]
            elif taken:
                blocks.ran.add(line)
            else:
                continue
            item = steps.item(step)
            shared = () if steps.stands_for is None else (item, steps.stands_for)
            blocks.memory.may_be_the_same(shared, line)
            values = [(root, root.node) for root in (slot(x).root for x in shared)]
        yield item
        if any(root.node is not node for root, node in values):
            blocks.refuse(line, "it writes to the tensor that it loops over")
