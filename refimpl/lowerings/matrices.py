"""What the factorisations share: how a matrix of run-time size sits in a larger buffer.

A square matrix goes into the corner of an identity, so that the buffer is block-diagonal and its
inverse, determinant and factors hold the matrix's own. A batch is padded with identities.
"""

from functools import reduce

import jax
import jax.numpy as jnp

from refimpl.lowerings.call import Call
from refimpl.padded import Padded, Scalar, broadcast, live_mask, padded_dims, resized


def adjoint(a: jax.Array) -> jax.Array:
    return a.mT.conj()


def times(*factors: jax.Array) -> jax.Array:
    """A matrix product at full precision, which a TPU doesn't give by default."""
    return reduce(lambda a, b: jnp.matmul(a, b, precision="highest"), factors)


def diagonal_of(a: jax.Array) -> jax.Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def live_diagonal(x: Padded) -> jax.Array:
    return diagonal_of(jnp.broadcast_to(live_mask(x), x.shape))


def squared_up(x: Padded) -> Padded:
    """Tracing has checked that the two sizes are equal, but their capacities may differ."""
    capacity = min(x.shape[-2:])
    size = x.sizes[-1] if capacity == x.shape[-1] else x.sizes[-2]
    return Padded(resized(x.data, (*x.shape[:-2], capacity, capacity)), (*x.sizes[:-2], size, size))


def embedded(x: Padded, diagonal: Scalar = 1) -> jax.Array:
    """The square matrices `x`, with `diagonal` on the padding's diagonal and zeros beside it."""
    x = squared_up(x)
    if not padded_dims(x):
        return x.data
    return jnp.where(live_mask(x), x.data, jnp.eye(x.shape[-1], dtype=x.dtype) * diagonal)


def over_batch(call: Call, x: Padded, own_dims: int = 2) -> Padded:
    """`x` with the batch dimensions of the result, which is a batch of matrices."""
    shape, sizes = x.shape[-own_dims:], x.sizes[-own_dims:]
    return broadcast(x, (*call.shape[:-2], *shape), (*call.sizes[:-2], *sizes))


@jax.custom_jvp
def hermitian(a: jax.Array) -> jax.Array:
    """Reads the lower triangle alone, but spreads the gradient over both, as eager does."""
    below = jnp.tril(a, -1)
    return below + adjoint(below) + jnp.where(jnp.eye(a.shape[-1], dtype=bool), a.real, 0)


hermitian.defjvps(lambda change, result, a: (change + adjoint(change)) / 2)
