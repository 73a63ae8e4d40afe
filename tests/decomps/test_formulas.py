from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.fmax(v.log(), w).detach(), torch.fmin(v, w), v.exp2(), v.round(decimals=2)",
    "torch.hypot(v * 1e30, w * 1e30) / 1e30",
    "v.angle(), (v + 1j * w).angle(), torch.polar(v.abs(), w)",
    "torch.ldexp(v, w), torch.ldexp(v.detach() * 1e-30, torch.tensor(200)) / 2.0**100",
    "torch.special.spherical_bessel_j0(v.detach())",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
