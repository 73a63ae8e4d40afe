"""The kernel for batches of tiny matrices, which would fill only a corner of an MXU tile each.

The batch goes along the vector lanes, so one multiply-add serves 128 matrices. XLA stores such
arrays batch-minor anyway, which makes the transposes free.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels._chip import LANES, round_up
from refimpl.kernels._dispatch import result_type
from refimpl.kernels._extents import keep_live
from refimpl.kernels._matmul.reference import Live, Product, accumulator, finish

LARGEST_SIDE = 32
BLOCK_BYTES = 2**20


def is_tiny(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> bool:
    batched = math.prod(a_shape[:-2] + b_shape[:-2]) > 1
    return batched and max(a_shape[-2:] + b_shape[-2:]) <= LARGEST_SIDE


def tiny_matmul(
    a: jax.Array, b: jax.Array, bias: jax.Array | None, live: Live, product: Product, interpret: Any
) -> jax.Array:
    m, k, n = product.m, product.k, product.n
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count, wide = math.prod(batch), accumulator(a.dtype)
    summed = [axis for axis, size in enumerate(batch) if size != product.batch[axis]]
    per_lane = 4 * max(m, k) * round_up(max(k, n), 8)
    lanes = min(count, max(BLOCK_BYTES // per_lane // LANES, 1) * LANES)

    def batch_last(x: jax.Array, transposed: bool) -> jax.Array:
        """An operand that the whole batch shares stays one lane wide."""
        if math.prod(x.shape[:-2]) > 1:
            x = jnp.broadcast_to(x, (*batch, *x.shape[-2:]))
        return x.reshape(-1, *x.shape[-2:]).transpose((2, 1, 0) if transposed else (1, 2, 0))

    def spec(shape: tuple[int, ...]) -> pl.BlockSpec:
        shared = shape[-1] == 1
        block = (*shape[:-1], 1 if shared else lanes)
        return pl.BlockSpec(block, lambda i, _: (*[0] * (len(shape) - 1), 0 if shared else i))

    def kernel(extents_ref: Any, a_ref: Any, b_ref: Any, bias_ref: Any, out_ref: Any) -> None:
        @pl.loop(0, m)
        def row(i: Any) -> None:
            a_row, total = a_ref[i].astype(wide), jnp.zeros((n, lanes), wide)
            for step in range(k):
                term = a_row[step : step + 1] * b_ref[step].astype(wide)
                total += term if live.k is None else jnp.where(step < extents_ref[1], term, 0)
            result = finish(total, None if bias_ref is None else bias_ref[...], product)
            if live.m is not None or live.n is not None:
                result = keep_live(result, {0: lax.select(i < extents_ref[0], extents_ref[2], 0)})
            out_ref[i] = result.astype(out_ref.dtype)

    a, b = batch_last(a, product.transpose_a), batch_last(b, product.transpose_b)
    extents = [size if e is None else e for e, size in zip(live, (m, k, n), strict=True)]
    result = pl.pallas_call(
        kernel,
        out_shape=result_type((m, n, count), wide if summed else product.out_dtype, like=a),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(count, lanes),),
            in_specs=[spec(a.shape), spec(b.shape), None if bias is None else spec((n, 1))],
            out_specs=spec((m, n, count)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="refimpl_matmul_tiny",
    )(jnp.array(extents, jnp.int32), a, b, None if bias is None else bias[:, None])
    result = result.transpose(2, 0, 1).reshape(*batch, m, n)
    return result.sum(summed, keepdims=True).astype(product.out_dtype) if summed else result
