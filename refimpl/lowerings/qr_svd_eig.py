"""QR, singular values and eigenvalues. Zeros around a rectangular matrix leave its factors alone.

They also make the buffer singular, where JAX's derivatives divide by zero. So QR and the SVD have
derivatives of their own, which know the live part of the diagonal.
"""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import computation_dtype, is_complex
from refimpl.lowerings.matrices import (
    adjoint,
    diagonal_of,
    embedded,
    hermitian,
    live_diagonal,
    squared_up,
    times,
)
from refimpl.lowerings.registry import lowers
from refimpl.lowerings.undifferentiable import without_derivative
from refimpl.padded import Extent, Padded, is_static, padded_dims, positions, resized

aten = torch.ops.aten
Results = tuple[jax.Array, ...]

_MOST_HALVINGS = 64


def _live_columns(a: jax.Array, live: jax.Array) -> jax.Array:
    return jnp.where(live[..., None, :], a[..., : live.shape[-1]], 0)


def _imaginary_diagonal(a: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(a.shape[-1], dtype=bool), (a - a.conj()) / 2, 0)


@partial(jax.custom_jvp, nondiff_argnums=[0])
def _qr(complete: bool, a: jax.Array, live: jax.Array) -> Results:
    return tuple(lax.linalg.qr(a, full_matrices=complete))


@_qr.defjvp
def _qr_jvp(complete: bool, primals: Results, tangents: Results) -> tuple[Results, Results]:
    (_, live), (change, _) = primals, tangents
    whole_q, whole_r = _qr(complete, *primals)
    k = live.shape[-1]
    q, r = _live_columns(whole_q, live), whole_r[..., :k, :]
    square = jnp.where(live[..., None, :], r[..., :k], jnp.eye(k, dtype=r.dtype))
    divided = lax.linalg.triangular_solve(square, _live_columns(change, live))
    inner = times(adjoint(q), divided)
    # Q stays orthonormal, so Q^H dQ is skew, and R stays triangular, which fixes its lower half.
    skew = jnp.tril(inner, -1) - adjoint(jnp.tril(inner, -1)) + _imaginary_diagonal(inner)
    q_change = times(q, skew - inner) + divided
    r_change = times(adjoint(q), change) - times(skew, r)
    return (whole_q, whole_r), (resized(q_change, whole_q.shape), resized(r_change, whole_r.shape))


@lowers(aten.linalg_qr.default, padding="zero")
def qr(call: Call, x: Padded, mode: str = "reduced") -> Results:
    q, r = _qr(mode == "complete", x.data, live_diagonal(x))
    return jnp.zeros(0) if mode == "r" else q, r


@lowers(aten.geqrf.default, padding="zero")
def reflectors(call: Call, x: Padded) -> Results:
    vectors, factors = without_derivative(call, partial(jnp.linalg.qr, mode="raw"), x.data)
    return vectors.mT, factors


@lowers(aten.linalg_householder_product.default, padding="zero")
def householder_product(call: Call, x: Padded, tau: Padded) -> jax.Array:
    """All the reflections at once, as I - V T V^H, which has a derivative and no loop."""
    identity = jnp.eye(x.shape[-2], x.shape[-1], dtype=x.dtype)
    vectors = jnp.tril(x.data, -1) + identity
    factors = resized(tau.data, (*x.shape[:-2], x.shape[-1]))[..., None]
    overlaps = factors * times(adjoint(vectors), vectors)
    weights = lax.linalg.triangular_solve(
        overlaps, factors * times(adjoint(vectors), identity), left_side=True, unit_diagonal=True
    )
    return identity - times(vectors, weights)


def _within_live_rows(vectors: jax.Array, rows: Extent, live: jax.Array) -> jax.Array:
    """A vector with no singular value may stray into the padding. QR finds another that doesn't."""
    kept = jnp.where(positions(vectors.shape, -2) < rows, _live_columns(vectors, live), 0)
    q, r = lax.linalg.qr(resized(kept, vectors.shape), full_matrices=False)
    return q * jnp.where(diagonal_of(r).real < 0, -1, 1)[..., None, :]


@partial(jax.custom_jvp, nondiff_argnums=[0, 1])
def _svd(full: bool, padded: bool, a: jax.Array, live: jax.Array, m: Extent, n: Extent) -> Results:
    u, s, vh = lax.linalg.svd(a, full_matrices=full)
    if padded and a.size:
        return _within_live_rows(u, m, live), s, _within_live_rows(vh.mT, n, live).mT
    return u, s, vh


@_svd.defjvp
def _svd_jvp(
    full: bool, padded: bool, primals: Results, tangents: Results
) -> tuple[Results, Results]:
    """Like eager's, it leaves out the vectors that only `full_matrices` asks for."""
    (_, live, m, n), change = primals, tangents[0]
    whole_u, s, whole_vh = _svd(full, padded, *primals)
    u, v = _live_columns(whole_u, live), _live_columns(adjoint(whole_vh), live)
    inner = times(adjoint(u), change, v)
    row, column = s[..., None, :], s[..., None]
    pairs = live[..., None] & live[..., None, :] & ~jnp.eye(s.shape[-1], dtype=bool)
    gaps = jnp.where(pairs, (row - column) * (row + column), jnp.inf)
    phase = _imaginary_diagonal(inner) / jnp.where(row > 0, row, 1) if is_complex(u.dtype) else 0
    u_change = times(u, (inner * row + adjoint(inner * row)) / gaps + phase)
    v_change = times(v, (inner * column + adjoint(inner * column)) / gaps)

    def beyond(image: jax.Array, basis: jax.Array, is_longer: jax.Array) -> jax.Array:
        """The longer side's vectors can also turn out of the space that they span."""
        rest = image - times(basis, adjoint(basis), image)
        return rest / jnp.where(live[..., None, :] & is_longer, row, jnp.inf)

    u_change += beyond(times(change, v), u, m > n)
    v_change += beyond(times(adjoint(change), u), v, n > m)
    return (whole_u, s, whole_vh), (
        resized(u_change, whole_u.shape),
        diagonal_of(inner).real,
        resized(adjoint(v_change), whole_vh.shape),
    )


@lowers(aten._linalg_svd.default, padding="zero")
def svd(
    call: Call, x: Padded, full_matrices: bool = False, compute_uv: bool = True, driver: None = None
) -> Results:
    call.check(~jnp.isnan(x.data).any(), "a matrix holds NaN")
    if not compute_uv:
        return jnp.zeros(0), lax.linalg.svd(x.data, compute_uv=False), jnp.zeros(0)
    padded = not all(map(is_static, x.sizes[-2:]))
    return _svd(full_matrices, padded, x.data, live_diagonal(x), *x.sizes[-2:])


def _with_far_eigenvalues(x: Padded) -> tuple[jax.Array, jax.Array]:
    """Gives the padding distinct eigenvalues past a limit that no live one reaches."""
    radius = jnp.abs(lax.stop_gradient(x.data)).sum(-1).max(-1, initial=0)[..., None]
    radius = jnp.where(radius > 0, radius, 1)
    far = radius * jnp.linspace(2, 3, x.shape[-1], dtype=radius.dtype)
    return embedded(x, far[..., None]), 1.5 * radius


@lowers(aten._linalg_eigh.default, padding="zero")
def eigh(call: Call, x: Padded, UPLO: str = "L", compute_v: bool = True) -> Results:
    x = squared_up(x)
    a = hermitian(adjoint(x.data) if UPLO.upper() == "U" else x.data)
    a, _ = _with_far_eigenvalues(Padded(a, x.sizes))
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    return values, vectors if compute_v else jnp.zeros(0)


@lowers(aten.linalg_eig.default, padding="zero")
def eig(call: Call, x: Padded) -> Results:
    """XLA has this for CPUs and GPUs, but not for TPUs."""
    call.check(jnp.isfinite(x.data).all(), "a matrix holds NaN or infinity")
    a, limit = _with_far_eigenvalues(squared_up(x))
    values, vectors = lax.linalg.eig(a, compute_left_eigenvectors=False, enable_eigvec_derivs=True)
    if not padded_dims(x):
        return values, vectors
    order = jnp.argsort(jnp.abs(values) > limit, stable=True)
    vectors = jnp.take_along_axis(vectors, order[..., None, :], -1)
    return jnp.take_along_axis(values, order, -1), vectors


@lowers(aten.linalg_matrix_exp.default, padding="zero")
def matrix_exp(call: Call, x: Padded) -> jax.Array:
    """A Taylor series of the halved matrix, squared back. JAX's `expm` halves too few times."""
    a = squared_up(x).data.astype(computation_dtype(x.dtype))
    norm = jnp.abs(lax.stop_gradient(a)).sum(-1, keepdims=True).max(-2, keepdims=True, initial=0)
    halvings = jnp.maximum(jnp.frexp(norm)[1] - 1, 0)
    a = jnp.where(
        halvings <= _MOST_HALVINGS, a * jnp.ldexp(jnp.ones_like(norm), -halvings), jnp.nan
    )
    identity = jnp.eye(a.shape[-1], dtype=a.dtype)

    def add_term(total: jax.Array, k: jax.Array) -> tuple[jax.Array, None]:
        return identity + times(a, total) / k, None

    def square(power: jax.Array, k: jax.Array) -> tuple[jax.Array, None]:
        def squared() -> jax.Array:
            return jnp.where(k < halvings, times(power, power), power)

        return lax.cond((k < halvings).any(), squared, lambda: power), None

    orders = jnp.arange(16 if norm.dtype.itemsize == 4 else 25, 0, -1, dtype=norm.dtype)
    series, _ = lax.scan(add_term, jnp.broadcast_to(identity, a.shape), orders)
    return lax.scan(square, series, jnp.arange(_MOST_HALVINGS))[0]
