"""Euclidean distances between two sets of points, with no (n, m, d) difference."""

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.contractions import product
from refimpl.lowerings.reductions import root, widened
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded

# Up to this many points on each side eager subtracts, so that equal points are exactly 0 apart.
_FEW = 25


def _joined(points: Padded, *columns: jax.Array) -> Padded:
    data = jnp.concatenate(columns, -1)
    return Padded(data, (*points.sizes[:-1], data.shape[-1]))


@lowers(
    torch.ops.aten._euclidean_dist.default,
    padding="zero",
    dims="...n_, ...m_ -> ...nm",
    work=lambda op: op.result.numel() * op.x1.shape[-1],
)
def euclidean_dist(call: Call, first: Padded, second: Padded) -> jax.Array:
    a, b = widened(first), widened(second)
    left, right = (jnp.square(x.data).sum(-1, keepdims=True) for x in (a, b))
    # One product gives |a|^2 - 2ab + |b|^2.
    rows = _joined(a, -2 * a.data, left, jnp.ones_like(left))
    columns = _joined(b, b.data, jnp.ones_like(right), right)
    squares = product(call, rows, columns, transpose_b=True).data
    corner = jnp.square(a.data[..., :_FEW, None, :] - b.data[..., None, :_FEW, :]).sum(-1)
    is_few = (a.sizes[-2] <= _FEW) & (b.sizes[-2] <= _FEW)
    rest = [(0, whole - part, 0) for whole, part in zip(squares.shape, corner.shape, strict=True)]
    squares = jnp.where(is_few, lax.pad(corner, jnp.zeros((), corner.dtype), rest), squares)
    return root(jnp.maximum(squares, 0), 2)
