"""Reduces the elements that a mask chooses, where they are."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from refimpl.lowerings.reductions import EXTREMES
from refimpl.planning.nodes import Builder, arguments, tensor_of, tensor_operands, wide
from refimpl.planning.rows import dropped_dims
from refimpl.planning.symbols import tensors_of, traced_values

aten = torch.ops.aten

# For each way to combine, the value that stands in for an unselected element.
_NEUTRAL = {"sum": 0, "norm": 0, "prod": 1, "logsumexp": -math.inf}


class MaskedReduction:
    def __init__(self, node: Node) -> None:
        self._node, self._source = node, tensor_operands(node)[0]

    def takes(self, role: Any) -> bool:
        """A user's op states how its parts combine, which says nothing of what leaves it alone."""
        if getattr(self._node.target, "namespace", "") != "aten":
            return False
        if role in EXTREMES:
            return len(traced_values(self._node)) == 1
        if role in ("logsumexp", "variance"):
            return tensor_of(self._source).dtype.is_floating_point
        return role in (*_NEUTRAL, "mean")

    def result(
        self, role: Any, spread: dict[Node, tuple[Node, Node]], build: Builder
    ) -> list[Node]:
        node, (x, chosen) = self._node, spread[self._source]

        def filled(x: Node, chosen: Node, filler: Any) -> Node:
            dtype = tensor_of(x).dtype
            filler = build.op([], dtype, aten.full.default, [], filler, dtype=dtype)
            return build.like(x, aten.where.self, chosen, x, filler)

        if role in _NEUTRAL:
            args, kwargs = map_arg(
                (node.args, node.kwargs),
                lambda x: filled(*spread[x], _NEUTRAL[role]) if x in spread else x,
            )
            return [build.add(node.meta["val"], node.target, *args, **kwargs)]
        dims, result = dropped_dims(node), tensor_of(node)
        kept = [1 if dim in dims else size for dim, size in enumerate(tensor_of(x).shape)]
        count = build.size(math.prod(tensor_of(self._source).shape[dim] for dim in dims))
        if role in EXTREMES:
            found = build.op(kept, result.dtype, "extreme_where", role, x, chosen, count, dims)
            return [build.view(found, result.shape)]
        dtype = wide(result.dtype if role == "mean" else tensor_of(x).dtype)
        x = build.cast(x, dtype)
        total = build.op(kept, dtype, aten.sum.dim_IntList, filled(x, chosen, 0), dims, True)
        mean = build.like(total, aten.div.Tensor, total, count)
        if role == "mean":
            return [build.view(build.cast(mean, result.dtype), result.shape)]
        deviations = filled(build.like(x, aten.sub.Tensor, x, mean), chosen, 0)
        spread_out = build.view(self._spread_out(deviations, count, dims, build), result.shape)
        results = [spread_out, build.view(mean, result.shape)]
        return [build.cast(y, x.dtype) for y, x in zip(results, tensors_of(node), strict=False)]

    def _spread_out(self, deviations: Node, count: Any, dims: list[int], build: Builder) -> Node:
        given, x = arguments(self._node), tensor_of(deviations)
        correction = given.get("correction", given.get("unbiased"))
        kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        squares = build.like(deviations, aten.mul.Tensor, deviations, deviations)
        total = build.op(kept, x.dtype, aten.sum.dim_IntList, squares, dims, True)
        freedom = build.add(None, operator.sub, count, 1 if correction is None else correction)
        freedom = build.op([], x.dtype, aten.full.default, [], freedom, dtype=x.dtype)
        freedom = build.like(freedom, aten.clamp.default, freedom, 0)
        variance = build.like(total, aten.div.Tensor, total, freedom)
        if self._node.target is not aten.std.correction:
            return variance
        # At 0 the slope is infinite, and PyTorch takes the subgradient 0.
        flat = build.op(kept, torch.bool, aten.eq.Scalar, variance, 0)
        safe = build.like(total, aten.masked_fill.Scalar, variance, flat, 1)
        root = build.like(total, aten.sqrt.default, safe)
        return build.like(total, aten.masked_fill.Scalar, root, flat, 0)
