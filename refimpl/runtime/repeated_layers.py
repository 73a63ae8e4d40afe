"""Lowers a repeated layer to one function, which each repetition calls with its own tensors.

The first layer is walked as any node is. That settles every capacity, and raises whatever lowering
would. The others can then differ from it only in their tensors, their keys and their checks' nodes.
"""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import jax
import numpy as np
import torch
from torch.fx import Graph, Node, map_arg

from refimpl.lowerings.registry import LOWERINGS
from refimpl.padded import Extent, Padded, expect_padded, resized
from refimpl.planning.repeated_layers import (
    Layer,
    Repeat,
    is_tensor,
    repeats_in,
    shared_checkpoints,
)
from refimpl.planning.symbols import new_symbols, tensors_of
from refimpl.runtime import checkpoints, scalars
from refimpl.runtime.checks import Check, CheckList
from refimpl.runtime.frame import Frame
from refimpl.runtime.layer_calls import as_layer
from refimpl.runtime.node_call import description, shown_to_lowering
from refimpl.tracing.origin import as_traced, checkpoints_of

aten = torch.ops.aten

_ON_NUMBERS = {*scalars.SCALAR_OPS, *scalars.SIZE_READERS, aten._assert_scalar.default, "size"}
# These refuse a gradient once it is asked for, and must then name their own layer.
_MAY_REFUSE_LATER = {torch.ops.refimpl.opaque_backward.default, aten.geqrf.default}
_PLANNED = ("placement", "leaves_loop", "scatters_onto_0")

# A function must save lowering more nodes than this. With `math.inf`, none is shared.
LEAST_SAVED: float = 32


class SharingLayers:
    """Visits a graph's nodes for one walk, which meets a loop's body once for each size."""

    def __init__(self) -> None:
        self._found: dict[Graph, tuple[list[Node], list[Repeat]]] = {}

    def __call__(self, frame: Frame, graph: Graph) -> None:
        if graph not in self._found:
            nodes = [node for node in graph.nodes if node.op.startswith("call_")]
            kinds = list(map(_kind, nodes)) if len(nodes) > LEAST_SAVED else []
            self._found[graph] = nodes, repeats_in(nodes, kinds, LEAST_SAVED)
        (nodes, repeats), done = self._found[graph], 0
        for repeat in repeats:
            _visit(frame, nodes[done : repeat.start])
            _run(frame, repeat)
            done = repeat.end
        _visit(frame, nodes[done:])


def _visit(frame: Frame, nodes: Sequence[Node]) -> None:
    for blocks, run in groupby(nodes, checkpoints_of):
        with checkpoints.inside(blocks):
            frame.visit(run)


def _kind(node: Node) -> Hashable:
    """A node that makes a size, or that runs a graph, is of a kind of its own."""
    if node.target not in _ON_NUMBERS:
        is_op = node.target in LOWERINGS or node.target is operator.getitem
        if not (is_op and tensors_of(node)) or node.target in _MAY_REFUSE_LATER:
            return node
    if new_symbols(node):
        return node
    # By `repr`, since 0.0 == -0.0 == False.
    constants = repr(map_arg((node.args, node.kwargs), lambda _: "%"))
    values = tuple(description(x.meta.get("val")) for x in (node, *node.all_input_nodes))
    return node.target, constants, values, *map(node.meta.get, _PLANNED), shown_to_lowering(node)


def _run(frame: Frame, repeat: Repeat) -> None:
    first, *others = repeat.layers
    before = frame.keys_drawn
    _visit(frame, first.nodes)
    draws = frame.keys_drawn - before
    function = _Function(frame, repeat)
    conditions = []
    for layer in others:
        drawn = np.uint32(frame.keys_drawn) if draws else None
        with checkpoints.inside(shared_checkpoints(layer.nodes)):
            buffers = [frame.read_tensor(x).data for x in layer.operands if is_tensor(x)]
            results, checked = function.call(buffers, drawn)
        conditions.append(checked)
        frame.keys_drawn += draws
        for node, model in zip(layer.nodes, first.nodes, strict=True):
            frame.values[node] = frame.values[model]
            frame.walk.lowered_as[as_traced(node)] = as_traced(model)
            if frame.is_noted:
                frame.note(node)
        for place, data, like in zip(repeat.results, results, function.results, strict=True):
            frame.values[layer.nodes[place]] = Padded(data, like.sizes)
    # These come last, so that the calls follow each other with nothing between them.
    for layer, checked in zip(others, conditions, strict=True):
        for (place, check, backstop), (ok, *observed) in zip(function.checks, checked, strict=True):
            own = replace(check, node=layer.nodes[place])
            frame.checks.add(ok, own, *observed, backstop=backstop)


class _Function:
    """`call(buffers, keys drawn so far)` gives a layer's results, and what its `checks` found."""

    def __init__(self, frame: Frame, repeat: Repeat) -> None:
        self._frame, self._places = frame, repeat.results
        first, self._layer = repeat.layers[:2]
        self._operands = [
            frame.read(x) if is_tensor(x) else frame.values[x] for x in self._layer.operands
        ]
        self.results = [frame.read_tensor(first.nodes[place]) for place in repeat.results]
        self.checks: list[tuple[int, Check, bool]] = []
        self.call = as_layer(self._walk)

    def _walk(
        self, buffers: list[jax.Array], keys_drawn: jax.Array | None
    ) -> tuple[list[jax.Array], list[list[Any]]]:
        outer, layer, given = self._frame, self._layer, iter(buffers)
        frame = Frame(outer.walk, outer.key, outer.sizes.fork(), checks := _LayerChecks(layer))
        frame.capacities.inherit(outer.capacities)
        frame.is_noted, frame.keys_drawn = False, 0 if keys_drawn is None else keys_drawn
        for node, x in zip(layer.operands, self._operands, strict=True):
            frame.values[node] = (
                Padded(next(given), expect_padded(x).sizes) if is_tensor(node) else x
            )
        _visit(frame, layer.nodes)
        self.checks = checks.listed
        pairs = zip(self._places, self.results, strict=True)
        return [
            resized(frame.read_tensor(layer.nodes[i]).data, x.shape) for i, x in pairs
        ], checks.found


class _LayerChecks(CheckList):
    """Leaves the checks unnumbered, for each layer to enter as its own."""

    def __init__(self, layer: Layer) -> None:
        super().__init__([])
        self._nodes = layer.nodes
        self.listed: list[tuple[int, Check, bool]] = []
        self.found: list[list[Extent]] = []

    def add(
        self, ok: jax.Array | bool, check: Check, *observed: Extent, backstop: bool = False
    ) -> None:
        if ok is not True:
            self.listed.append((self._nodes.index(check.node), check, backstop))
            self.found.append([ok, *observed])
