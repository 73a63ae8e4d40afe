from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.addmv(w[:, 0], v, x[0], beta=0.5, alpha=2)",
    "torch.addbmm(x[:2, :2], v.view(n, 2, 2), w.view(n, 2, 2))",
    "F.bilinear(v, w, x.view(2, 4, 4), x[0, :2])",
    "F.bilinear(v.int(), w.int(), x.view(2, 4, 4).int())",
    "L.cross(v[:, :3], w[:, 1:]), L.vecdot(v, w, dim=0)",
    "L.multi_dot([x[:4], v.T, v])",
]


@over(EXPRESSIONS, quick=2)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
