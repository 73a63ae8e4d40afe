from math import inf, nan

import pytest
import torch
from torch import special

import refimpl
from tests.lowerings.selections import assert_selection_trains, randn

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 1e-6, 1.999, 7.3, -7.3, 40.25, inf, -inf, nan]


@pytest.mark.sweep
def test_special_functions_train():
    def functions(v):
        positive = v.abs() + 0.5
        return (
            *(f(v) for f in (torch.erfc, special.erfcx, special.i0e, special.i1e, torch.lgamma)),
            *(f(v.sigmoid()) for f in (torch.erfinv, special.ndtri)),
            *(torch.polygamma(order, v.tanh() / 4 - 14.5) for order in (0, 2)),
            special.zeta(2.5, positive),
            torch.igamma(positive.detach() * 2, positive),
            torch.copysign(v, v.flip(0)),
            torch.nextafter(v, positive),
            torch.ldexp(v, (3 * positive).int()),
            torch.frexp(v),
        )

    assert_selection_trains(functions, randn(6))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-6)])
def test_poles_and_edges(dtype, tolerance):
    names = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 airy_ai digamma gammaln erfcx ndtri i0e i1e"
    polynomials = "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l"

    def functions(x):
        degrees = torch.tensor([[-1], [0], [1], [4]])
        return {name: getattr(special, name)(x) for name in names.split()} | {
            name: getattr(special, name)(x[:-3], degrees)
            for name in (*polynomials.split(), "legendre_polynomial_p")
        }

    x = torch.tensor(EDGES, dtype=dtype)
    torch.testing.assert_close(
        refimpl.compile(functions)(x), functions(x), rtol=tolerance, atol=tolerance, equal_nan=True
    )


@pytest.mark.sweep
def test_zeta_has_no_gradient_by_its_exponent():
    fast = refimpl.compile(lambda x: torch.special.zeta(x, 2.0))
    with pytest.raises(refimpl.UnsupportedError, match=r"zeta.*exponent"):
        fast(torch.full([2], 3.0, requires_grad=True)).sum().backward()
