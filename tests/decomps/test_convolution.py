from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.conv1d(v.T[None], x.view(2, 4, 4), padding='same')",
    "F.conv1d(v.T, x.view(4, 4, 2), x[0], stride=2, dilation=2)",
    "F.conv1d(v.T[None], x.view(8, 2, 2), padding=2, groups=2)",
    "F.conv2d(v.view(-1, 1, 2, 2), x.view(8, 1, 2, 2), x[:, 0]).flatten(1)",
    "F.conv2d(v[None, None], x[:3, :2].reshape(1, 1, 3, 2), padding='valid')",
    "F.conv3d(v.view(1, 1, -1, 2, 2), x.view(4, 1, 2, 2, 2), padding=(1, 0, 0))",
    "F.conv_transpose1d(v.T[None], x.view(4, 2, 4), stride=2, padding=2, output_padding=1)",
    "F.conv_transpose2d(v.view(n, 4, 1, 1), x.view(4, 2, 2, 2), groups=2)",
    "F.conv1d(x.T[None], v.T[None])",
    "F.conv1d(v.T[None] * 1j, x.view(2, 4, 4) + 1j, x[0, :2] * 1j)",
    "(y := F.conv1d(v, v[None, :, :2])), y.shape[0]",
]


@over(EXPRESSIONS, quick=5)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
