from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.view_copy(v, (-1,)), torch.permute_copy(v, (1, 0)), torch.unbind_copy(v, 1)",
    "v.diagonal_scatter(w.diagonal(1), 1)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
