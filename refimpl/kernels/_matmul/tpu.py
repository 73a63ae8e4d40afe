"""Turns a product into a kernel call that needs no copy of an operand, and says if that pays."""

import math
import statistics
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels._chip import MODEL_ERROR, multiplies, stored_order, target_chips
from refimpl.kernels._matmul.blocks import Problem, choose_blocks, typical_seconds
from refimpl.kernels._matmul.reference import Live, Product
from refimpl.kernels._matmul.tiled import tiled_matmul
from refimpl.kernels._matmul.tiny import is_tiny, tiny_matmul

# Below this a difference is lost in the cost of starting any op.
NEGLIGIBLE_SECONDS = 2e-6


def matmul_on_tpu(
    a: jax.Array, b: jax.Array, bias: jax.Array | None, live: Live, product: Product, interpret: Any
) -> jax.Array:
    if is_tiny(a.shape, b.shape):
        return tiny_matmul(a, b, bias, live, product, interpret)
    problem, swapped = as_stored(a, b, live, product)
    a, b = (x.mT if _is_column_major(x.shape, x.dtype) else x for x in (a, b))
    if bias is not None:
        bias = bias[:, None] if swapped else bias[None]
    if swapped:
        a, b, live = b, a, Live(*live[::-1])
    blocks = choose_blocks(problem, target_chips())
    result = tiled_matmul(a, b, bias, live, problem.product, blocks, interpret)
    return result.mT if swapped else result


def _is_column_major(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return stored_order(shape, dtype)[-1] == len(shape) - 2


def as_stored(a: jax.Array, b: jax.Array, live: Live, p: Product) -> tuple[Problem, bool]:
    """The product of the arrays as XLA stores them, and whether that is b^T @ a^T."""
    transpose_a = p.transpose_a != _is_column_major(a.shape, a.dtype)
    transpose_b = p.transpose_b != _is_column_major(b.shape, b.dtype)
    swapped = _is_column_major((*p.batch, p.m, p.n), p.out_dtype)
    if swapped:
        p = replace(p, m=p.n, n=p.m, transpose_a=not transpose_b, transpose_b=not transpose_a)
        a, b, live = b, a, Live(*live[::-1])
    else:
        p = replace(p, transpose_a=transpose_a, transpose_b=transpose_b)
    dynamic = "".join(axis for axis in "mkn" if getattr(live, axis) is not None)
    return Problem(p, a.dtype, a.shape[:-2], b.shape[:-2], dynamic), swapped


def may_beat_xla(a: jax.Array, b: jax.Array, live: Live, product: Product) -> bool:
    """A cheap first test. A small static product is better fused with its neighbours."""
    static = all(extent is None for extent in live)
    small = math.prod(product.batch) * product.m * product.k * product.n < 2048**3
    return is_tiny(a.shape, b.shape) or not (static and small)


def beats_xla(a: jax.Array, b: jax.Array, live: Live, product: Product) -> bool:
    """Whether the kernel is estimated to be at least level with XLA on the padded buffers."""
    is_split = a.dtype == np.float32 and product.precision == "high"  # Into bfloat16 halves.
    if not multiplies(jnp.bfloat16 if is_split else a.dtype):
        return False
    if is_tiny(a.shape, b.shape):
        return True
    chips = target_chips()
    problem, _ = as_stored(a, b, live, product)
    arrays = [(x.shape, x.dtype) for x in (a, b)]
    arrays.append(((*product.batch, product.m, product.n), product.out_dtype))
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in arrays]
    copied = sum(
        2 * size
        for size, (shape, dtype) in zip(sizes, arrays, strict=True)
        if any(shape[axis] > 1 for axis in stored_order(shape, dtype)[-2:] if axis < len(shape) - 2)
    )

    def xla_seconds(chip: pltpu.TpuInfo) -> float:
        """XLA's schedules come within a few percent of the roofline."""
        flops = 2 * math.prod(problem.batch) * product.m * product.k * product.n * problem.passes
        return 1.03 * max(
            flops / chip.bf16_ops_per_second, sum(sizes) / chip.mem_bw_bytes_per_second
        )

    xla = statistics.geometric_mean(map(xla_seconds, chips))
    kernel = typical_seconds(choose_blocks(problem, chips), problem, chips)
    kernel += copied / chips[0].mem_bw_bytes_per_second
    if problem.dynamic:  # XLA would have to mask as well, so only a clear loss counts.
        return kernel <= xla * (1 + MODEL_ERROR) + NEGLIGIBLE_SECONDS
    return kernel <= xla * (1 + MODEL_ERROR / 2)
