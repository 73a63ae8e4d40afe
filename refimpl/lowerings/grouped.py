"""Grouped matrix products. `ends` cuts one dimension into runs, and each run has its own matrix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.decomps.grouped import OUT_OF_ORDER
from refimpl.kernels._grouped_matmul.gradient import grouped_product
from refimpl.kernels._grouped_matmul.reference import Form
from refimpl.lowerings.call import Call
from refimpl.lowerings.contractions import product
from refimpl.lowerings.precision import at_precision
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, live_mask, resized

aten = torch.ops.aten


@lowers(aten._grouped_mm.default, padding="zero")
def grouped_mm(
    call: Call,
    a: Padded,
    b: Padded,
    offs: Padded | None = None,
    bias: None = None,
    out_dtype: Any = None,
) -> jax.Array:
    if 0 in a.shape or 0 in b.shape or (offs and 0 in offs.shape):
        return jnp.zeros(call.shape, call.dtype)
    if offs is None:
        return product(call, a, b).data
    cut = a.sizes[1] if a.ndim == b.ndim else a.sizes[0] if a.ndim == 2 else b.sizes[1]
    ends = lax.cummax(jnp.clip(offs.data, 0, cut).astype(jnp.int32))
    in_order = jnp.all((offs.data >= jnp.pad(ends, (1, 0))[:-1]) | ~live_mask(offs))
    call.check(in_order, OUT_OF_ORDER)

    def multiply(form: Form, left: jax.Array, right: jax.Array) -> jax.Array:
        grouped = partial(grouped_product, form=form, kernels=call.options.kernels)
        return at_precision(grouped, "matmul", call.options.flags, a.dtype, left, right, ends)

    def by_rows(rows: jax.Array, matrices: jax.Array, is_transposed: bool) -> jax.Array:
        matrices = resized(matrices, (len(ends), rows.shape[1], matrices.shape[2]))
        if is_transposed:
            # XLA cancels this against the model's own, and reads the weights where they lie.
            return multiply(Form.TRANSPOSED, rows, matrices.mT)
        return multiply(Form.PLAIN, rows, matrices)

    if a.ndim == 3:
        return by_rows(b.data.T, a.data.mT, not call.is_transposed("self")).T
    if b.ndim == 3:
        return by_rows(a.data, b.data, call.is_transposed("mat2"))
    return multiply(Form.OUTER, a.data.T, resized(b.data, (a.shape[1], b.shape[1])))
