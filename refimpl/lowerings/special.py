"""Special functions that JAX has, with PyTorch's values at their poles and edges."""

import math

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.scipy import special

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast
from refimpl.lowerings.pointwise import elements, pointwise
from refimpl.lowerings.registry import lowers
from refimpl.lowerings.undifferentiable import refusing_gradient
from refimpl.padded import Padded, Value

aten = torch.ops.aten


@jax.custom_jvp
def _digamma(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))


def _polygamma(order: int, x: jax.Array) -> jax.Array:
    if order == 0:
        return _digamma(x)

    @jax.custom_jvp
    def function(x: jax.Array) -> jax.Array:
        scale = (-1) ** (order + 1) * math.gamma(order + 1)
        return scale * _zeta(jnp.full_like(x, order + 1), x)

    function.defjvps(lambda change, result, x: change * _polygamma(order + 1, x))
    return function(x)


_digamma.defjvps(lambda change, result, x: change * _polygamma(1, x))


@jax.custom_jvp
def _zeta(x: jax.Array, q: jax.Array) -> jax.Array:
    """XLA's holds for positive q alone. Below, sum over all integers and subtract the rest."""
    fraction, sign = q - jnp.floor(q), 1 - 2 * (x % 2)
    starts = jnp.stack([jnp.where(q > 0, q, fraction), 1 - fraction, 1 - q])
    plain, below, far_below = lax.zeta(jnp.broadcast_to(x, starts.shape), starts)
    reflected = jnp.where(x % 1 == 0, plain + sign * (below - far_below), jnp.nan)
    at_poles = jnp.where((fraction == 0) | (x == 1), jnp.inf, reflected)
    return jnp.where(q > 0, plain, jnp.where(x < 1, jnp.nan, at_poles))


# The exponent's zero must be an op, or no gradient would arrive to be refused.
_zeta.defjvps(
    lambda change, result, x, q: 0 * change,
    lambda change, result, x, q: -change * x * _zeta(x + 1, q),
)


@lowers(aten.special_zeta, padding="pointwise")
def zeta(call: Call, exponent: Value, offset: Value) -> jax.Array:
    x, q = jnp.broadcast_arrays(elements(exponent, call.dtype), elements(offset, call.dtype))
    return _zeta(refusing_gradient(call, x, "PyTorch defines no gradient of its exponent"), q)


@jax.custom_jvp
def _next_after(x: jax.Array, towards: jax.Array) -> jax.Array:
    return lax.nextafter(x, towards)


_next_after.defjvps(lambda change, result, x, towards: jnp.where(x == towards, 0, change), None)


def _copysign(x: jax.Array, sign: jax.Array) -> jax.Array:
    x = jnp.where(x == 0, lax.stop_gradient(x), x)
    return jnp.where(jnp.signbit(x) == jnp.signbit(sign), x, -x)


pointwise(
    {
        aten.erfc: lax.erfc,
        aten.erfinv: lax.erf_inv,
        aten.special_erfcx: special.erfcx,
        aten.special_ndtri: special.ndtri,
        aten.lgamma: lax.lgamma,
        aten.digamma: _digamma,
        aten.igamma: lax.igamma,
        aten.igammac: lax.igammac,
        aten.special_i0e: lax.bessel_i0e,
        aten.special_i1e: lax.bessel_i1e,
        aten.copysign: _copysign,
        aten.gcd: jnp.gcd,
        aten.lcm: jnp.lcm,
    }
)


@lowers(aten.polygamma.default, padding="pointwise")
def polygamma(call: Call, order: int, x: Padded) -> jax.Array:
    return _polygamma(order, elements(x, call.dtype))


@lowers(aten.nextafter.default, padding="pointwise")
def next_after(call: Call, x: Padded, towards: Padded) -> jax.Array:
    """The step is that of the dtype itself, so half precision isn't widened."""
    return _next_after(cast(x.data, call.dtype), cast(towards.data, call.dtype))


@lowers(aten.frexp.Tensor, padding="pointwise")
def frexp(call: Call, x: Padded) -> tuple[jax.Array, ...]:
    return jnp.frexp(x.data)


@lowers(aten.ldexp.Tensor, padding="pointwise")
def ldexp(call: Call, x: Padded, exponent: Padded) -> jax.Array:
    if jnp.issubdtype(exponent.dtype, jnp.integer) and jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.ldexp(elements(x, call.dtype), exponent.data)
    return elements(x, call.dtype) * 2 ** elements(exponent, call.dtype)
