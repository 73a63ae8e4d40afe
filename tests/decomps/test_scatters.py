from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "x.clone().index_copy_(0, keep.nonzero()[:, 0], v * 2)",
    "x.index_add(0, v.argmax(1), w, alpha=2), v.index_fill(1, torch.tensor([-1]), 3.0)",
    "x.index_reduce(0, v.argmax(1), w, 'amax'), x.index_reduce(0, v.argmax(1), w, 'mean')",
    "x.scatter(0, v.argsort(0), w), x.scatter_add(1, v.argsort(1), w)",
    "v.scatter(1, x[:3].argsort(1), 2.0)",
    "x.scatter_reduce(0, v.argsort(1), w, 'prod', include_self=False)",
    "x.put(v.argsort(1), w, accumulate=True)",
    "x.masked_scatter(keep[:, None], w), v.masked_fill(w > 0, 2.0)",
    "x.index_put((keep,), w), v.index_put((v > 0,), torch.tensor(1.0))",
]


@over(EXPRESSIONS, quick=2)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
