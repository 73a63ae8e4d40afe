"""What attention computes, in plain JAX. Short sequences run this as it is."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._attention.masks import Mask, written_out
from refimpl.kernels._dispatch import Kernels
from refimpl.kernels._half import accumulated, is_half
from refimpl.kernels._matmul.reference import PRECISIONS, accumulator


class Sequences(NamedTuple):
    """Each has four axes. Those of `mask`, `queries` and `keys` broadcast against the scores'."""

    q: jax.Array  # [batch, heads, queries, width]
    k: jax.Array  # [batch, key heads, keys, width]
    v: jax.Array  # [batch, key heads, keys, value width]
    # True where a query may see a key, or floats to add to the scores.
    mask: Mask | None
    # Live lengths: int32, with one for all the batch or one for each row. None if all is live.
    queries: jax.Array | None
    keys: jax.Array | None


@dataclass(frozen=True)
class Settings:
    causal: bool
    scale: float
    precision: str
    kernels: Kernels


class Softmax(NamedTuple):
    """What a backward pass needs to find the weights again: `exp(score - peak) / total`.

    One logsumexp would do, but for masks of `finfo.min`, beside which `log(total)` rounds away.
    """

    peak: jax.Array  # [batch, heads, queries, 1]
    total: jax.Array


class Positions(NamedTuple):
    """The number of each query or key, and whether it holds data: None if all do."""

    number: jax.Array  # [1, 1, length, 1]
    is_live: jax.Array | None

    @classmethod
    def of(cls, x: jax.Array, length: jax.Array | None) -> "Positions":
        positions = lax.broadcasted_iota(np.int32, (1, 1, x.shape[2], 1), 2)
        return cls(positions, None if length is None else positions < length)

    def only(self, x: jax.Array) -> jax.Array:
        """It selects, because 0 * NaN is NaN."""
        return x if self.is_live is None else jnp.where(self.is_live, x, 0)


def reference(x: Sequences, settings: Settings) -> jax.Array:
    rows, columns = Positions.of(x.q, x.queries), Positions.of(x.k, x.keys)
    mask = None if x.mask is None else written_out(x.mask)
    found = scores(rows.only(x.q), columns.only(x.k), mask, rows, columns, settings)
    # A query that sees no key gets zeros: its peak stays finite, and it divides by one.
    peak = lax.stop_gradient(found).max(-1, keepdims=True, initial=jnp.finfo(found.dtype).min)
    weights = jnp.exp(found - peak)
    weights /= at_least_one(weights.sum(-1, keepdims=True))
    return rows.only(weighted(weights, columns.only(x.v), settings).astype(x.q.dtype))


def at_least_one(total: jax.Array) -> jax.Array:
    """The largest weight is exp(0), so a total is under one only if it is zero."""
    return lax.select(total == 0, lax.full_like(total, 1), total)


def scores(
    q: jax.Array,
    k: jax.Array,
    mask: jax.Array | None,
    rows: Positions,
    columns: Positions,
    settings: Settings,
) -> jax.Array:
    """[batch, heads, queries, keys], with -inf where a query may not see a key."""
    if is_half(q.dtype):  # Scaling the queries is less work, but would round them.
        found = pairwise(q, k, settings) * settings.scale
    else:
        found = pairwise(q * settings.scale, k, settings)
    conditions = []
    if mask is not None and mask.dtype != np.bool_:
        found += rows.only(mask).astype(found.dtype)
    elif mask is not None:
        conditions.append(mask)
    if columns.is_live is not None:
        conditions.append(columns.is_live.mT)
    if settings.causal:
        conditions.append(columns.number.mT <= rows.number)
    return jnp.where(reduce(jnp.logical_and, conditions), found, -np.inf) if conditions else found


def pairwise(q: jax.Array, k: jax.Array, settings: Settings) -> jax.Array:
    """`q @ k.mT`, where each head of `k` serves several of `q`."""
    return _product(_grouped(q, k.shape[1]), k, (3, 3), settings).reshape(*q.shape[:3], k.shape[2])


def weighted(weights: jax.Array, v: jax.Array, settings: Settings) -> jax.Array:
    """`weights @ v`, likewise. As in eager's fused kernels, the weights are rounded first."""
    found = _product(_grouped(weights.astype(v.dtype), v.shape[1]), v, (3, 2), settings)
    return found.reshape(*weights.shape[:3], v.shape[3])


def by_key(weights: jax.Array, q: jax.Array, key_heads: int, settings: Settings) -> jax.Array:
    """`weights.mT @ q`, summed over the heads that share their keys."""
    weights, q = (_grouped(x, key_heads) for x in (weights.astype(q.dtype), q))
    # A CPU's fastest product can't read its left operand transposed, so that is the small one.
    return _product(q.mT, weights, (3, 2), settings).mT


def _grouped(x: jax.Array, key_heads: int) -> jax.Array:
    """The heads that share their keys are just more queries, so no key is ever copied."""
    batch, heads, length, width = x.shape
    return x.reshape(batch, key_heads, heads // max(key_heads, 1) * length, width)


def _product(a: jax.Array, b: jax.Array, axes: tuple[int, int], settings: Settings) -> jax.Array:
    multiply = partial(
        lax.dot_general,
        dimension_numbers=(((axes[0],), (axes[1],)), ((0, 1), (0, 1))),
        precision=PRECISIONS[settings.precision],
        preferred_element_type=accumulator(a.dtype),
    )
    return accumulated(multiply, a, b, widen_on_cpu=True)
