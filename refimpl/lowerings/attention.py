"""Attention. Its operands are brought to the kernel's four axes, and their sizes become lengths."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from refimpl.decomps.attention import attention
from refimpl.decomps.inner_ops import noted
from refimpl.kernels._attention import attend
from refimpl.kernels._attention.masks import Formula, Mask
from refimpl.kernels._attention.reference import Sequences
from refimpl.kernels._matmul.reference import accumulator
from refimpl.lowerings.call import Call
from refimpl.lowerings.facts import ELEMENTWISE, PASS, OpView
from refimpl.lowerings.precision import at_precision
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, broadcast, filled, is_static, live_mask, replaced

# What a mask's formula may hold, by ATen's names. See `planning/attention_masks.py`.
MASK_OPS: dict[str, Callable[..., jax.Array]] = {
    **{
        name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "sub", "abs")
    },
    **{
        name: getattr(jnp, name)
        for kind in ("bitwise", "logical")
        for name in (f"{kind}_and", f"{kind}_or", f"{kind}_xor", f"{kind}_not")
    },
    "where": jnp.where,
}
_Term = Padded | int | tuple[Any, ...]


def _dims(op: OpView) -> str:
    """Queries are apart, unless a causal mask needs their positions."""
    rows = "_" if op.is_causal else "l"
    masks = (
        "*" if x.ndim < 2 else f"...{'_' if x.shape[-2] == 1 else rows}_" for x in op.operands[3:]
    )
    return f"{', '.join([f'...{rows}_', '...__', '...__', *masks])} -> ...{rows}_"


def _work(op: OpView) -> float:
    """Two products and a softmax, for each pair of a query and a key."""
    pairs = math.prod(op.result.shape[:-1]) * op.key.shape[-2]
    return pairs * (op.query.shape[-1] + op.value.shape[-1] + 4 * PASS)


@lowers(attention, padding="carried", dims=_dims, work=_work)
def lower_attention(
    call: Call,
    query: Padded,
    key: Padded,
    value: Padded,
    mask: _Term | None,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> jax.Array:
    shape, sizes, rank = call.shape, call.sizes, len(call.shape)
    key, value = _with_rank(key, rank), _with_rank(value, rank)
    shares_keys = grouped or (rank > 2 and _is_one(key.sizes[-3]) and _is_one(value.sizes[-3]))
    # With three dimensions the first is taken for the batch, whose dead rows can be skipped.
    batch = rank - 3 if rank > 3 or shares_keys else rank - 2
    # The kernel knows no dead head and no dead part of a width, so those are cleared.
    of_heads = range(batch, rank - 2)
    cleared = *of_heads, rank - 1

    def folded(x: Padded, dims: Sequence[int] = cleared) -> jax.Array:
        data = filled(x, 0, dims).data
        leading = math.prod(data.shape[:batch]), math.prod(data.shape[batch:-2])
        return data.reshape(*leading, *data.shape[-2:])

    def fitted(x: Padded, last: Sequence[tuple[int, Extent]]) -> Padded:
        """With the result's leading dimensions, and then these capacities and sizes."""
        leading = rank - len(last)
        capacities, live = zip(*last, strict=True)
        return broadcast(x, (*shape[:leading], *capacities), (*sizes[:leading], *live))

    rows, columns = (shape[-2], sizes[-2]), (key.shape[-2], key.sizes[-2])
    heads = [(key.shape[-3], key.sizes[-3])] if shares_keys else []
    width, value_width = (query.shape[-1], query.sizes[-1]), (shape[-1], sizes[-1])
    q = folded(fitted(query, [rows, width]))
    k = folded(fitted(key, [*heads, columns, width]))
    v = folded(fitted(value, [*heads, columns, value_width]))
    if scale is None and not is_static(width[1]):
        # The kernel scales by the buffer's width. This factor is exactly 1 if all of that is live.
        live = jnp.maximum(width[1], 1).astype(accumulator(q.dtype))
        q = (q * jnp.sqrt(width[0] / live)).astype(q.dtype)

    def for_kernel(term: _Term) -> Mask:
        if isinstance(term, tuple):
            return Formula(MASK_OPS[term[0]], tuple(map(for_kernel, term[1:])))
        if isinstance(term, int):
            return jnp.full((1, 1, 1, 1), term, jnp.int32)
        whole = (*shape[:-1], columns[0]), (*sizes[:-1], columns[1])
        return folded(_fitted_mask(term, *whole, batch), of_heads)

    mask = _unexpanded(call, mask) if isinstance(mask, Padded) else mask
    of_scores = None if mask is None else for_kernel(mask)
    live_rows = Padded(jnp.empty(shape[:batch], bool), sizes[:batch])
    x = Sequences(
        q, k, v, of_scores, _lengths(sizes[-2], live_rows), _lengths(columns[1], live_rows)
    )

    def run(x: Sequences, precision: str) -> jax.Array:
        kernels = call.options.kernels
        return attend(x, causal=is_causal, scale=scale, precision=precision, kernels=kernels)

    data = at_precision(run, "matmul", call.options.flags, q.dtype, x).reshape(shape)
    return filled(Padded(data, sizes), 0, cleared).data


def _is_one(size: Extent) -> bool:
    return is_static(size) and size == 1


def _with_rank(x: Padded, rank: int) -> Padded:
    added = (1,) * (rank - x.ndim)
    return Padded(x.data.reshape(added + x.shape), added + x.sizes)


def _unexpanded(call: Call, mask: Padded) -> Padded:
    """A padding mask is often expanded to a row for each query, which would be written out."""
    for dim in range(mask.ndim):
        # From the end, since a plan may have left out the leading dimensions that `expand` adds.
        if mask.shape[dim] > 1 and call.is_expanded("mask", dim - mask.ndim):
            first = lax.slice_in_dim(mask.data, 0, 1, axis=dim)
            mask = Padded(first, replaced(mask.sizes, dim, 1))
    return mask


def _fitted_mask(mask: Padded, shape: Sequence[int], sizes: Sequence[Extent], batch: int) -> Padded:
    """As the scores are, but for its sizes of 1. The batch's dimensions broadcast all or none."""
    mask = _with_rank(mask, len(shape))
    stays = list(map(_is_one, mask.sizes))
    stays[:batch] = [all(stays[:batch])] * batch
    for dim in compress(range(len(shape)), stays):
        shape, sizes = replaced(shape, dim, 1), replaced(sizes, dim, 1)
    return broadcast(mask, shape, sizes)


def _lengths(size: Extent, rows: Padded) -> jax.Array | None:
    """A dead row of the batch has a length of 0."""
    if all(map(is_static, rows.sizes)):
        return None if is_static(size) else jnp.int32(size).reshape(1, 1, 1, 1)
    lengths = jnp.where(live_mask(rows), jnp.int32(size), 0)
    return jnp.broadcast_to(lengths, rows.shape).reshape(rows.data.size, 1, 1, 1)


@lowers(noted, padding="carried", dims=ELEMENTWISE, work=0)
def lower_noted(call: Call, x: Padded, text: str) -> jax.Array:
    return x.data
