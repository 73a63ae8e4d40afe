"""The tiled matmul kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels._extents import keep_live
from refimpl.kernels._matmul.blocks import choose_blocks
from refimpl.kernels._matmul.reference import Live, Product, accumulator, finish


def tiled_matmul(
    a: jax.Array, b: jax.Array, bias: jax.Array | None, live: Live, product: Product, interpret: Any
) -> jax.Array:
    p = product
    bm, bk, bn = choose_blocks(p, a.dtype, live)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    grid = (*batch, pl.cdiv(p.m, bm), pl.cdiv(p.n, bn), pl.cdiv(p.k, bk))
    sizes = [s if e is None else e for e, s in zip(live, (p.m, p.k, p.n), strict=True)]
    full = p.precision != "medium" and a.dtype == jnp.float32

    def spec(x: jax.Array, block: tuple[int, int], axes: tuple[int, int], swap: bool) -> Any:
        def index(*ids: Any) -> Any:
            outer = [i if size > 1 else 0 for i, size in zip(ids, x.shape[:-2], strict=False)]
            return *outer, *[ids[len(batch) + axis] for axis in axes][:: -1 if swap else 1]

        return pl.BlockSpec((*[None] * len(batch), *block[:: -1 if swap else 1]), index)

    def kernel(sizes: Any, a: Any, b: Any, bias: Any, out: Any, total: Any) -> None:
        i, j, step = (pl.program_id(len(batch) + axis) for axis in range(3))
        rows, depth, columns = sizes[0] - i * bm, sizes[1] - step * bk, sizes[2] - j * bn

        @pl.when(step == 0)
        def _() -> None:
            total[...] = jnp.zeros_like(total)

        @pl.when((rows > 0) & (depth > 0) & (columns > 0))
        def _() -> None:
            total[...] += lax.dot_general(
                keep_live(a[...], {p.a_axes[1]: depth}),
                keep_live(b[...], {p.b_axes[0]: depth}),
                (((p.a_axes[1] % 2,), (p.b_axes[0] % 2,)), ((), ())),
                precision=lax.Precision.HIGHEST if full else lax.Precision.DEFAULT,
                preferred_element_type=total.dtype,
            )

        @pl.when(step == grid[-1] - 1)
        def _() -> None:
            result = finish(total[...], None if bias is None else bias[...], p)
            out[...] = keep_live(result, {0: rows, 1: columns})

    out: Any = jax.ShapeDtypeStruct((*batch, p.m, p.n), p.out_dtype)
    result = pl.pallas_call(
        kernel,
        out,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[
                spec(a, (bm, bk), (0, 2), p.transpose_a),
                spec(b, (bk, bn), (2, 1), p.transpose_b),
                None if bias is None else pl.BlockSpec((1, bn), lambda *ids: (0, ids[-3])),
            ],
            out_specs=spec(out, (bm, bn), (0, 1), False),
            scratch_shapes=[pltpu.VMEM((bm, bn), accumulator(a.dtype))],
        ),
        interpret=interpret,
        name="refimpl_matmul",
    )(jnp.array(sizes, jnp.int32), a, b, None if bias is None else bias[None])
    summed = [axis for axis, size in enumerate(batch) if size != p.batch[axis]]
    return result.sum(summed, keepdims=True, dtype=result.dtype) if summed else result
