import pytest
import torch
from torch import linalg

from tests.lowerings.selections import (
    assert_both_reject,
    assert_selection_matches,
    assert_selection_trains,
    randn,
)

TALL_TO_EMPTY = (5, 4, 3, 2, 1, 0)


@pytest.mark.parametrize(
    "dtype", [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.sweep)]
)
def test_qr_and_svd_of_a_run_time_number_of_rows(dtype):
    def factors(v):
        v = v[..., 0] + 1j * v[..., 1] if dtype.is_complex else v[..., 0]
        u, s, vh = linalg.svd(v, full_matrices=False)
        return linalg.qr(v), s, u @ vh, linalg.svdvals(v.T)

    assert_selection_trains(factors, randn(5, 3, 2, dtype=torch.float64), TALL_TO_EMPTY)


def test_singular_vectors_of_a_deficient_matrix_stay_out_of_the_padding():
    def products(v):
        u, s, vh = linalg.svd(v)
        return u.T @ u, vh @ vh.T, s

    assert_selection_matches(products, randn(5, 1) * torch.tensor([1, 0, 0]), TALL_TO_EMPTY)


def spectral_functions(a):
    values, vectors = linalg.eigh(a, "U")
    return (
        values,
        (vectors * values.cos().unsqueeze(-2)) @ vectors.mT,
        linalg.eigvals(a).sin().sum(-1),
        linalg.householder_product(a, a.sum(-1)),
    )


@pytest.mark.sweep
def test_eigenvalues_of_a_padded_batch():
    assert_selection_trains(spectral_functions, randn(4, 3, 3, dtype=torch.float64))


def test_eigenvalues_of_a_run_time_size():
    assert_selection_trains(
        lambda v: spectral_functions(v @ v.cos().T), randn(4, 4, dtype=torch.float64)
    )


def test_matrix_exp_of_a_run_time_size():
    assert_selection_trains(lambda v: (v @ v.cos().T).matrix_exp(), randn(4, 2))


@pytest.mark.parametrize("function", [linalg.svdvals, linalg.eig])
def test_nan_fails(function):
    assert_both_reject(function, torch.full((3, 3), torch.nan), match="NaN")
