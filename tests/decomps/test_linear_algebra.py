from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "L.solve(v @ v.T + torch.eye(n), w), L.solve(x[:4], v, left=False)",
    "L.solve(v @ v.T + torch.eye(n), w[:, 0])",
    "torch.cholesky_solve(w, L.cholesky(v @ v.T + torch.eye(n)))",
    "L.cholesky(torch.eye(2) * (n - 3))",
    "L.pinv(v), L.matrix_rank(v), L.cond(v)",
    "L.lstsq(v, w).solution",
    "L.matrix_power(v @ v.T / 8 + torch.eye(n), -3), L.matrix_power(v.view(n, 2, 2), 0)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
