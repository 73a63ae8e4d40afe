import pytest
import torch
from torch import linalg

from tests import harness
from tests.lowerings.selections import assert_both_reject, assert_selection_trains, randn


def solutions(a, b):
    definite = a @ a.mH + torch.eye(a.shape[-1])
    return (
        linalg.inv(a),
        linalg.det(a),
        linalg.slogdet(a),
        linalg.solve(a, b),
        linalg.lu_solve(*linalg.lu_factor(a), b.mT, left=False),
        linalg.solve_triangular(a, b, upper=True),
        linalg.cholesky(definite, upper=True),
    )


@pytest.mark.sweep
def test_a_padded_batch():
    assert_selection_trains(lambda v: solutions(v + 3 * torch.eye(3), v[..., :2]), randn(4, 3, 3))


def test_a_run_time_matrix_size():
    def solve(v):
        return solutions(v @ v.cos().T + 3 * torch.eye(v.shape[0]).flip(0) + 1, v)

    assert_selection_trains(solve, randn(4, 2, dtype=torch.float64))


def test_lu_of_tall_and_wide_selections():
    def factors(v):
        permutation, *triangles = linalg.lu(v)
        return permutation.detach(), triangles

    assert_selection_trains(factors, randn(5, 3), (5, 4, 2, 0))


@pytest.mark.parametrize(
    ("function", "cause"), [(linalg.inv, "singular"), (linalg.cholesky, "positive definite")]
)
def test_bad_matrices_fail(function, cause):
    assert_both_reject(function, torch.ones(2, 2), match=cause)


def test_info_says_where_a_factorisation_failed():
    def infos(a):
        return linalg.cholesky_ex(a).info, linalg.inv_ex(a).info

    harness.assert_matches_eager(infos, ((1 - torch.eye(6, 5)).diag_embed(),))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_unread_triangle_of_a_cholesky_factor_has_eagers_gradient(dtype):
    def solve(a, b):
        factor = (a.tril(-1) + 3 * torch.eye(3)).to(dtype) + (a - a.detach())
        factor = factor + 1j * b.tril(-1) if dtype.is_complex else factor
        solution = torch.cholesky_solve(b.to(dtype), factor.mH, upper=True)
        return solution, torch.cholesky_inverse(factor)

    harness.assert_trains_like_eager(solve, (randn(2, 3, 3), randn(2, 3, 3).cos()))
