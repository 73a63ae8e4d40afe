"""JAX's splash attention, steered by tables that are made at run time.

Splash reads from scalar memory which blocks to run and which to fetch. It makes those tables from
a mask that is known while tracing, or that is written out in full. Here they follow from the live
lengths, so a dead block is neither fetched nor multiplied. Splash also lacks a scale, lengths that
its blocks don't divide, and a way to keep out NaN, so one pass prepares each operand.

One name is private to JAX. It is imported where it is used, so that a release which moves it
breaks this back end alone.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from refimpl.kernels._attention.masks import written_out
from refimpl.kernels._attention.reference import Positions, Sequences, Settings, Softmax
from refimpl.kernels._chip import LANES, multiplies, round_up, target_chips
from refimpl.kernels._dispatch import supports, unchecked

_Result = TypeVar("_Result")

# The backward kernels hold several float32 arrays of a block's size, in 16 MiB of VMEM.
_LARGEST_BLOCK = 512
_WIDEST_HEAD = 256
# A sink is a score with no value. This one takes all the weight of a query that sees no key, which
# so gives zeros, and none of any other's.
_SINK = splash.DEFAULT_MASK_VALUE / 2


def takes(x: Sequences) -> bool:
    """Splash adds no floats to its scores, and tables for each head would fill scalar memory."""
    is_plain = x.mask is None or (x.mask.dtype == np.bool_ and x.mask.shape[1] == 1)
    return is_plain and supports("attention", x.q.dtype)


def pays(x: Sequences) -> bool:
    """With few queries, most of each block would be padding."""
    fits = x.q.shape[2] >= LANES and max(x.q.shape[3], x.v.shape[3]) <= _WIDEST_HEAD
    return fits and multiplies(x.q.dtype) and _tables_fit(x)


def _tables_fit(x: Sequences) -> bool:
    """Each has an int32 for each block of the scores, so a long sequence fills scalar memory."""
    sizes = _block_sizes(x)
    height, width = _for_backward(sizes.block_q, sizes.block_kv)
    blocks = pl.cdiv(x.q.shape[2], height) * pl.cdiv(x.k.shape[2], width)
    tables = 2 if x.mask is None or x.mask.shape[2] == 1 else 3
    return 4 * blocks * tables < min(chip.smem_capacity_bytes for chip in target_chips())


def forward(x: Sequences, settings: Settings, interpret: bool) -> tuple[jax.Array, Softmax]:
    def run(x: Sequences) -> tuple[jax.Array, Softmax]:
        call = _Splash(x, settings, interpret)
        kernel = splash.SplashAttentionKernel(
            call.tables(call.sizes.block_q, call.sizes.block_kv),
            None,
            None,
            save_residuals=True,
            **call.options,
        )
        out, (logsumexp,) = kernel(*call.operands)
        peak = _unfolded(logsumexp[..., None], x.q)
        return _unfolded(out, x.q), Softmax(peak, jnp.ones_like(peak))

    return _by_batch_row(run, settings, x)


def backward(
    x: Sequences,
    out: jax.Array,
    softmax: Softmax,
    d_out: jax.Array,
    settings: Settings,
    interpret: bool,
) -> dict[str, jax.Array]:
    # The rule of splash's own `custom_vjp`: `jax.vjp` would run the forward pass again.
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
        _splash_attention_bwd,
    )

    def run(
        x: Sequences, out: jax.Array, peak: jax.Array, d_out: jax.Array
    ) -> dict[str, jax.Array]:
        call = _Splash(x, settings, interpret)
        sides = _for_backward(call.sizes.block_q, call.sizes.block_kv)
        saved = call.like_queries(out), call.like_queries(peak)[..., 0]
        tables = call.tables(*sides), call.tables(*sides, by_key=True)
        d_q, d_k, d_v = _splash_attention_bwd(
            save_residuals=False,
            res=(*call.operands, *saved, *tables),
            do=call.like_queries(d_out),
            **call.options,
        )[3:6]
        d_q = _scaled(d_q, settings.scale)
        return {"q": _unfolded(d_q, x.q), "k": _unfolded(d_k, x.k), "v": _unfolded(d_v, x.v)}

    return _by_batch_row(run, settings, x, out, softmax.peak + jnp.log(softmax.total), d_out)


def _by_batch_row(
    run: Callable[..., _Result], settings: Settings, x: Sequences, *more: jax.Array
) -> _Result:
    """Splash has no batch axis. Rows that share their lengths and mask are just more heads."""
    run = unchecked(run)
    leaves, tree = jax.tree.flatten((x, *more))

    def of_row(own: dict[int, jax.Array]) -> _Result:
        row = [own[i][None] if i in own else each for i, each in enumerate(leaves)]
        return jax.tree.map(lambda result: result[0], run(*jax.tree.unflatten(tree, row)))

    # Splash's products take the ambient precision, and Mosaic has none between these two.
    is_exact = x.q.dtype == np.float32 and settings.precision != "medium"
    precision = jax.default_matmul_precision("highest" if is_exact else "default")
    with precision, jax.named_scope("refimpl_attention"):
        if all(each.shape[0] == 1 for each in (x.mask, x.queries, x.keys) if each is not None):
            return run(x, *more)
        return lax.map(of_row, {i: each for i, each in enumerate(leaves) if len(each) > 1})


class _Splash:
    """The arguments of one call of splash, for batch rows that all see the same keys."""

    def __init__(self, x: Sequences, settings: Settings, interpret: bool) -> None:
        self.sizes = sizes = _block_sizes(x)
        self._rows, columns = Positions.of(x.q, x.queries), Positions.of(x.k, x.keys)
        self._queries = queries = round_up(x.q.shape[2], sizes.block_q)
        self._keys = keys = round_up(x.k.shape[2], sizes.block_kv)

        # Query i sees the keys before ends[i]. One comparison so covers both lengths and causality.
        positions = lax.iota(np.int32, queries)
        live_keys = x.k.shape[2] if x.keys is None else x.keys.reshape(())
        live_queries = x.q.shape[2] if x.queries is None else x.queries.reshape(())
        ends = jnp.minimum(positions + 1, live_keys) if settings.causal else live_keys
        self._ends = jnp.where(positions < live_queries, ends, 0)

        # A mask on the keys alone is a segment id for each. Any other is read a block at a time.
        self._visible = self._mask = segments = None
        if x.mask is not None:
            mask = jnp.broadcast_to(written_out(x.mask)[0, 0], (x.mask.shape[2], x.k.shape[2]))
            if len(mask) == 1:
                self._visible = _extended(mask[0], keys)
                segments = splash.SegmentIds(jnp.ones_like(positions), jnp.int32(self._visible))
            else:
                inside = lax.iota(np.int32, keys)[None] < self._ends[:, None]
                self._mask = _extended(mask, queries, keys) & inside
        is_full = x.queries is None and x.keys is None and not settings.causal
        is_full = is_full and (queries, keys) == (x.q.shape[2], x.k.shape[2])
        self._compares = self._mask is None and not is_full

        q = self.like_queries(_scaled(x.q, settings.scale))
        k, v = (_folded(columns.only(each), keys) for each in (x.k, x.v))
        self.operands = q, k, v, segments, jnp.full(len(q), _SINK, np.float32)
        self.options: dict[str, Any] = {
            "is_mqa": False,
            "block_sizes": sizes,
            "mask_value": splash.DEFAULT_MASK_VALUE,
            "mask_function": jnp.greater if self._compares else None,
            "attn_logits_soft_cap": None,
            "residual_checkpoint_name": None,
            "interpret": interpret,
        }

    def like_queries(self, x: jax.Array) -> jax.Array:
        return _folded(self._rows.only(x), self._queries)

    def tables(self, height: int, width: int, by_key: bool = False) -> MaskInfo:
        """For a kernel that steps through the keys, or with `by_key` through the queries."""
        shape = self._queries // height, self._keys // width
        if self._mask is None:
            ends = self._ends.reshape(-1, height).max(1, keepdims=True)
            runs = lax.broadcasted_iota(np.int32, shape, 1) * width < ends
            if self._visible is not None:
                runs &= self._visible.reshape(1, -1, width).any(2)
        else:
            blocks = self._mask.reshape(shape[0], height, shape[1], width).swapaxes(1, 2)
            runs = blocks.any((2, 3))
        # A step that is skipped names the block that is there already, so nothing is fetched.
        axis = 0 if by_key else 1
        runs = runs.astype(np.int32)
        fetched = lax.cummax(runs * lax.broadcasted_iota(np.int32, shape, axis), axis)
        info = MaskInfo(fetched[None], None, runs[None], None, None)
        if self._mask is None:
            return info._replace(q_sequence=self._ends if self._compares else None)  # type: ignore[arg-type]
        numbers = lax.iota(np.int32, runs.size).reshape(shape)
        blocks = blocks.reshape(-1, height, width)
        return info._replace(
            mask_next=lax.cummax(runs * numbers, axis)[None],
            partial_mask_blocks=blocks.mT if by_key else blocks,
        )


def _block_sizes(x: Sequences) -> splash.BlockSizes:
    """The forward kernel holds less, so its blocks may be larger, and it has fewer dead steps."""
    is_light = x.q.dtype.itemsize == 2 and max(x.q.shape[3], x.v.shape[3]) <= LANES
    largest = _LARGEST_BLOCK * (2 if is_light and x.mask is None else 1)
    height, width = (_side(each.shape[2], largest) for each in (x.q, x.k))
    rows, columns = _for_backward(height, width)
    return splash.BlockSizes(
        block_q=height,
        block_kv=width,
        block_kv_compute=columns,
        block_q_dkv=rows,
        block_kv_dkv=columns,
        block_q_dq=rows,
        block_kv_dq=columns,
    )


def _for_backward(height: int, width: int) -> tuple[int, int]:
    return min(height, _LARGEST_BLOCK), min(width, _LARGEST_BLOCK)


def _side(length: int, largest: int) -> int:
    """The largest power of two whose multiples overshoot `length` by no more than a quarter."""
    side = largest
    while side > LANES and 4 * round_up(length, side) > 5 * length:
        side //= 2
    return side


def _scaled(x: jax.Array, scale: float) -> jax.Array:
    return (x.astype(np.float32) * scale).astype(x.dtype)


def _extended(x: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def _folded(x: jax.Array, length: int) -> jax.Array:
    return _extended(x, *x.shape[:2], length, x.shape[3]).reshape(-1, length, x.shape[3])


def _unfolded(x: jax.Array, like: jax.Array) -> jax.Array:
    return x[:, : like.shape[2]].reshape(*like.shape[:3], x.shape[2])
