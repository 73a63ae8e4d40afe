import math

import pytest
import torch

import refimpl
from tests.decomps.expressions import assert_matches_eager
from tests.harness import assert_trains_like_eager

BESSEL = ["i0", "i0e", "i1", "i1e"] + [
    f"{scaled}modified_bessel_k{order}" for scaled in ("", "scaled_") for order in (0, 1)
]
CHEBYSHEV = [f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"]


def traced_and_eager(names, *args):
    def each(*args):
        return {name: getattr(torch.special, name)(*args) for name in names}

    return refimpl.trace(each, args).module()(*args), each(*args)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_bessel_functions_hold_their_precision_at_every_scale(dtype, rtol):
    scales = torch.logspace(-12, 12, 200, dtype=dtype)
    x = torch.cat([scales, -scales, torch.tensor([0, math.nan], dtype=dtype)])
    actual, expected = traced_and_eager(BESSEL, x)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-30, equal_nan=True)


def test_chebyshev_polynomials_inside_outside_and_at_the_ends():
    x, degree = torch.arange(-24, 25)[:, None] / 8, torch.arange(-2.0, 12)
    torch.testing.assert_close(*traced_and_eager(CHEBYSHEV, x, degree), rtol=1e-4, atol=1e-4)


def test_bessel_functions_have_eagers_gradients():
    assert_matches_eager("torch.special.i0e(v), torch.special.i1(v)")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_ndtr_has_a_finite_gradient_in_both_tails(dtype):
    assert_trains_like_eager(torch.special.log_ndtr, (torch.linspace(-20, 40, 61, dtype=dtype),))
