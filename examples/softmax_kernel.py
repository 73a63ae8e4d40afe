"""A row softmax with live extents, as a Pallas TPU kernel. See docs/writing-a-kernel.md."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def live_mask(shape, rows, columns):
    row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return (row < rows) & (column < columns)


def reference(x, rows, columns):
    live = live_mask(x.shape, rows, columns)
    return jax.nn.softmax(jnp.where(live, x, 0), where=live)


def block_rows(height, width):
    """About 1 MiB of float32, in whole vector registers: 16 rows suit bfloat16 too."""
    fit = 2**20 // (4 * width) // 16 * 16
    return min(height, max(fit, 16))


def map_rows(function, name, extents, *arrays, interpret):
    """Applies `function(live, *blocks)` to each block of live rows. The rest becomes zero."""
    height, width = arrays[0].shape
    block = block_rows(height, width)

    def kernel(extents_ref, *refs):
        *in_refs, out_ref = refs
        rows_left = extents_ref[0] - pl.program_id(0) * block

        @pl.when(rows_left > 0)
        def compute():
            live = live_mask((block, width), rows_left, extents_ref[1])
            result = function(live, *(ref[...].astype(jnp.float32) for ref in in_refs))
            out_ref[...] = jnp.where(live, result, 0).astype(out_ref.dtype)

        @pl.when(rows_left <= 0)
        def clear():
            out_ref[...] = jnp.zeros_like(out_ref)

    def last_live_block(step, extents_ref):
        return jnp.clip(pl.cdiv(extents_ref[0], block) - 1, 0, step), 0

    with jax.enable_x64(False):
        return pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct((height, width), arrays[0].dtype),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(pl.cdiv(height, block),),
                in_specs=[pl.BlockSpec((block, width), last_live_block)] * len(arrays),
                out_specs=pl.BlockSpec((block, width), lambda step, _: (step, 0)),
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
            interpret=interpret,
            name=name,
        )(extents, *arrays)


def launch(function, name, extents, *arrays):
    call = partial(map_rows, function, name)
    return lax.platform_dependent(
        extents, *arrays, tpu=partial(call, interpret=False), default=partial(call, interpret=True)
    )


def softmax_block(live, x):
    x = jnp.where(live, x, -jnp.inf)
    weights = jnp.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def gradient_block(live, y, dy):
    return y * (dy - jnp.where(live, y * dy, 0).sum(axis=1, keepdims=True))


@jax.custom_vjp
def differentiable(x, extents):
    return launch(softmax_block, "row_softmax", extents, x)


def forward(x, extents):
    y = differentiable(x, extents)
    return y, (y, extents)


def backward(residuals, dy):
    y, extents = residuals
    return launch(gradient_block, "row_softmax_backward", extents, y, dy), None


differentiable.defvjp(forward, backward)


def softmax(x, rows, columns):
    """The softmax of each row of `x[:rows, :columns]`, and zero elsewhere."""
    if x.ndim != 2 or x.dtype not in (jnp.float32, jnp.bfloat16):
        raise TypeError(f"softmax takes a float32 or bfloat16 matrix, not {x.dtype}{list(x.shape)}")
    extents = jnp.clip(jnp.array([rows, columns]), 0, jnp.array(x.shape))
    return differentiable(x, extents.astype(jnp.int32)) if x.size else x
