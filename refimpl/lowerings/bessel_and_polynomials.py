"""Bessel and Airy functions and orthogonal polynomials. As in eager, they pass no gradient."""

import cmath
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl._torch_compat import Op
from refimpl.lowerings.call import Call
from refimpl.lowerings.pointwise import elements, pointwise
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, Value, filled

aten = torch.ops.aten


def _bessel_k(order: float, z: jax.Array) -> jax.Array:
    """K(z) off the negative axis, from the integral of exp(-u) (u + u^2 / 2z)^(order - 1/2).

    The trapezoid rule in log u converges exponentially. A small z needs nodes further to the left.
    """
    digits = -math.log(jnp.finfo(z.dtype).eps)
    step = 8 / digits
    smallest = jnp.where(jnp.abs(z) > 0, jnp.abs(z), 1).min(initial=1)
    first = ((jnp.log(smallest) - 2 * digits) / step).astype(jnp.int32)

    def add(node: jax.Array, total: jax.Array) -> jax.Array:
        t = node.astype(z.real.dtype) * step
        return total + jnp.exp((order + 0.5) * t - jnp.exp(t)) * (1 + jnp.exp(t) / (2 * z)) ** (
            order - 0.5
        )

    integral = step * lax.fori_loop(first, jnp.int32(4 / step + 1), add, jnp.zeros_like(z))
    return jnp.sqrt(math.pi / (2 * z)) * jnp.exp(-z) * integral / math.gamma(order + 0.5)


def _hankel(order: float, x: jax.Array) -> jax.Array:
    """J(x) + i Y(x) for positive x."""
    return -2j / math.pi * cmath.exp(-0.5j * math.pi * order) * _bessel_k(order, -1j * x)


def _bessel_j(order: int, x: jax.Array) -> jax.Array:
    # Near 0, Y is so large that it swamps J, whose power series converges fast there.
    series = jnp.ones_like(x)
    for k in range(12, 0, -1):
        series = 1 - series * x * x / (4 * k * (k + order))
    far = jnp.sign(x) ** order * _hankel(order, jnp.maximum(jnp.abs(x), 2)).real
    return jnp.where(jnp.abs(x) < 2, series * (x / 2) ** order, far)


def _bessel_y(order: int, x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, _hankel(order, x).imag, jnp.nan))


def _airy(x: jax.Array) -> jax.Array:
    distance = jnp.maximum(jnp.abs(x), jnp.finfo(x.dtype).eps)
    argument = 2 / 3 * distance**1.5
    decaying = _bessel_k(1 / 3, argument) / math.pi
    oscillating = (cmath.exp(1j * math.pi / 6) * _hankel(1 / 3, argument)).real
    value = jnp.sqrt(distance / 3) * jnp.where(x > 0, decaying, oscillating)
    return jnp.where(jnp.isinf(x), jnp.nan, value)


pointwise(
    {
        aten.special_bessel_j0: lambda x: _bessel_j(0, lax.stop_gradient(x)),
        aten.special_bessel_j1: lambda x: _bessel_j(1, lax.stop_gradient(x)),
        aten.special_bessel_y0: lambda x: _bessel_y(0, lax.stop_gradient(x)),
        aten.special_bessel_y1: lambda x: _bessel_y(1, lax.stop_gradient(x)),
        aten.special_airy_ai: lambda x: _airy(lax.stop_gradient(x)),
    }
)


def polynomial(op: Op, following: Callable[..., jax.Array], overflows: bool = False) -> None:
    """`following(k, x, p[k], p[k - 1])` is p[k + 1]. The loop runs to the highest live degree."""

    @lowers(op, padding="pointwise")
    def lowering(call: Call, x: Value, degree: Value) -> jax.Array:
        x, degree = (
            jnp.broadcast_to(lax.stop_gradient(elements(each, call.dtype)), call.shape)
            for each in (x, degree)
        )
        degree = filled(Padded(jnp.where(jnp.isfinite(degree), degree, -1), call.sizes), 0).data
        # Past this degree eager gives NaN, and doesn't try.
        hopeless = (
            degree.astype(int) > (128 if x.dtype.itemsize == 4 else 512) if overflows else False
        )
        degree = jnp.where(hopeless, 0, degree.astype(int))

        def advance(k: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            return jnp.where(k < degree, following(k.astype(x.dtype), x, *pair), pair[0]), pair[0]

        start = jnp.ones_like(x), jnp.zeros_like(x)
        value = lax.fori_loop(0, degree.max(initial=0), advance, start)[0]
        return jnp.where(hopeless, jnp.nan, jnp.where(degree < 0, 0, value))


polynomial(aten.special_hermite_polynomial_h, lambda k, x, p, q: 2 * x * p - 2 * k * q, True)
polynomial(aten.special_hermite_polynomial_he, lambda k, x, p, q: x * p - k * q, True)
polynomial(
    aten.special_laguerre_polynomial_l, lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
)
polynomial(
    aten.special_legendre_polynomial_p, lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
)
