from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "L.inv(v.view(-1, 2, 2)), L.det(v.view(-1, 2, 2)), L.slogdet(v @ v.T + torch.eye(n))",
    "L.cholesky(v @ v.T + torch.eye(n))",
    "L.svdvals(v), L.svd(v, full_matrices=False)",
    "L.qr(v), L.lu(v)",
    "L.eigh(v.T @ v + x[:4].abs().diag().diag())[0], L.matrix_exp(v.view(-1, 2, 2))",
    "L.solve_triangular(v @ v.T + torch.eye(n), w, upper=True)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
