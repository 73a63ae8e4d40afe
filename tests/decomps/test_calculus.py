from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "v.diff(dim=0), v.diff(2, 0, prepend=x[:1]), (v > 0).diff(dim=0)",
    "torch.trapezoid(v, dim=0), torch.trapezoid(v, w[:, 0], dim=0)",
    "torch.cumulative_trapezoid(v, w, dim=1)",
    "torch.gradient(v, spacing=0.5)",
    "torch.gradient(v, spacing=(w[:, 0].abs().cumsum(0),), dim=0, edge_order=2)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
