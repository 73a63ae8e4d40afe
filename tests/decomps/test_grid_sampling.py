from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.grid_sample(x[None, None], v.view(1, n, 2, 2), align_corners=False)",
    "F.grid_sample(v[None, None], x.view(1, 8, 2, 2), 'bilinear', 'border', True)",
    "F.grid_sample(v[None, None], 2 * x.view(1, 8, 2, 2), 'bicubic', 'reflection', False)",
    "F.grid_sample(v.view(n, 1, 2, 2), w.view(n, 1, 2, 2), 'nearest', 'reflection', True)",
    "F.grid_sample(x.view(1, 1, 8, 2, 2), v[None, None, None, :, :3], align_corners=True)",
    "F.affine_grid(v[:, None, :3].repeat(1, 2, 1), [n, 1, 2, 3], align_corners=False)",
    "F.affine_grid(x[None, :3], [1, 1, 2, 3, 2], align_corners=True)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
