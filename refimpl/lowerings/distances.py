"""Euclidean distances between two sets of points, with no (n, m, d) difference."""

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.contractions import product
from refimpl.lowerings.reductions import root, widened
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, filled

# Up to this many points on each side eager subtracts, so that equal points are exactly 0 apart.
_FEW = 25


@lowers(
    torch.ops.aten._euclidean_dist.default,
    padding="zero",
    dims="...n_, ...m_ -> ...nm",
    work=lambda op: op.result.numel() * op.x1.shape[-1],
)
def euclidean_dist(call: Call, first: Padded, second: Padded) -> jax.Array:
    a, b = widened(first), widened(second)
    products = filled(product(call, a, b, transpose_b=True), 0).data
    lengths = [jnp.square(x.data).sum(-1) for x in (a, b)]
    squares = lengths[0][..., None] + lengths[1][..., None, :] - 2 * products
    corner = jnp.square(a.data[..., :_FEW, None, :] - b.data[..., None, :_FEW, :]).sum(-1)
    is_few = (a.sizes[-2] <= _FEW) & (b.sizes[-2] <= _FEW)
    rest = [(0, whole - part, 0) for whole, part in zip(squares.shape, corner.shape, strict=True)]
    squares = jnp.where(is_few, lax.pad(corner, jnp.zeros((), corner.dtype), rest), squares)
    return root(jnp.maximum(squares, 0), 2)
