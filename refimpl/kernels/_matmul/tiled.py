"""The MXU kernel: a grid of tiles, and in each tile a loop over its live chunks of rows.

The grid is (batch..., m, n, summed batch..., k), or n before m if that fetches less. Blocks may
overhang the arrays, so no operand is ever padded: what overhangs is masked like any dead element.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels._chip import sublanes
from refimpl.kernels._dispatch import result_type
from refimpl.kernels._extents import keep_live
from refimpl.kernels._matmul.blocks import Blocks, vmem_limit
from refimpl.kernels._matmul.reference import Live, Product, accumulator, finish

# A grid position: "m", "k" and "n" give tile numbers, and integers the batch axes.
Position = dict[str | int, Any]


def tiled_matmul(
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None,
    live: Live,
    product: Product,
    blocks: Blocks,
    interpret: Any,
) -> jax.Array:
    """`bias` is a row or a column."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    extents = {
        axis: getattr(product, axis) if extent is None else extent
        for axis, extent in live._asdict().items()
    }
    summed = [axis for axis, size in enumerate(batch) if size != product.batch[axis]]
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    order = (*kept, *blocks.order, *summed, "k")

    # Dead tiles leave the grid, unless they must be cleared or two cores share out their axis.
    static = "mn" if product.zero_padding else blocks.order[0] if blocks.is_shared else ""
    visited = [axis for axis in static if getattr(live, axis) is not None]
    steps: Position = dict(enumerate(batch))
    if batch:
        steps[len(batch) - 1] = pl.cdiv(batch[-1], blocks.batch)
    for axis, extent in extents.items():
        block = getattr(blocks, axis)
        if axis in visited or getattr(live, axis) is None:
            steps[axis] = pl.cdiv(getattr(product, axis), block)
        else:
            steps[axis] = _tiles(extent, block)

    def spec(shape: tuple[int, ...], axes: str, fetched: bool) -> pl.BlockSpec:
        """`axes` names the last two dimensions; "1" is one that is broadcast."""
        # A batch axis of size 1 is broadcast or summed.
        names = [axis if size > 1 else "1" for axis, size in enumerate(shape[:-2])] + list(axes)
        edges: Position = {"1": 1, len(batch) - 1: blocks.batch}
        edges |= {axis: getattr(blocks, axis) for axis in "mkn"}

        def index(*ids: Any) -> tuple[Any, ...]:
            at = dict(zip(order, ids[:-1], strict=True))
            if fetched and visited:
                at = _skip_dead(at, ids[-1], blocks, {axis: steps[axis] for axis in summed})
            return tuple(at.get(name, 0) for name in names)

        return pl.BlockSpec((*[None] * len(names[:-3]), *(edges[x] for x in names[-3:])), index)

    bias_axes = "1n" if bias is not None and bias.shape == (1, product.n) else "m1"
    out_shape = (*product.batch, product.m, product.n)
    accumulates = bool(summed) or blocks.k < product.k
    total = pltpu.VMEM((*[blocks.batch][: len(batch)], blocks.m, blocks.n), accumulator(a.dtype))
    grid = tuple(steps[axis] for axis in order)
    # Cores may share out the leading axes of the result, as far as their lengths are static.
    parallel = next((i for i, x in enumerate(grid) if not isinstance(x, int)), len(grid))
    parallel = min(parallel, len(kept) + 2)
    semantics: Any = ("parallel",) * parallel + ("arbitrary",) * (len(grid) - parallel)
    return pl.pallas_call(
        partial(
            _kernel, product, blocks, order, [x for x in "mkn" if getattr(live, x) is not None]
        ),
        out_shape=result_type(out_shape, product.out_dtype, like=a),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[
                spec(a.shape, "km" if product.transpose_a else "mk", fetched=True),
                spec(b.shape, "nk" if product.transpose_b else "kn", fetched=True),
                None if bias is None else spec(bias.shape, bias_axes, fetched=True),
            ],
            out_specs=spec(out_shape, "mn", fetched=False),
            scratch_shapes=[total if accumulates else None],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=semantics,
            vmem_limit_bytes=vmem_limit(blocks, product, a.dtype),
        ),
        interpret=interpret,
        name="refimpl_matmul",
    )(jnp.array(list(extents.values()), jnp.int32), a, b, bias)


def _tiles(extent: Any, block: int) -> jax.Array:
    """At least one: even an empty product has a result to write."""
    return jnp.maximum(pl.cdiv(extent, block), 1)


def _skip_dead(at: Position, extents_ref: Any, blocks: Blocks, summed: Position) -> Position:
    """What a dead step fetches: the blocks that the next live step needs, or else nothing new."""
    outer, inner = blocks.order[0], blocks.order[1]
    last: Position = {axis: steps - 1 for axis, steps in summed.items()}
    last |= {x: _tiles(extents_ref[i], getattr(blocks, x)) - 1 for i, x in enumerate("mkn")}
    upcoming = dict.fromkeys(last, 0) | {outer: at[outer] + 1}
    is_live = (at[outer] <= last[outer]) & (at[inner] <= last[inner])
    has_next = at[outer] < last[outer]
    return at | {
        axis: jnp.where(is_live, at[axis], jnp.where(has_next, upcoming[axis], last[axis]))
        for axis in last
    }


def _kernel(
    product: Product,
    blocks: Blocks,
    order: tuple[str | int, ...],
    dynamic: list[str],
    extents_ref: Any,
    a_ref: Any,
    b_ref: Any,
    bias_ref: Any,
    out_ref: Any,
    total_ref: Any,
) -> None:
    ids = [pl.program_id(i) for i in range(len(order))]
    rows, depth, columns = (
        extents_ref[i] - ids[order.index(axis)] * getattr(blocks, axis)
        for i, axis in enumerate("mkn")
    )
    contraction = ids[max(order.index("m"), order.index("n")) + 1 :]
    is_first = reduce(lax.bitwise_or, contraction) == 0
    chunks = blocks.m // blocks.chunk
    live_chunks = jnp.where(columns > 0, jnp.clip(pl.cdiv(rows, blocks.chunk), 0, chunks), 0)

    def rows_of(chunk: Any) -> Any:
        if chunks == 1:
            return slice(None)
        return pl.ds(pl.multiple_of(chunk * blocks.chunk, blocks.chunk), blocks.chunk)

    def multiply(chunk: Any, element: Any, *, at_edge: bool) -> None:
        def of(ref: Any) -> tuple[Any, ...]:
            return () if ref.ndim == 2 else (element if ref.shape[0] > 1 else 0,)

        here = (rows_of(chunk), slice(None))
        a = a_ref[*of(a_ref), *(here[::-1] if product.transpose_a else here)]
        b = b_ref[*of(b_ref), :, :]
        if at_edge and ("k" in dynamic or product.k % blocks.k):
            a = _mask_depth(a, product.a_axes[1], depth, (product.k, product.m))
            b = _mask_depth(b, product.b_axes[0], depth, (product.k, product.n))
        total = _dot(a, b, product)
        if total_ref is not None:
            # A select hides behind the MXU; clearing the accumulator beforehand would not.
            total += jnp.where(is_first, 0, total_ref[*of(total_ref), *here])
            if not at_edge or len(contraction) > 1:
                total_ref[*of(total_ref), *here] = total
        if at_edge:
            bias = None if bias_ref is None else bias_ref[here if bias_ref.shape[0] > 1 else ...]
            left = {"m": (0, rows - chunk * blocks.chunk), "n": (1, columns)}
            mask = dict(left[x] for x in dynamic if x in left and product.zero_padding)
            result = keep_live(finish(total, bias, product), mask)
            out_ref[*of(out_ref), *here] = result.astype(out_ref.dtype)

    def each_live_chunk(at_edge: bool) -> None:
        @pl.loop(0, live_chunks)
        def _(chunk: Any) -> None:
            pl.loop(0, blocks.batch, unroll=True)(partial(multiply, chunk, at_edge=at_edge))

    if blocks.k < product.k:
        lax.cond(depth <= blocks.k, lambda: each_live_chunk(True), lambda: each_live_chunk(False))
    else:
        each_live_chunk(True)

    if product.zero_padding and {"m", "n"} & set(dynamic):

        @pl.loop(live_chunks, jnp.where(is_first, chunks, 0))
        def clear(chunk: Any) -> None:
            shape = (*out_ref.shape[:-2], blocks.chunk, blocks.n)
            out_ref[..., rows_of(chunk), :] = jnp.zeros(shape, out_ref.dtype)


def _mask_depth(x: jax.Array, axis: int, depth: jax.Array, sizes: tuple[int, int]) -> jax.Array:
    """`sizes` are the whole operand's k and its other side."""
    stored_rows = sizes[axis % 2]
    # Mosaic can't mask a packed array that XLA stores in less than a register's rows.
    dtype = accumulator(x.dtype) if stored_rows < sublanes(x.dtype) else x.dtype
    return keep_live(x.astype(dtype), {axis: depth}).astype(x.dtype)


def _dot(a: jax.Array, b: jax.Array, product: Product) -> jax.Array:
    dot = partial(
        lax.dot_general,
        dimension_numbers=(((product.a_axes[1] % 2,), (product.b_axes[0] % 2,)), ((), ())),
        preferred_element_type=accumulator(a.dtype),
        # Spelled out, or an ambient `default_matmul_precision` would break narrow operands.
        precision=lax.Precision.DEFAULT,
    )
    if a.dtype != jnp.float32 or product.precision == "medium":
        return dot(a, b)
    if product.precision == "highest":
        return dot(a, b, precision=lax.Precision.HIGHEST)
    # Mosaic has no three-pass mode.
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    return dot(a_high, b_high) + (dot(a_high, b_low) + dot(a_low, b_high))


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two bfloat16 numbers whose sum is `x` to 16 bits."""
    high = x.astype(jnp.bfloat16)
    return high, (x - high.astype(jnp.float32)).astype(jnp.bfloat16)
