from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "v.tril(), v.triu(-1), x.tril(n - 4), torch.eye(n), torch.eye(n, 3, dtype=torch.bool)",
    "torch.triu_indices(n, n, 1), torch.tril_indices(n, 3, -1), torch.tril_indices(3, n, 2)",
    "torch.diag(v[:, 0]), v.diag(1), v.T.diag_embed(-1, 2, 0), v.diagflat(1)",
    "(v @ v.T).trace()",
    "L.vander(v[:, 0]), torch.vander(v[:, 0].detach(), 3)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
