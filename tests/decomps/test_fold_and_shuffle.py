from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.unfold(v[None, None], (2, 3), padding=(0, 1), stride=(2, 1))",
    "F.unfold(v.view(n, 1, 2, 2), 1, dilation=2)",
    "F.fold(v.view(n, 2, 2), (2, 2), (1, 2))",
    "F.fold(v.T[None], (n + 1, 2), 2)",
    "F.pixel_shuffle(v.T.reshape(4, n, 1), 2)",
    "F.pixel_unshuffle(torch.cat([v, x[:2]])[None], 2)",
    "F.channel_shuffle(v[..., None], 2)",
]


@over(EXPRESSIONS, quick=2)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
