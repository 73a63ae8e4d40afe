"""Gives each convolution in a loop the layout that XLA's CPU back end has fast code for.

XLA does that itself only outside loops. A gradient's convolution, which has its dimensions in
another order, would run there as plain nested loops, some ten times slower.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn


def with_channels_last(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace(eqns=list(map(_canonical, jaxpr.eqns)))


def _canonical(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is not lax.conv_general_dilated_p:
        return equation
    convolve = jax.jit(partial(_convolve, **equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(x.aval for x in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _convolve(x: jax.Array, filters: jax.Array, dimension_numbers: Any, **params: Any) -> jax.Array:
    (batch, channel, *image), (output, input, *window), result = dimension_numbers
    rank = x.ndim
    images = (0, rank - 1, *range(1, rank - 1))
    y = lax.conv_general_dilated_p.bind(
        x.transpose(batch, *image, channel),
        filters.transpose(*window, input, output),
        dimension_numbers=lax.ConvDimensionNumbers(
            images, (rank - 1, rank - 2, *range(rank - 2)), images
        ),
        **params,
    )
    return y.transpose(np.argsort([result[0], *result[2:], result[1]]))
