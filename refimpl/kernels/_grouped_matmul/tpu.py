"""The grouped products on JAX's megablox kernels, and what those lack.

Megablox lists the tiles of rows that each group touches, and its grid runs over that list, so dead
tiles and the matrices of empty groups are never fetched. But it wants whole tiles, and it leaves
the rows past the last group uninitialised.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from refimpl.kernels._chip import round_up, target_chips
from refimpl.kernels._dispatch import unchecked, vary_together
from refimpl.kernels._extents import keep_live
from refimpl.kernels._grouped_matmul.blocks import (
    GroupedBlocks,
    GroupedProblem,
    choose_blocks,
    clearing_block,
)
from refimpl.kernels._grouped_matmul.reference import Form


def grouped_on_tpu(
    a: jax.Array, b: jax.Array, ends: jax.Array, form: Form, precision: str, interpret: Any
) -> jax.Array:
    # Mosaic has no three-pass mode, so "high" takes all six.
    is_exact = a.dtype == jnp.float32 and precision != "medium"
    (m, k), n = a.shape, form.result_shape(a.shape, b.shape, len(ends))[-1]
    problem = GroupedProblem(m, k, n, len(ends), a.dtype, form is Form.OUTER, is_exact)
    run = partial(_multiply, form, choose_blocks(problem, target_chips()), interpret)
    # Megablox's dots name no precision, and so take the ambient one. It also mixes dtypes.
    passes = jax.default_matmul_precision("highest" if is_exact else "default")
    with passes, jax.numpy_dtype_promotion("standard"):
        return vary_together((unchecked(run)(a, b, ends), a))[0]


def _multiply(
    form: Form, blocks: GroupedBlocks, interpret: Any, a: jax.Array, b: jax.Array, ends: jax.Array
) -> jax.Array:
    def in_whole_tiles(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, round_up(len(x), blocks.m) - len(x)), (0, 0)))

    options = {"preferred_element_type": a.dtype, "tiling": blocks, "interpret": interpret}
    sizes = jnp.diff(ends, prepend=0)
    with jax.named_scope("refimpl_grouped_matmul"):
        if form is Form.OUTER:  # tgmm transposes its first operand back, so no copy is made.
            return tgmm(in_whole_tiles(a).T, in_whole_tiles(b), sizes, **options)
        # With no live row the grid would be empty. A dead one stands in, and is then cleared.
        sizes = sizes.at[0].add(ends[-1] == 0)
        result = gmm(in_whole_tiles(a), b, sizes, transpose_rhs=form is Form.TRANSPOSED, **options)
    return _clear_dead_rows(result, ends[-1], interpret)[: len(a)]


def _clear_dead_rows(x: jax.Array, live: jax.Array, interpret: Any) -> jax.Array:
    """Writes zeros in place, from the tile that holds the first dead row to the last tile.

    A select in XLA would read and write the live rows too.
    """
    height, width = block = clearing_block(x.shape[1])
    tiles = len(x) // height
    first = jnp.minimum(live // height, tiles - 1)

    def kernel(scalars_ref: Any, in_ref: Any, out_ref: Any) -> None:
        rows_left = scalars_ref[1] - (scalars_ref[0] + pl.program_id(1)) * height
        kept = keep_live(in_ref[...].astype(jnp.float32), {0: rows_left})
        out_ref[...] = kept.astype(out_ref.dtype)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(x.shape[1], width), tiles - first),
            # Only the first tile can hold live rows, so no other is fetched.
            in_specs=[pl.BlockSpec(block, lambda n, _, scalars: (scalars[0], n))],
            out_specs=pl.BlockSpec(block, lambda n, step, scalars: (scalars[0] + step, n)),
        ),
        input_output_aliases={1: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="refimpl_grouped_matmul_clear",
    )(jnp.stack([first, live]), x)
