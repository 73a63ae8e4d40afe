"""The kernel's derivative: two more products on the same kernel, so every order works."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refimpl.kernels._dispatch import Choice, launch
from refimpl.kernels._extents import keep_live
from refimpl.kernels._matmul.reference import ACTIVATIONS, Live, Product, reference
from refimpl.kernels._matmul.tpu import beats_xla, matmul_on_tpu

Residuals = tuple[jax.Array, jax.Array, jax.Array | None, Live, jax.Array | None]


def multiply(
    product: Product,
    kernels: Choice,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None,
    live: Live,
) -> jax.Array:
    xla = partial(reference, product=product)

    def kernel(a: jax.Array, b: jax.Array, bias: Any, live: Live, interpret: bool) -> jax.Array:
        # Each of the gradient's products is judged on its own shape.
        if kernels != "pallas" and not beats_xla(a, b, live, product):
            return xla(a, b, bias, live)
        return matmul_on_tpu(a, b, bias, live, product, interpret)

    rules = partial(_forward, product), partial(_backward, product)
    return launch(kernel, xla, kernels, a, b, bias, live, gradient=rules)


def _activate(product: Product, live: Live, total: jax.Array) -> jax.Array:
    assert product.activation is not None
    result = ACTIVATIONS[product.activation](total).astype(product.out_dtype)
    return keep_live(result, {-2: live.m, -1: live.n})


def _forward(
    product: Product,
    kernels: Choice,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None,
    live: Live,
) -> tuple[jax.Array, Residuals]:
    if product.activation is None:
        return multiply(product, kernels, a, b, bias, live), (a, b, bias, live, None)
    if product.activation == "relu":  # Its slope can be read from its result, so it stays fused.
        result = multiply(product, kernels, a, b, bias, live)
        return result, (a, b, bias, live, result)
    linear = replace(product, activation=None, out_dtype=np.dtype(np.float32), zero_padding=True)
    total = multiply(linear, kernels, a, b, bias, live)
    return _activate(product, live, total), (a, b, bias, live, total)


def _backward(
    product: Product, kernels: Choice, residuals: Residuals, g: jax.Array
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None, None]:
    a, b, bias, live, total = residuals
    if jnp.issubdtype(a.dtype, jnp.integer) or not jnp.issubdtype(g.dtype, jnp.floating):
        return None, None, None, None
    if total is not None:
        (g,) = jax.vjp(partial(_activate, product, live), total)[1](g)
    d_bias = None
    if bias is not None:
        live_g = keep_live(g, {-2: live.m, -1: live.n})
        d_bias = live_g.sum(tuple(range(g.ndim - 1)), dtype=bias.dtype)
    g = g.astype(a.dtype)

    def gradient(
        of: jax.Array, axes: str, left: tuple[jax.Array, str], right: tuple[jax.Array, str]
    ) -> jax.Array:
        """Contracts two arrays into the shape of `of`. Strings name each array's last two axes."""
        if axes[0] not in left[1]:
            left, right = right, left
        (shared,) = set("mkn") - set(axes)
        roles = (axes[0], shared, axes[1])
        m, k, n = (getattr(product, role) for role in roles)
        transposes = left[1][0] == shared, right[1][1] == shared
        transposed = Product(of.shape[:-2], m, k, n, *transposes, product.precision, of.dtype)
        extents = Live(*(getattr(live, role) for role in roles))
        return multiply(transposed, kernels, left[0], right[0], None, extents)

    a_axes = "km" if product.transpose_a else "mk"
    b_axes = "nk" if product.transpose_b else "kn"
    d_a = gradient(a, a_axes, (g, "mn"), (b, b_axes))
    d_b = gradient(b, b_axes, (a, a_axes), (g, "mn"))
    return d_a, d_b, d_bias, None
