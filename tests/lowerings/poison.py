"""Spoils all padding, so that a lowering which reads any gives itself away."""

from unittest import mock

import jax
import jax.numpy as jnp

from refimpl.lowerings.registry import Lowering
from refimpl.padded import Padded, filled, live_mask, padded_dims


def _spoiled(x):
    if not isinstance(x, Padded) or not padded_dims(x):
        return x
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return filled(x, 101)
    # A product spoils the padding of the cotangent too.
    live = live_mask(x)
    return Padded(jnp.where(live, x.data, x.data * jnp.where(live, 1, jnp.nan)), x.sizes)


def poisoned_padding():
    """While this is active, each lowering finds NaN, 101 or True in its operands' padding."""
    lower = Lowering.__call__

    def lower_spoiled(self, call, *args, **kwargs):
        args, kwargs = jax.tree.map(
            _spoiled, (args, kwargs), is_leaf=lambda x: isinstance(x, Padded)
        )
        return lower(self, call, *args, **kwargs)

    return mock.patch.object(Lowering, "__call__", lower_spoiled)
