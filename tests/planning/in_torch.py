"""Plans a function, and runs the plan in torch: the meaning of each node that a plan may hold."""

import math

import jax
import sympy
import torch
from torch.fx import map_arg

import refimpl
from refimpl.lowerings.call import Options
from refimpl.padded import Padded
from refimpl.planning.nodes import arguments
from refimpl.planning.symbols import Shaped, traced_values
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.frame import Frame, Walk
from refimpl.runtime.program import lowering_table, planned
from tests.harness import to_jax_args


def plan_of(function, args):
    module = refimpl.trace(function, args, decompositions=lowering_table()).graph_module
    found = []

    def plan():
        frame = Frame(Walk(Options(), Bounds()), jax.random.key(0))
        found.append(planned(frame, module, list(map(Padded, to_jax_args(args)))))

    jax.eval_shape(plan)
    return found[0]


def loops_of(graph):
    return [node.args[0] for node in graph.nodes if node.target == "loop"]


def run(graph, operands, sizes=()):
    values, sizes = {}, dict(sizes)
    operands = iter(operands)
    for node in graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return list(args[0])
        value = next(operands) if node.op == "placeholder" else _call(node, args, kwargs, sizes)
        results = list(value) if isinstance(value, tuple | list) else [value]
        for i, (traced, x) in enumerate(zip(traced_values(node), results, strict=False)):
            if isinstance(traced, Shaped):
                pairs = zip(traced.shape, x.shape, strict=True)
                sizes |= {s: n for s, n in pairs if isinstance(s, sympy.Symbol) and s not in sizes}
                assert _number(traced.shape, sizes) == list(x.shape), node.format_node()
                results[i] = x.to(traced.dtype)
        values[node] = results if isinstance(value, tuple | list) else results[0]
    raise AssertionError("the graph has no output")


def _number(size, sizes):
    if isinstance(size, tuple | list):
        return [_number(each, sizes) for each in size]
    return int(size.subs(sizes)) if isinstance(size, sympy.Basic) else size


def _call(node, args, kwargs, sizes):
    if node.target == "size":
        return _number(args[0], sizes)
    if node.target == "loop":
        return _loop(*args, sizes)
    if node.target == "winners_only":
        return args[0].masked_fill(~args[1], 0)
    if node.target == "extreme_where":
        name, x, chosen, _, dims = args
        sign = 1 if name.endswith("max") else -1
        return sign * torch.where(chosen, sign * x, -math.inf).amax(dims, keepdim=True)
    args = _number(args, sizes)
    if hasattr(node.target, "namespace") and "size" in (names := list(arguments(node))):
        # A shape is that of the node's own result, which in a loop has one tile's rows.
        args[names.index("size")] = _number(traced_values(node)[0].shape, sizes)
    return node.target(*args, **kwargs)


def _loop(loop, operands, sizes):
    live = _number(loop.rows, sizes)
    tile_size = max(live, 1) if loop.schedule.mixes is None else loop.schedule.tile_sizes[-1]
    tiles = [(start, min(tile_size, live - start)) for start in range(0, max(live, 1), tile_size)]
    cleared = {end.onto for end in loop.ends}

    def results(start, count):
        cut = [
            x.narrow(place.dim, start * place.factor, count * place.factor) if place else x
            for x, place in zip(operands, loop.cuts, strict=True)
        ]
        cut = [torch.zeros_like(x) if i in cleared else x for i, x in enumerate(cut)]
        return run(loop.body, cut, sizes | {loop.tile: count})

    parts, found = zip(*(results(*tile) for tile in tiles), strict=True), []
    for end in loop.ends:
        found += _combined(end, parts, tiles, operands)
    return found + [operands[i] for i in loop.relayed]


def _combined(end, parts, tiles, operands):
    if end.kind == "rows":
        return [torch.cat(next(parts), end.place.dim)]
    values = torch.stack(next(parts))
    if end.kind in ("whole", "sum"):
        return [sum(values) + (0 if end.onto is None else operands[end.onto])]
    if end.kind == "mean":
        counts = [count for _, count in tiles]
        return [sum(x * count for x, count in zip(values, counts, strict=True)) / sum(counts)]
    beside = torch.stack(next(parts))
    best, tile = (torch.max if end.kind.endswith("max") else torch.min)(values, 0)
    if end.place is None:
        return [best]
    starts = torch.tensor([start * end.place.factor for start, _ in tiles])
    return [best, beside.gather(0, tile[None])[0] + starts[tile]]
