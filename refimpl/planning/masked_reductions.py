"""Reduces the elements that a mask chooses, where they are."""

import math
import operator

import torch
from torch.fx import Node, map_arg

from refimpl.decomps.operands import Number
from refimpl.lowerings.reductions import EXTREMES
from refimpl.planning.nodes import (
    Builder,
    arguments,
    is_builtin,
    kept_shape,
    tensor_of,
    tensor_operands,
    wide,
)
from refimpl.planning.rows import dropped_dims
from refimpl.planning.symbols import SizeExpr, tensors_of, traced_values

aten = torch.ops.aten

# For each way to combine, the value that stands in for an unselected element.
_NEUTRAL = {"sum": 0, "norm": 0, "prod": 1, "logsumexp": -math.inf}


class MaskedReduction:
    def __init__(self, node: Node) -> None:
        self._node, self._source = node, tensor_operands(node)[0]

    def takes(self, role: object) -> bool:
        """A user's op states how its parts combine, which says nothing of what leaves it alone."""
        if role is None or not is_builtin(self._node):
            return False
        if role in EXTREMES:
            return len(traced_values(self._node)) == 1
        if role in ("logsumexp", "variance"):
            return tensor_of(self._source).dtype.is_floating_point
        return role in (*_NEUTRAL, "mean")

    def result(
        self, role: object, spread: dict[Node, tuple[Node, Node]], build: Builder
    ) -> list[Node]:
        node, (x, chosen) = self._node, spread[self._source]
        if role in _NEUTRAL:
            args, kwargs = map_arg(
                (node.args, node.kwargs),
                lambda x: _filled(*spread[x], _NEUTRAL[role], build) if x in spread else x,
            )
            return [build.add(node.meta["val"], node.target, *args, **kwargs)]
        dims, result = dropped_dims(node), tensor_of(node)
        count = build.size(math.prod(tensor_of(self._source).shape[dim] for dim in dims))
        if role in EXTREMES:
            kept = kept_shape(tensor_of(x), dims)
            found = build.op(kept, result.dtype, "extreme_where", role, x, chosen, count, dims)
            return [build.view(found, result.shape)]
        dtype = wide(result.dtype if role == "mean" else tensor_of(x).dtype)
        x = build.cast(x, dtype)
        total = _sum(_filled(x, chosen, 0, build), dims, build)
        mean = build.like(total, aten.div.Tensor, total, count)
        if role == "mean":
            return [build.view(build.cast(mean, result.dtype), result.shape)]
        deviations = _filled(build.like(x, aten.sub.Tensor, x, mean), chosen, 0, build)
        spread_out = build.view(self._spread_out(deviations, count, dims, build), result.shape)
        results = [spread_out, build.view(mean, result.shape)]
        return [build.cast(y, x.dtype) for y, x in zip(results, tensors_of(node), strict=False)]

    def _spread_out(
        self, deviations: Node, count: SizeExpr, dims: list[int], build: Builder
    ) -> Node:
        given = arguments(self._node)
        correction = given.get("correction", given.get("unbiased"))
        total = _sum(build.like(deviations, aten.mul.Tensor, deviations, deviations), dims, build)
        freedom = build.add(None, operator.sub, count, 1 if correction is None else correction)
        freedom = build.full([], freedom, tensor_of(total).dtype)
        freedom = build.like(freedom, aten.clamp.default, freedom, 0)
        variance = build.like(total, aten.div.Tensor, total, freedom)
        if self._node.target is not aten.std.correction:
            return variance
        # At 0 the slope is infinite, and PyTorch takes the subgradient 0.
        flat = build.op(tensor_of(total).shape, torch.bool, aten.eq.Scalar, variance, 0)
        safe = build.like(total, aten.masked_fill.Scalar, variance, flat, 1)
        root = build.like(total, aten.sqrt.default, safe)
        return build.like(total, aten.masked_fill.Scalar, root, flat, 0)


def _filled(x: Node, chosen: Node, filler: Number, build: Builder) -> Node:
    return build.like(x, aten.where.self, chosen, x, build.full([], filler, tensor_of(x).dtype))


def _sum(x: Node, dims: list[int], build: Builder) -> Node:
    whole = tensor_of(x)
    return build.op(kept_shape(whole, dims), whole.dtype, aten.sum.dim_IntList, x, dims, True)
