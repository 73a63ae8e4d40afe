from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.max_pool1d(v.T[None], 2)",
    "F.max_pool1d(v.T, 3, 2, 1, ceil_mode=True, return_indices=True)",
    "F.max_pool1d(v.T, 2, 3, ceil_mode=True)",
    "F.max_pool2d(v.view(-1, 1, 2, 2), 2)",
    "F.max_pool2d(v[None], 2, 1, dilation=2, return_indices=True)",
    "F.max_pool3d(v.view(1, n, 2, 2), 2, ceil_mode=True)",
    "F.avg_pool1d(v.T[None], 3, 2, 1, True, False)",
    "F.avg_pool2d(v[None], 2, 3, 1, True)",
    "F.avg_pool3d(v.view(1, n, 2, 2), 2, 1, 1)",
    "F.max_pool1d(v.T[None], n), F.avg_pool2d(v[None], v.shape)",
    "F.adaptive_avg_pool1d(x.T, n + 1), F.adaptive_max_pool1d(x.T, n + 1)",
    "F.lp_pool1d(v.T[None], 2, 2)",
    "F.adaptive_avg_pool1d(v.T[None], 1)",
    "F.adaptive_avg_pool1d(v.T[None], 3)",
    "F.adaptive_avg_pool2d(v[None], (None, 2))",
    "F.adaptive_avg_pool3d(v.view(1, n, 2, 2), (3, 1, 2))",
    "F.adaptive_max_pool1d(v.T[None], 3, return_indices=True)",
    "F.adaptive_max_pool2d(v[None].round(), (3, 3), return_indices=True)",
    "F.adaptive_max_pool3d(v.view(1, n, 2, 2), (2, 1, 2), return_indices=True)",
    "F.fractional_max_pool2d(v[None], 2, (3, 2), _random_samples=torch.full((1, 1, 2), 0.3))",
    "F.max_unpool1d(*F.max_pool1d(v.T[None], 2, return_indices=True), 2)",
    "F.max_unpool2d(*F.max_pool2d(v.view(n, 1, 2, 2), 2, return_indices=True), 2)",
]


@over(EXPRESSIONS, quick=7)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
