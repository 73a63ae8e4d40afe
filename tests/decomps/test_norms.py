from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "v.norm(dim=0), v.norm(1), v.norm(3, 0, keepdim=True), v.relu().norm(dim=1)",
    "L.vector_norm(v, math.inf, 0)",
    "L.vector_norm(v, -1.5, 0)",
    "L.vector_norm(v, 0.5), L.vector_norm(v, 0, 0)",
    "L.matrix_norm(v), L.matrix_norm(v, 1), L.norm(v, math.inf, keepdim=True), L.norm(v, 'nuc')",
    "L.matrix_norm(v, -2)",
    "F.normalize(v, dim=0), v.renorm(2, 0, 1.0)",
    "F.cosine_similarity(v, w), F.cosine_similarity(v, v[:1])",
    "torch.cdist(v, x), torch.cdist(v.T, w.T, math.inf), torch.dist(v, w, 3)",
    "F.pdist(v), F.pairwise_distance(v, w)",
]


@over(EXPRESSIONS, quick=3)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
