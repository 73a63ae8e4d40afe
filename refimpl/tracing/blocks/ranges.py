"""The range of a tensor's elements, as far as the ops that made it show: clipped boxes have one."""

import math
import operator
from collections.abc import Callable
from itertools import product

import torch
from torch.fx import Node

from refimpl.tracing.recording.graphs import Graphs

aten = torch.ops.aten

Range = tuple[float, float]

_ANY: Range = (-math.inf, math.inf)
# Their results hold nothing but elements of the operands at these places.
_MOVES: dict[object, tuple[int, ...]] = {
    **dict.fromkeys([aten.alias, aten.clone, aten.detach, aten.view, aten.permute], (0,)),
    **dict.fromkeys([aten.expand, aten.squeeze, aten.unsqueeze, aten.select, aten.slice], (0,)),
    **dict.fromkeys([aten.index, aten.index_select, aten.gather, aten.flip, aten.cat], (0,)),
    **dict.fromkeys([aten.split_with_sizes, aten.unbind, aten.amax, aten.amin], (0,)),
    **dict.fromkeys([aten.select_scatter, aten.slice_scatter], (0, 1)),
    **dict.fromkeys([aten.copy, aten.full, aten.full_like], (1,)),
    aten.scalar_tensor: (0,),
    aten.index_put: (0, 2),
    aten.where: (1, 2),
    operator.getitem: (0,),
}
_MONOTONIC: dict[object, Callable[..., float]] = {
    **{aten.add: operator.add, aten.sub: operator.sub, aten.neg: operator.neg},
    **{aten.mul: lambda a, b: a * b if a and b else 0, aten.maximum: max, aten.minimum: min},
}
_ROUNDINGS = {aten.ceil, aten.floor, aten.round, aten.trunc, aten._to_copy}


def range_of(node: Node, graphs: Graphs) -> Range:
    """Whole numbers that enclose it despite rounding, unless it is NaN or has overflowed."""
    known: dict[Node, Range] = {}

    def of(value: object) -> Range:
        if isinstance(value, list | tuple):
            return _hull(*(end for each in value for end in of(each)))
        if not isinstance(value, Node) or value in graphs.carries:
            return (value, value) if isinstance(value, int | float) else _ANY
        if value not in known:
            known[value] = _of_constant(value, graphs) or _of_op(value, of)
        return known[value]

    low, high = of(node)
    return _outwards(low, -1), _outwards(high, 1)


def _of_constant(node: Node, graphs: Graphs) -> Range | None:
    val = node.meta.get("val")
    if isinstance(val, torch.SymInt):
        bounds = graphs.sizes.bound_sympy(val.node.expr)
        return float(bounds.lower), float(bounds.upper)
    if not (graphs.is_constant(node) and isinstance(val, torch.Tensor) and val.numel()):
        return None
    return graphs.evaluate(lambda x: (x.min().item(), x.max().item()), (node,), {})


def _of_op(node: Node, of: Callable[[object], Range]) -> Range:
    op, args = getattr(node.target, "overloadpacket", node.target), node.args
    changes_meaning = node.target is aten.view.dtype or (op is aten.index_put and any(args[3:]))
    if changes_meaning or "alpha" in node.kwargs or "rounding_mode" in node.kwargs:
        return _ANY
    if op in _MOVES:
        return of([args[place] for place in _MOVES[op]])
    if op in _MONOTONIC:
        return _hull(*(_MONOTONIC[op](*ends) for ends in product(*map(of, args))))
    if op is aten.div and (divisor := of(args[1]))[0] > 0:
        return _hull(*(a / b for a, b in product(of(args[0]), divisor)))
    if op is aten.clamp:
        least, most = (*args[1:], None, None)[:2]
        ends = of(args[0]) if least is None else tuple(map(max, of(args[0]), of(least)))
        return _hull(*(ends if most is None else map(min, ends, of(most))))
    if op in _ROUNDINGS:
        low, high = of(args[0])
        return low - 1, high + 1
    return (0, 1) if op is aten.sigmoid else _ANY


def _hull(*points: float) -> Range:
    return _ANY if any(map(math.isnan, points)) else (min(points), max(points))


def _outwards(end: float, way: int) -> float:
    return int(end + way * (abs(end) / 100 + 1)) if math.isfinite(end) else end
