"""The matrix factorisations and solvers that stay in the graph, and the shapes of their results.

LAPACK leaves matrices in column order, which later views depend on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import Size, check_same_shape, is_inexact
from refimpl.decomps.registry import shape_rule

aten = torch.ops.aten
Results = tuple[Tensor, ...]


def matrix_sizes(name: str, x: Tensor) -> tuple[list[Size], Size, Size]:
    """The batch, the rows and the columns."""
    check(x.ndim >= 2, f"{name}: expected at least 2 dimensions")
    check(is_inexact(x), f"{name}: expected floats or complex numbers, got {x.dtype}")
    return list(x.shape[:-2]), x.shape[-2], x.shape[-1]


def square_sizes(name: str, x: Tensor) -> tuple[list[Size], Size]:
    batch, rows, columns = matrix_sizes(name, x)
    check(rows == columns, f"{name}: the matrices must be square")
    return batch, x.shape[-1]


def _matrices(
    x: Tensor, batch: Sequence[Size], rows: Size, columns: Size, dtype: torch.dtype | None = None
) -> Tensor:
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    return torch.empty_permuted(
        [*batch, rows, columns], order, dtype=dtype or x.dtype, device=x.device
    )


def _integers(x: Tensor, *shape: Size) -> Tensor:
    return x.new_empty(shape, dtype=torch.int32)


def _reals(x: Tensor, *shape: Size) -> Tensor:
    return x.new_empty(shape, dtype=x.dtype.to_real())


@shape_rule(aten.linalg_cholesky_ex.default)
def cholesky_shape(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> Results:
    batch, n = square_sizes("cholesky", x)
    return _matrices(x, batch, n, n), _integers(x, *batch)


@shape_rule(aten.linalg_inv_ex.default)
def inverse_shape(x: Tensor, *, check_errors: bool = False) -> Results:
    batch, n = square_sizes("inv", x)
    return _matrices(x, batch, n, n), _integers(x, *batch)


@shape_rule(aten.linalg_lu_factor_ex.default)
def pivoted_factor_shape(x: Tensor, **options: bool) -> Results:
    batch, m, n = matrix_sizes("lu_factor", x)
    return (
        _matrices(x, batch, m, n),
        _integers(x, *batch, torch.sym_min(m, n)),
        _integers(x, *batch),
    )


@shape_rule(aten.linalg_ldl_factor_ex.default)
def symmetric_factor_shape(x: Tensor, **options: bool) -> Results:
    batch, n = square_sizes("ldl_factor", x)
    return _matrices(x, batch, n, n), _integers(x, *batch, n), _integers(x, *batch)


@shape_rule(aten.lu_unpack.default)
def lu_unpack_shape(
    x: Tensor, pivots: Tensor, data: bool = True, permutation: bool = True
) -> Results:
    batch, m, n = matrix_sizes("lu_unpack", x)
    k = torch.sym_min(m, n)
    if permutation:
        check_same_shape(pivots.shape, [*batch, k], "lu_unpack: the pivots have the wrong shape")
    shapes = [(m, m, permutation), (m, k, data), (k, n, data)]
    return tuple(x.new_empty([*batch, *shape] if wanted else [0]) for *shape, wanted in shapes)


@shape_rule(aten._linalg_det.default)
def determinant_shape(x: Tensor) -> Results:
    batch, n = square_sizes("det", x)
    return x.new_empty(batch), _matrices(x, batch, n, n), _integers(x, *batch, n)


@shape_rule(aten._linalg_slogdet.default)
def log_determinant_shape(x: Tensor) -> Results:
    sign, *factors = determinant_shape(x)
    return sign, _reals(x, *sign.shape), *factors


@shape_rule(aten.linalg_qr.default)
def qr_shape(x: Tensor, mode: str = "reduced") -> Results:
    check(mode in ("reduced", "complete", "r"), f"qr: there is no mode {mode!r}")
    batch, m, n = matrix_sizes("qr", x)
    k = m if mode == "complete" else torch.sym_min(m, n)
    return x.new_empty(0) if mode == "r" else _matrices(x, batch, m, k), _matrices(x, batch, k, n)


@shape_rule(aten.geqrf.default)
def reflectors_shape(x: Tensor) -> Results:
    batch, m, n = matrix_sizes("geqrf", x)
    return _matrices(x, batch, m, n), x.new_empty([*batch, torch.sym_min(m, n)])


@shape_rule(aten.linalg_householder_product.default)
def householder_product_shape(x: Tensor, tau: Tensor) -> Tensor:
    batch, m, n = matrix_sizes("householder_product", x)
    check(m >= n, "householder_product: the matrices are wider than they are tall")
    check(n >= tau.shape[-1], "householder_product: there are more factors than reflectors")
    check_same_shape(tau.shape[:-1], batch, "householder_product: the batches differ")
    return _matrices(x, batch, m, n)


@shape_rule(aten._linalg_svd.default)
def svd_shape(
    x: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> Results:
    """The number of singular values is a `min`, so it never asks which side is shorter."""
    batch, m, n = matrix_sizes("svd", x)
    k = torch.sym_min(m, n)
    if not compute_uv:
        return x.new_empty(0), _reals(x, *batch, k), x.new_empty(0)
    left = _matrices(x, batch, m, m if full_matrices else k)
    return left, _reals(x, *batch, k), _matrices(x, batch, n if full_matrices else k, n)


@shape_rule(aten._linalg_eigh.default)
def eigh_shape(x: Tensor, UPLO: str = "L", compute_v: bool = True) -> Results:
    check(UPLO.upper() in ("L", "U"), "eigh: UPLO must be 'L' or 'U'")
    batch, n = square_sizes("eigh", x)
    return _reals(x, *batch, n), _matrices(x, batch, n, n) if compute_v else x.new_empty(0)


@shape_rule(aten.linalg_eig.default)
def eig_shape(x: Tensor) -> Results:
    batch, n = square_sizes("eig", x)
    dtype = x.dtype.to_complex()
    return x.new_empty([*batch, n], dtype=dtype), _matrices(x, batch, n, n, dtype)


@shape_rule(aten.linalg_matrix_exp.default)
def matrix_exp_shape(x: Tensor) -> Tensor:
    square_sizes("matrix_exp", x)
    return x.new_empty(x.shape)


def _solution(name: str, matrices: Tensor, b: Tensor, left: bool) -> Tensor:
    _, n = square_sizes(name, matrices)
    _, rows, columns = matrix_sizes(name, b)
    check(matrices.dtype == b.dtype, f"{name}: the two sides differ in dtype")
    check((rows if left else columns) == n, f"{name}: the two sides differ in size")
    batch = torch.broadcast_shapes(matrices.shape[:-2], b.shape[:-2])
    return _matrices(b, batch, rows, columns) if left else b.new_empty([*batch, rows, columns])


@shape_rule(aten.linalg_solve_triangular.default)
def triangular_solution_shape(
    x: Tensor, b: Tensor, *, left: bool = True, **options: bool
) -> Tensor:
    result = _solution("solve_triangular", x, b, left)
    return _matrices(b, result.shape[:-2], *result.shape[-2:])


@shape_rule(aten.linalg_lu_solve.default, aten.linalg_ldl_solve.default)
def factored_solution_shape(
    x: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, **options: bool
) -> Tensor:
    check_same_shape(pivots.shape, x.shape[:-1], "solve: the pivots have the wrong shape")
    return _solution("solve", x, b, left)
