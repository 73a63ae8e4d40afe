import pytest
import torch
from torch import linalg

import refimpl
from tests import harness
from tests.lowerings.selections import assert_both_reject, assert_selection_matches, randn


def factors_and_solution(a, hermitian=False):
    packed, pivots, info = linalg.ldl_factor_ex(a, hermitian=hermitian)
    sides = a[..., :1].cos() * torch.arange(3)
    return packed, pivots, info, linalg.ldl_solve(packed, pivots, sides, hermitian=hermitian)


def test_a_run_time_matrix_size():
    function = lambda v: factors_and_solution((3 * v @ v.cos().T).sin())  # noqa: E731
    assert_selection_matches(function, randn(7, 4), tolerance=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("hermitian", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_padded_batch_with_blocks_of_both_sizes(dtype, hermitian):
    a = randn(20, 6, 6, dtype=dtype)
    pivots = linalg.ldl_factor(a, hermitian=hermitian).pivots
    assert (pivots < 0).any() and (pivots > torch.arange(1, 7)).any()
    assert_selection_matches(lambda v: factors_and_solution(v, hermitian), a, tolerance=2e-3)


@pytest.mark.sweep
def test_a_singular_matrix_is_reported():
    a = torch.stack([torch.ones(3, 3), torch.zeros(3, 3), torch.eye(3).flip(0)])
    harness.assert_matches_eager(lambda a: tuple(linalg.ldl_factor_ex(a)), (a,))
    assert_both_reject(linalg.ldl_factor, a, match="singular")


@pytest.mark.sweep
def test_it_has_no_gradient_as_in_eager():
    packed = refimpl.compile(lambda a: linalg.ldl_factor(a).LD)
    with pytest.raises(refimpl.UnsupportedError, match=r"(?s)ldl_factor.*PyTorch defines none"):
        packed(torch.eye(2, requires_grad=True)).sum().backward()
