"""LU and Cholesky factors, and the inverses, determinants and solutions that come of them."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.matrices import (
    adjoint,
    diagonal_of,
    embedded,
    hermitian,
    live_diagonal,
    over_batch,
    times,
)
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, filled, live_mask, replaced, resized

aten = torch.ops.aten
Results = tuple[jax.Array, ...]

_solve_lower = partial(lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True)
_solve_upper = partial(lax.linalg.triangular_solve, left_side=True, lower=False)


@jax.custom_jvp
def _lu(a: jax.Array, live: jax.Array) -> Results:
    """Padded with zeros, since ones could draw pivots that reorder a tall matrix's live rows."""
    return tuple(lax.linalg.lu(a))


@_lu.defjvp
def _lu_jvp(primals: Results, tangents: Results) -> tuple[Results, Results]:
    """With X = inv(L) P dA inv(U), the changes are L tril(X, -1) and triu(X) U."""
    packed, *integers = _lu(*primals)
    *batch, m, n = packed.shape
    lower = jnp.tril(resized(packed, (*batch, m, m)), -1) + jnp.eye(m, dtype=packed.dtype)
    missing = jnp.eye(n, dtype=bool) & ~resized(primals[1], (*batch, n))[..., None]
    upper = jnp.where(missing, 1, jnp.triu(resized(packed, (*batch, n, n))))
    x = _solve_lower(lower, _rows(tangents[0], integers[1]))
    x = _solve_upper(upper, x, left_side=False)
    change = times(lower, jnp.tril(x, -1)) + times(jnp.triu(x), upper)
    return (packed, *integers), (change, *map(jax.custom_derivatives.zero_from_primal, integers))


def _rows(a: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.take_along_axis(a, order[..., None], -2, mode="clip")


@lowers(aten.linalg_lu_factor_ex.default, padding="zero")
def lu_factor(call: Call, x: Padded, pivot: bool = True, check_errors: bool = False) -> Results:
    """The last result is LAPACK's `info`: 0, or the number of the first zero pivot."""
    if not pivot:
        call.refuse("LU without pivoting exists on CUDA alone")
    if x.data.size == 0:
        pivots = jnp.zeros((*x.shape[:-2], min(x.shape[-2:])), jnp.int32)
        return x.data, pivots, jnp.zeros(x.shape[:-2], jnp.int32)
    live = live_diagonal(x)
    packed, pivots, _ = _lu(x.data, live)
    zero = (diagonal_of(packed) == 0) & live
    if check_errors:
        call.check(~zero.any(), "a matrix is singular")
    return packed, pivots + 1, jnp.where(zero.any(-1), zero.argmax(-1) + 1, 0)


def _row_order(call: Call, pivots: Padded, rows: Extent, capacity: int) -> jax.Array:
    """The permutation that LAPACK's swaps amount to. Padded rows stay where they are."""
    live = live_mask(pivots)
    inside = (pivots.data >= 1) & (pivots.data <= rows)
    call.check((inside | ~live).all(), "a pivot is outside 1 to {0}", rows)
    swaps = jnp.where(live & inside, pivots.data - 1, jnp.arange(pivots.shape[-1]))[..., :capacity]
    return lax.linalg.lu_pivots_to_permutation(swaps.astype(jnp.int32), capacity)


@lowers(aten.lu_unpack.default, padding="unread")
def lu_unpack(
    call: Call, x: Padded, pivots: Padded, unpack_data: bool = True, unpack_pivots: bool = True
) -> Results:
    permutation = lower = upper = jnp.zeros(0)
    if unpack_pivots:
        order = _row_order(call, pivots, x.sizes[-2], x.shape[-2])
        permutation = order[..., None, :] == jnp.arange(x.shape[-2])[:, None]
    if unpack_data:
        lower = jnp.tril(x.data, -1) + jnp.eye(x.shape[-2], x.shape[-1], dtype=x.dtype)
        upper = jnp.triu(x.data)
    return permutation, lower, upper


def _system(call: Call, x: Padded, b: Padded, left: bool) -> tuple[jax.Array, jax.Array]:
    a, sides = embedded(over_batch(call, x)), filled(over_batch(call, b), 0).data
    return a, resized(sides, replaced(sides.shape, -2 if left else -1, a.shape[-1]))


@lowers(aten.linalg_lu_solve.default, padding="unread")
def lu_solve(
    call: Call, x: Padded, pivots: Padded, b: Padded, left: bool = True, adjoint: bool = False
) -> jax.Array:
    packed, sides = _system(call, x, b, left)
    order = _row_order(call, over_batch(call, pivots, 1), x.sizes[-1], packed.shape[-1])
    # X A = B is the adjoint system of A, with adjoints for X and B.
    sides = sides if left else sides.mT.conj()
    if left != adjoint:
        solution = _solve_upper(packed, _solve_lower(packed, _rows(sides, order)))
    else:
        flags = {"transpose_a": True, "conjugate_a": True}
        solution = _solve_lower(packed, _solve_upper(packed, sides, **flags), **flags)
        solution = _rows(solution, jnp.argsort(order))
    return solution if left else solution.mT.conj()


@lowers(aten.linalg_solve_triangular.default, padding="unread")
def solve_triangular(
    call: Call, x: Padded, b: Padded, upper: bool, left: bool = True, unitriangular: bool = False
) -> jax.Array:
    return lax.linalg.triangular_solve(
        *_system(call, x, b, left), left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@lowers(aten.cholesky_solve.default, padding="unread")
def cholesky_solve(call: Call, b: Padded, x: Padded, upper: bool = False) -> jax.Array:
    """Reads one triangle, but as in eager the gradient is that of the whole factor's product."""
    factor, sides = _system(call, x, b, left=True)
    lower = adjoint(factor) if upper else factor

    def solve(_: object, sides: jax.Array) -> jax.Array:
        halfway = _solve_lower(lower, sides, unit_diagonal=False)
        return _solve_upper(adjoint(lower), halfway)

    return lax.custom_linear_solve(
        lambda solution: times(lower, times(adjoint(lower), solution)),
        sides,
        solve,
        lambda _, sides: solve(_, sides.conj()).conj(),
    )


def _constant(x: Padded) -> Padded:
    return Padded(lax.stop_gradient(x.data), x.sizes)


@lowers(aten.linalg_inv_ex.default, padding="zero")
def inverse(call: Call, x: Padded, check_errors: bool = False) -> Results:
    info = lu_factor(call, _constant(x), check_errors=check_errors)[2]
    return jnp.linalg.inv(embedded(x)), info


@lowers(aten._linalg_det.default, padding="zero")
def determinant(call: Call, x: Padded) -> Results:
    return jnp.linalg.det(embedded(x)), *lu_factor(call, _constant(x))[:2]


@lowers(aten._linalg_slogdet.default, padding="zero")
def log_determinant(call: Call, x: Padded) -> Results:
    return *jnp.linalg.slogdet(embedded(x)), *lu_factor(call, _constant(x))[:2]


def _is_indefinite(factor: jax.Array) -> jax.Array:
    return ~(diagonal_of(factor).real > 0).all(-1)


def _first_indefinite_minor(a: jax.Array) -> jax.Array:
    """JAX only says that a factorisation failed, so this bisects for where."""
    n = a.shape[-1]
    minor = jnp.maximum(jnp.arange(n), jnp.arange(n)[:, None])

    def halve(step: jax.Array, interval: Results) -> Results:
        good, bad = interval
        middle = (good + bad + 1) // 2
        leading = jnp.where(minor < middle[..., None, None], a, jnp.eye(n, dtype=a.dtype))
        fails = _is_indefinite(lax.linalg.cholesky(leading))
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    whole = jnp.zeros(a.shape[:-2], jnp.int32), jnp.full(a.shape[:-2], n, jnp.int32)
    return lax.fori_loop(0, n.bit_length(), halve, whole)[1]


@lowers(aten.linalg_cholesky_ex.default, padding="unread")
def cholesky(call: Call, x: Padded, upper: bool = False, check_errors: bool = False) -> Results:
    a = embedded(x)
    a = hermitian(adjoint(a) if upper else a)
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    failed = _is_indefinite(factor)
    if check_errors:
        call.check(~failed.any(), "a matrix is not positive definite")
    info = lax.cond(
        failed.any(),
        _first_indefinite_minor,
        lambda a: jnp.zeros(failed.shape, jnp.int32),
        lax.stop_gradient(a),
    )
    return adjoint(factor) if upper else factor, jnp.where(failed, info, 0)
