"""The LDL factors of a symmetric matrix, with Bunch and Kaufman's pivots, in LAPACK's format.

D has blocks of one row or two. Each step treats its block as two rows, of which the second may be
the identity's. A step's swap leaves the earlier columns of L as they are.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.matrices import embedded, over_batch, times
from refimpl.lowerings.registry import lowers
from refimpl.lowerings.undifferentiable import without_derivative
from refimpl.padded import Padded, filled, live_mask, replaced, resized

aten = torch.ops.aten

# The threshold that bounds the growth of the elements best.
_ALPHA = (1 + math.sqrt(17)) / 8


class _PivotBlock(NamedTuple):
    """The block of D that starts at row `first`."""

    first: jax.Array
    is_pair: jax.Array
    hermitian: bool

    @property
    def last(self) -> jax.Array:
        return self.first + self.is_pair

    def selector(self, a: jax.Array) -> jax.Array:
        """For each row of `a`, whether it is the block's first, and whether its second."""
        rows = _rows(a)
        return jnp.stack([rows == self.first, (rows == self.last) & self.is_pair], 1)

    def rows_of(self, a: jax.Array) -> jax.Array:
        return jnp.stack([a[self.first], jnp.where(self.is_pair, a[self.last], 0)])

    def with_rows(self, a: jax.Array, rows: jax.Array) -> jax.Array:
        first, second = self.selector(a).T[..., None]
        return jnp.where(first, rows[0], jnp.where(second, rows[1], a))

    def below(self, a: jax.Array) -> jax.Array:
        return jnp.where((_rows(a) > self.last)[:, None], self.rows_of(a.T).T, 0)

    def inverse(self, a: jax.Array) -> jax.Array:
        """Scaled by the pair's largest element, so that the determinant can't overflow."""
        top, side = a[self.first, self.first], jnp.where(self.is_pair, a[self.last, self.first], 0)
        bottom = jnp.where(self.is_pair, a[self.last, self.last], 1)
        scale = jnp.where(self.is_pair, jnp.abs(side), 1)
        top, side, bottom = top / scale, side / scale, bottom / scale
        across = _mirrored(side, self.hermitian)
        adjugate = jnp.array([[bottom, -across], [-side, top]])
        return adjugate / ((top * bottom - side * across) * scale)


def _rows(a: jax.Array) -> jax.Array:
    return jnp.arange(len(a), dtype=jnp.int32)


def _mirrored(a: jax.Array, hermitian: bool) -> jax.Array:
    return a.T.conj() if hermitian else a.T


def _swap(a: jax.Array, one: jax.Array, other: jax.Array) -> jax.Array:
    rows = _rows(a)
    return jnp.where(rows == one, other, jnp.where(rows == other, one, rows))


def _magnitude(a: jax.Array) -> jax.Array:
    return jnp.abs(a.real) + jnp.abs(a.imag)


def _pivot(a: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The row to swap in, whether the block is a pair, and whether there is no pivot at all."""
    rows, own = _rows(a), _magnitude(a[k, k])
    column = jnp.where(rows > k, _magnitude(a[:, k]), 0)
    rival, largest = lax.argmax(column, 0, jnp.int32), column.max()
    beside = jnp.where((rows >= k) & (rows != rival), _magnitude(a[:, rival]), 0).max()
    is_singular = (jnp.maximum(own, largest) == 0) | jnp.isnan(own)
    stays = is_singular | (own >= _ALPHA * largest) | (own >= _ALPHA * largest * (largest / beside))
    is_pair = ~stays & (_magnitude(a[rival, rival]) < _ALPHA * beside) & (rival > k)
    return jnp.where(stays | (rival <= k), k, rival), is_pair, is_singular


def _factor(a: jax.Array, hermitian: bool) -> tuple[jax.Array, ...]:
    rows = _rows(a)

    def with_real_diagonal(a: jax.Array) -> jax.Array:
        return jnp.where(rows == rows[:, None], a.real, a) if hermitian else a

    def step(state: tuple[jax.Array, ...]) -> Any:
        k, a, pivots, info = state
        rival, is_pair, is_singular = _pivot(a, k)
        block = _PivotBlock(k, is_pair, hermitian)
        order = _swap(a, block.last, rival)
        a = jnp.where(rows >= k, a[order][:, order], a)
        below = block.below(a)
        multipliers = jnp.where(is_singular, below, times(below, block.inverse(a)))
        later = (rows > block.last) & (rows > block.last)[:, None] & ~is_singular
        a = jnp.where(later, a - times(multipliers, _mirrored(below, hermitian)), a)
        a = jnp.where((rows > block.last)[:, None], block.with_rows(a.T, multipliers.T).T, a)
        pivots = jnp.where(block.selector(a).any(1), jnp.where(is_pair, ~rival, rival + 1), pivots)
        info = jnp.where(is_singular & (info == 0), k + 1, info)
        return block.last + 1, with_real_diagonal(a), pivots, info

    whole = with_real_diagonal(jnp.tril(a) + _mirrored(jnp.tril(a, -1), hermitian))
    start = jnp.int32(0), whole, rows + 1, jnp.int32(0)
    _, a, pivots, info = lax.while_loop(lambda state: state[0] < len(a), step, start)
    return jnp.tril(a), pivots, info


def _solve(a: jax.Array, pivots: jax.Array, b: jax.Array, hermitian: bool) -> jax.Array:
    def swapped(b: jax.Array, block: _PivotBlock) -> jax.Array:
        return b[_swap(a, block.last, jnp.abs(pivots[block.last]) - 1)]

    def down(state: tuple[jax.Array, ...]) -> Any:
        k, b = state
        block = _PivotBlock(k, pivots[k] < 0, hermitian)
        b = swapped(b, block)
        own = block.rows_of(b)
        b = jnp.where((_rows(a) > block.last)[:, None], b - times(block.below(a), own), b)
        return block.last + 1, block.with_rows(b, times(block.inverse(a), own))

    def up(state: tuple[jax.Array, ...]) -> Any:
        k, b = state
        block = _PivotBlock(k - (pivots[k] < 0), pivots[k] < 0, hermitian)
        solved = jnp.where((_rows(a) > k)[:, None], b, 0)
        own = block.rows_of(b) - times(_mirrored(block.below(a), hermitian), solved)
        return block.first - 1, swapped(block.with_rows(b, own), block)

    _, b = lax.while_loop(lambda state: state[0] < len(a), down, (jnp.int32(0), b))
    return lax.while_loop(lambda state: state[0] >= 0, up, (jnp.int32(len(a) - 1), b))[1]


@lowers(aten.linalg_ldl_factor_ex.default, padding="unread")
def ldl_factor(
    call: Call, x: Padded, hermitian: bool = False, check_errors: bool = False
) -> tuple[jax.Array, ...]:
    a = embedded(x)
    if a.size == 0:
        return a, jnp.zeros(a.shape[:-1], jnp.int32), jnp.zeros(a.shape[:-2], jnp.int32)
    factor = jnp.vectorize(partial(_factor, hermitian=hermitian), signature="(n,n)->(n,n),(n),()")
    packed, pivots, info = without_derivative(call, factor, a)
    if check_errors:
        call.check(~info.any(), "a matrix is singular")
    return packed, pivots, info


@lowers(aten.linalg_ldl_solve.default, padding="unread")
def ldl_solve(
    call: Call, x: Padded, pivots: Padded, b: Padded, hermitian: bool = False
) -> jax.Array:
    a, sides = embedded(over_batch(call, x)), filled(over_batch(call, b), 0).data
    if 0 in (a.size, sides.size):
        return sides
    pivots, rows = over_batch(call, pivots, 1), x.sizes[-1]
    live, inside = live_mask(pivots), (pivots.data != 0) & (jnp.abs(pivots.data) <= rows)
    call.check((inside | ~live).all(), "a pivot is 0, or beyond {0}", rows)
    given = resized(jnp.where(live & inside, pivots.data, 0), a.shape[:-1]).astype(jnp.int32)
    given = jnp.where(given == 0, jnp.arange(a.shape[-1], dtype=jnp.int32) + 1, given)
    solve = jnp.vectorize(partial(_solve, hermitian=hermitian), signature="(n,n),(n),(n,k)->(n,k)")
    sides = resized(sides, replaced(sides.shape, -2, a.shape[-1]))
    return without_derivative(call, solve, a, given, sides)
