"""Results that eager gets exactly and XLA misses by a last bit, which a `floor` makes a whole 1."""

import math

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_jvp
def quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA multiplies by the reciprocal of a constant or broadcast divisor, so 41 / 41 is below 1.

    It can't do that to a divisor that depends on each element. NaN gives NaN either way.
    """
    return a / jnp.where(a != a, a, b)


quotient.defjvps(
    lambda change, result, a, b: change / b, lambda change, result, a, b: -change * (result / b)
)


def logarithm(base: int, x: jax.Array) -> jax.Array:
    """A whole number at each power of `base`."""
    rough = jnp.log(x) / math.log(base)
    whole = jnp.round(rough.real)
    is_power = jnp.isfinite(whole) & (base**whole == x)
    return rough + lax.stop_gradient(jnp.where(is_power, whole - rough, 0))


def rounded(product: jax.Array) -> jax.Array:
    """XLA fuses a product with the sum that reads it, and rounds once where eager does twice."""
    return jnp.where(product != product, jnp.nan, product)
