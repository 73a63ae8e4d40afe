"""`torch.linalg`, in terms of the few factorisations that stay in the graph."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import HAS_CHOLESKY
from refimpl.decomps.checks import assume, check
from refimpl.decomps.factorisations import Results, matrix_sizes, square_sizes
from refimpl.decomps.operands import as_tensor, check_values, extend, merge
from refimpl.decomps.reductions import amax_or
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


@transcribes(aten._linalg_check_errors)
def check_errors(info: Tensor, api_name: str, *, is_matrix: bool) -> None:
    cause = "is not positive definite" if "cholesky" in api_name else "is singular"
    check_values(info == 0, f"{api_name}: a matrix {cause}")


def _identity_like(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device).expand(x.shape)


if HAS_CHOLESKY:

    @transcribes(aten.cholesky)
    def cholesky(x: Tensor, upper: bool = False) -> Tensor:
        return torch.linalg.cholesky(x, upper=upper)


@transcribes(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    halfway = torch.linalg.solve_triangular(lower, b, upper=False)
    return torch.linalg.solve_triangular(lower.mH, halfway, upper=True)


@transcribes(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    check_values(factor.diagonal(0, -2, -1) != 0, "cholesky_inverse: the factor is singular")
    return aten.cholesky_solve(_identity_like(factor), factor, upper)


@transcribes(aten.triangular_solve)
def triangular_solve(
    b: Tensor, x: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Results:
    solution = torch.linalg.solve_triangular(
        x.mT if transpose else x, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return solution, x.expand([*solution.shape[:-2], *x.shape[-2:]]).clone()


def _holds_vectors(x: Tensor, b: Tensor) -> bool:
    """Whether the right-hand side `b` is vectors, which eager decides by comparing shapes."""
    if b.ndim != x.ndim - 1 or b.ndim == 1:
        return b.ndim == 1
    same: Any = True
    for one, other in zip(x.shape, b.shape, strict=False):
        same = same & (one == other)
    return assume(same, "solve takes its right-hand side for a batch of vectors")


@transcribes(aten._linalg_solve_ex)
def solve(x: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Results:
    square_sizes("solve", x)
    vectors = _holds_vectors(x, b)
    check(left or not vectors, "solve: left=False needs matrices on both sides")
    factors, pivots, info = aten.linalg_lu_factor_ex(x, check_errors=check_errors)
    solution = aten.linalg_lu_solve(factors, pivots, b.unsqueeze(-1) if vectors else b, left=left)
    return solution.squeeze(-1) if vectors else solution, factors, pivots, info


@transcribes(aten.linalg_lu)
def lu(x: Tensor, *, pivot: bool = True) -> Results:
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(x, pivot=pivot)[:2], True, pivot)


@transcribes(aten.svd)
def svd(x: Tensor, some: bool = True, compute_uv: bool = True) -> Results:
    batch, m, n = matrix_sizes("svd", x)
    if not compute_uv:
        return x.new_zeros([*batch, m, m]), torch.linalg.svdvals(x), x.new_zeros([*batch, n, n])
    left, values, right = torch.linalg.svd(x, full_matrices=not some)
    return left, values, right.mH


@transcribes(aten._linalg_eigvals)
def eigvals(x: Tensor) -> Tensor:
    return aten.linalg_eig(x)[0]


@transcribes(aten.ormqr)
def ormqr(
    x: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    _, m, n = matrix_sizes("ormqr", x)
    check(tau.shape[-1] == torch.sym_min(m, n), "ormqr: expected one factor for each reflector")
    q = torch.linalg.householder_product(extend(x, -1, 0, after=m - n), tau)
    q = q.mH if transpose else q
    return q @ other if left else other @ q


def _significant(
    x: Tensor, values: Tensor, atol: Tensor | float | None, rtol: Tensor | float | None
) -> Tensor:
    """Which singular values are above the tolerance. An empty matrix has none, and no largest."""
    atol = as_tensor(0 if atol is None else atol, values) if not torch.is_tensor(atol) else atol
    if rtol is None:
        default = as_tensor(torch.sym_max(*x.shape[-2:]), values) * torch.finfo(values.dtype).eps
        rtol = torch.where(atol > 0, 0, default)
    tolerance = torch.maximum(atol, rtol * amax_or(values, [-1], False, 0))
    return values > tolerance.unsqueeze(-1)


@transcribes(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def matrix_rank(
    x: Tensor,
    *,
    atol: Tensor | float | None = None,
    rtol: Tensor | float | None = None,
    hermitian: bool = False,
) -> Tensor:
    values = torch.linalg.eigvalsh(x).abs() if hermitian else torch.linalg.svdvals(x)
    return _significant(x, values, atol, rtol).sum(-1)


@transcribes(aten.linalg_matrix_rank.default, aten.linalg_matrix_rank.tol_tensor)
def matrix_rank_by_tolerance(x: Tensor, tol: Tensor | float, hermitian: bool = False) -> Tensor:
    return matrix_rank(x, atol=tol, rtol=0, hermitian=hermitian)


@transcribes(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pinv(
    x: Tensor,
    *,
    atol: Tensor | float | None = None,
    rtol: Tensor | float | None = None,
    hermitian: bool = False,
) -> Tensor:
    """Takes its value from a factorisation, and its gradient from the formula that eager uses.

    A factorisation's own gradient is infinite where two singular values are equal.
    """
    fixed = x.detach()
    if hermitian:
        values, left = torch.linalg.eigh(fixed)
        right = left.mH
    else:
        left, values, right = torch.linalg.svd(fixed, full_matrices=False)
    reciprocals = torch.where(_significant(x, values.abs(), atol, rtol), 1 / values, 0)
    inverse = (right.mH * reciprocals.unsqueeze(-2)) @ left.mH
    change = x - fixed
    # The slope halfway along `change`, which is zero, makes the second derivative right too.
    halfway = inverse + _pinv_change(fixed, inverse, change) / 2
    return inverse + _pinv_change(fixed + change / 2, halfway, change)


def _pinv_change(x: Tensor, inverse: Tensor, change: Tensor) -> Tensor:
    of_rows = inverse @ inverse.mH @ change.mH
    of_columns = change.mH @ inverse.mH @ inverse
    outside = of_rows - of_rows @ x @ inverse + of_columns - inverse @ x @ of_columns
    return outside - inverse @ change @ inverse


@transcribes(aten.linalg_pinv.default, aten.linalg_pinv.rcond_tensor)
def pinv_by_ratio(x: Tensor, rcond: Tensor | float, hermitian: bool = False) -> Tensor:
    return pinv(x, rtol=rcond, hermitian=hermitian)


@transcribes(aten.linalg_lstsq)
def lstsq(
    x: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Results:
    """The solution of least norm. Which other results eager fills in depends on the driver."""
    driver = driver or "gelsy"
    check(driver in ("gels", "gelsy", "gelsd", "gelss"), f"lstsq: there is no driver {driver!r}")
    _, m, n = matrix_sizes("lstsq", x)
    vectors = _holds_vectors(x, b)
    b = b.unsqueeze(-1) if vectors else b
    solution = pinv(x, rtol=0 if driver == "gels" else rcond) @ b
    values = torch.linalg.svdvals(x.detach())
    rank = _significant(x, values, None, rcond).sum(-1)
    residuals = values.new_zeros(0)
    if driver != "gelsy" and assume(m > n, "lstsq gives residuals only for more rows than columns"):
        full_rank: Any = True if driver == "gels" else (rank == n).all().item()
        if assume(full_rank, "lstsq gives residuals only for matrices of full rank"):
            residuals = (x @ solution - b).abs().square().sum(-2)
    return (
        solution.squeeze(-1) if vectors else solution,
        residuals,
        rank.new_zeros(0) if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else values.new_zeros(0),
    )


@transcribes(aten.linalg_cond)
def cond(x: Tensor, p: float | str | None = None) -> Tensor:
    """Zero for an empty matrix comes from a `where`, and not from asking for its size."""
    _, m, n = matrix_sizes("cond", x)
    if p in (None, 2, -2):
        values = torch.linalg.svdvals(x)
        largest, smallest = (
            amax_or(values, [-1], False, 0),
            -amax_or(-values, [-1], False, -math.inf),
        )
        ratio = smallest / largest if p == -2 else largest / smallest
        return torch.where(as_tensor(m * n, x, torch.int64) == 0, 0, ratio)
    inverse, info = torch.linalg.inv_ex(x)
    ratio = torch.linalg.matrix_norm(x, p) * torch.linalg.matrix_norm(inverse, p)
    return torch.where((info > 0) | ratio.isnan(), math.inf, ratio)


@transcribes(aten.linalg_matrix_power)
def matrix_power(x: Tensor, n: int) -> Tensor:
    check(x.ndim >= 2, "matrix_power: expected at least 2 dimensions")
    check(x.shape[-2] == x.shape[-1], "matrix_power: the matrices must be square")
    if n < 0:
        return matrix_power(torch.linalg.inv(x), -n)
    if n <= 1:
        # Eager tracks even the zeroth power, with a gradient of zero.
        x = x if n else torch.where(as_tensor(False, x, torch.bool), x, _identity_like(x))
        return x.clone(memory_format=torch.contiguous_format)
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


@transcribes(aten.linalg_tensorinv)
def tensorinv(x: Tensor, ind: int = 2) -> Tensor:
    check(ind > 0, "tensorinv: ind must be positive")
    inverse = torch.linalg.inv(merge(merge(x, ind), 0, ind))
    return inverse.reshape([*x.shape[ind:], *x.shape[:ind]])


@transcribes(aten.linalg_tensorsolve)
def tensorsolve(x: Tensor, b: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    if dims is not None:
        x = x.movedim(list(dims), list(range(-len(dims), 0)))
    solution = torch.linalg.solve(merge(merge(x, b.ndim), 0, b.ndim), merge(b))
    return solution.reshape(x.shape[b.ndim :])
