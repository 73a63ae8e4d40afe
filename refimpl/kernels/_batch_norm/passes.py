"""The schedule that batch_norm and its gradient share: sum over the tiles, then map over them.

The grid is (channel blocks, steps). The first half of the steps reads each live tile, adds it to
the sums and keeps it in VMEM. The second half maps the kept tiles to the result, so HBM is read
once. A step with nothing to fetch names the block that it already holds, which costs no DMA.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels._batch_norm.blocks import Tiling
from refimpl.kernels._dispatch import result_type
from refimpl.kernels._extents import LiveExtent, keep_live

Arrays = Sequence[jax.Array]


@dataclass(frozen=True)
class Tile:
    """One block of each input."""

    refs: Sequence[Any]
    is_first: jax.Array
    # For each summed axis, how much of the block is live; None if all of it always is.
    extents: dict[int, LiveExtent]

    def load(self) -> Arrays:
        return [ref[...].astype(jnp.float32) for ref in self.refs]

    def sum(self, x: jax.Array) -> jax.Array:
        """Over each channel's live elements."""
        # Major axes go first, being plain vector adds. Masking late leaves less to mask.
        major = [axis for axis in self.extents if axis < x.ndim - 2]
        for axis in sorted(
            self.extents, key=lambda a: (a not in major, self.extents[a] is not None)
        ):
            x = keep_live(x, {axis: self.extents[axis]}).sum(axis, keepdims=True)
        return x

    def count(self) -> jax.Array:
        count = jnp.float32(1)
        for axis, extent in self.extents.items():
            size = self.refs[0].shape[axis]
            count *= size if extent is None else jnp.minimum(extent, size).astype(jnp.float32)
        return count


def two_passes(
    accumulate: Callable[[Tile, Arrays, Arrays], Arrays] | None,
    apply: Callable[[Tile, Arrays, Arrays], jax.Array],
    inputs: Arrays,
    channels: Arrays,
    rows: LiveExtent,
    *,
    sums: int,
    tiling: Tiling,
    name: str,
    interpret: Any,
) -> tuple[jax.Array, jax.Array]:
    """Returns the mapped array, zero beyond `rows`, and the `sums` vectors, stacked.

    Both callbacks take a tile, its part of the per-channel vectors `channels`, and the sums so
    far, which start at zero. Without `accumulate` there is only the second pass.
    """
    t = tiling
    first_pass = t.tiles if accumulate else 0
    kept = t.kept if accumulate else 0
    tiles_per_row_block = t.tiles // t.counts[t.row_axis]

    def live_tiles(rows_ref: Any) -> jax.Array:
        return pl.cdiv(rows_ref[0], t.block[t.row_axis]) * tiles_per_row_block

    def position(tile: jax.Array, channel_block: Any) -> tuple[Any, ...]:
        index = {t.channel_axis: channel_block}
        for axis in t.summed_axes[:0:-1]:
            tile, index[axis] = lax.div(tile, t.counts[axis]), lax.rem(tile, t.counts[axis])
        index[t.row_axis] = tile
        return tuple(index[axis] for axis in range(len(t.shape)))

    def input_index(channel_block: Any, step: Any, rows_ref: Any) -> tuple[Any, ...]:
        last = jnp.maximum(live_tiles(rows_ref) - 1, 0)
        again = jnp.where(step - first_pass < kept, last, step - first_pass)
        return position(jnp.minimum(jnp.where(step < first_pass, step, again), last), channel_block)

    def output_index(channel_block: Any, step: Any, _: Any) -> tuple[Any, ...]:
        return position(jnp.maximum(step - first_pass, 0), channel_block)

    def kernel(
        rows_ref: Any, in_refs: Any, channels_ref: Any, out_ref: Any, sums_ref: Any, keep_refs: Any
    ) -> None:
        step = pl.program_id(1)
        number = jnp.where(step < first_pass, step, step - first_pass)
        is_live = number < live_tiles(rows_ref)
        extents: dict[int, LiveExtent] = dict.fromkeys(t.summed_axes)
        for axis, index in enumerate(position(number, 0)):
            if axis == t.row_axis and rows is not None:
                extents[axis] = rows_ref[0] - index * t.block[axis]
            elif axis in extents and t.shape[axis] % t.block[axis]:
                extents[axis] = t.shape[axis] - index * t.block[axis]

        def arguments(refs: Sequence[Any]) -> tuple[Tile, Arrays, Arrays]:
            tile = Tile(refs, number == 0, extents)
            vectors = [channels_ref[i] for i in range(len(channels))]
            return tile, vectors, [sums_ref[i] for i in range(sums)]

        def write(refs: Sequence[Any]) -> None:
            result = keep_live(apply(*arguments(refs)), {t.row_axis: extents[t.row_axis]})
            out_ref[...] = result.astype(out_ref.dtype)

        @pl.when(step == 0)
        def start() -> None:
            sums_ref[...] = jnp.zeros_like(sums_ref)

        if accumulate:

            @pl.when((step < first_pass) & is_live)
            def add() -> None:
                for i, total in enumerate(accumulate(*arguments(in_refs))):
                    sums_ref[i] = total

            @pl.when((step < kept) & is_live)
            def keep() -> None:
                for keep_ref, in_ref in zip(keep_refs, in_refs, strict=True):
                    keep_ref[number] = in_ref[...]

            @pl.when((step >= first_pass) & is_live & (number < kept))
            def map_kept() -> None:
                write([ref.at[number] for ref in keep_refs])

        if kept < t.tiles:

            @pl.when((step >= first_pass) & is_live & (number >= kept))
            def map_fetched() -> None:
                write(in_refs)

        if rows is not None:

            @pl.when((step >= first_pass) & ~is_live)
            def clear() -> None:
                out_ref[...] = jnp.zeros_like(out_ref)

    def on_channel_axis(value: Any, elsewhere: int) -> tuple[Any, ...]:
        return tuple(value if axis == t.channel_axis else elsewhere for axis in range(len(t.shape)))

    def vectors_spec(count: int) -> pl.BlockSpec:
        block = (count, *on_channel_axis(t.block[t.channel_axis], 1))
        return pl.BlockSpec(
            block, lambda channel_block, *_: (0, *on_channel_axis(channel_block, 0))
        )

    dtype, vector_shape = inputs[0].dtype, on_channel_axis(t.shape[t.channel_axis], 1)
    result, totals = pl.pallas_call(
        kernel,
        out_shape=(
            result_type(t.shape, dtype, like=inputs[0]),
            result_type((sums, *vector_shape), jnp.float32, like=inputs[0]),
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(t.counts[t.channel_axis], first_pass + t.tiles),
            in_specs=[
                [pl.BlockSpec(t.block, input_index) for _ in inputs],
                vectors_spec(len(channels)),
            ],
            out_specs=(pl.BlockSpec(t.block, output_index), vectors_spec(sums)),
            scratch_shapes=[[pltpu.VMEM((kept, *t.block), dtype) for _ in inputs if kept]],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=t.vmem_bytes
        ),
        interpret=interpret,
        name=name,
    )(
        jnp.array([t.shape[t.row_axis] if rows is None else rows], jnp.int32),
        [x.transpose(t.order) for x in inputs],
        jnp.stack(channels).reshape(-1, *vector_shape),
    )
    restored = result.transpose([t.order.index(axis) for axis in range(len(t.order))])
    return restored, totals.reshape(sums, -1)
