"""Finds the stretches of a graph that repeat one run of ops on other tensors, as layers do."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np
from torch.fx import Node, map_arg

from refimpl.planning.symbols import TENSORS
from refimpl.tracing.origin import checkpoints_of

_MOST_PERIODS_TO_TRY = 32


class Layer(NamedTuple):
    """`operands` are the nodes that it reads from outside, in the order of their first use."""

    nodes: Sequence[Node]
    operands: list[Node]


class Repeat(NamedTuple):
    """`results` are the places, within a layer, of the tensors that are read from outside any."""

    start: int
    layers: list[Layer]
    results: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.layers) * len(self.layers[0].nodes)


def repeats_in(nodes: Sequence[Node], kinds: Sequence[Hashable], least: float) -> list[Repeat]:
    """In order, and apart. Each has over `least` nodes beyond those of its first two layers.

    Nodes of one kind do the same to their operands. A layer holds whole checkpointed blocks, or
    lies within one.
    """
    numbers: dict[Hashable, int] = {}
    # How many blocks a cut before each node would split.
    splits = [len(shared_checkpoints(nodes[i - 1 : i + 1])) if i else 0 for i in range(len(kinds))]
    marked = zip(kinds, splits, (len(checkpoints_of(node)) for node in nodes), strict=False)
    text = np.array([numbers.setdefault(kind, len(numbers)) for kind in marked])
    is_free, found = np.ones(len(nodes), bool), []
    for period in _periods(text.tolist()):
        matches = (text[period:] == text[:-period]) & is_free[period:] & is_free[:-period]
        edges = np.flatnonzero(np.diff(matches, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            if end - start - period <= least:
                continue
            start += int(np.argmin(splits[start : start + period]))
            for repeat in _wired_alike(nodes, start, end + period, period):
                span = slice(repeat.start, repeat.end)
                if (len(repeat.layers) - 2) * period > least and is_free[span].all():
                    is_free[span] = False
                    found.append(repeat)
    return sorted(found, key=lambda repeat: repeat.start)


def shared_checkpoints(nodes: Sequence[Node]) -> tuple[int, ...]:
    levels = zip(*map(checkpoints_of, nodes), strict=False)
    return tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _periods(text: list[int]) -> list[int]:
    """The distances at which a kind comes again, with those first that span most of the graph."""
    last: dict[int, int] = {}
    spans: Counter[tuple[int, int]] = Counter()
    for place, kind in enumerate(text):
        if kind in last:
            spans[kind, place - last[kind]] += place - last[kind]
        last[kind] = place
    periods = dict.fromkeys(period for (_, period), _ in spans.most_common())
    return list(periods)[:_MOST_PERIODS_TO_TRY]


def _wired_alike(nodes: Sequence[Node], start: int, end: int, period: int) -> Iterator[Repeat]:
    while start < end and any(map(_has_parts, nodes[start].all_input_nodes)):
        start += 1
    wired = [_wiring(nodes[i : i + period]) for i in range(start, end - period + 1, period)]
    for _, alike in groupby(wired, key=lambda pair: pair[0]):
        layers = [layer for _, layer in alike]
        leaving = {place: x for layer in layers for place, x in _leaving(layer)}
        if not any(map(_has_parts, [*layers[0].operands, *leaving.values()])):
            yield Repeat(start, layers, sorted(i for i, x in leaving.items() if is_tensor(x)))
        start += len(layers) * period


def _wiring(nodes: Sequence[Node]) -> tuple[list[Hashable], Layer]:
    """Where each argument comes from. A number with no traced value is told by its node."""
    places: dict[Node, Hashable] = {node: place for place, node in enumerate(nodes)}
    read: list[Node] = []
    for node in nodes:
        map_arg((node.args, node.kwargs), read.append)
    operands = [x for x in dict.fromkeys(read) if x not in places]
    places |= {x: x if x.meta.get("val") is None else ~i for i, x in enumerate(operands)}
    return [places[x] for x in read], Layer(nodes, operands)


def _leaving(layer: Layer) -> Iterator[tuple[int, Node]]:
    own = set(layer.nodes)
    return ((place, x) for place, x in enumerate(layer.nodes) if not own.issuperset(x.users))


def _has_parts(node: Node) -> bool:
    return isinstance(node.meta.get("val"), tuple | list)


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), TENSORS)
