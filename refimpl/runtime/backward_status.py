"""Carries the status of a backward pass out of it, as the gradient of an array that nothing reads.

That array is the *status carrier*.
Gradients add up, so each check has a row of its own, which also counts how often it failed.
"""

import jax
import jax.numpy as jnp

from refimpl.effects import STATUS_LENGTH

SHAPE = (64, 1 + STATUS_LENGTH)


def carrier() -> jax.Array:
    return jnp.zeros(SHAPE, jnp.float32)


def encode(status: jax.Array) -> jax.Array:
    row = jnp.concatenate([jnp.ones(1, jnp.float32), status.astype(jnp.float32)])
    is_own = (jnp.arange(SHAPE[0]) == status[0] % SHAPE[0]) & (status[0] != 0)
    return jnp.where(is_own[:, None], row, 0)


def decode(gradient: jax.Array) -> jax.Array:
    """The status of one of the checks that failed, or zeros."""
    row = gradient[jnp.argmax(gradient[:, 0] != 0)]
    return jnp.round(row[1:] / jnp.where(row[0] == 0, 1, row[0])).astype(int)
