from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.pad(v, (0, 0, 0, 6 - n))",
    "F.pad(v, (1, -1, -1, 2), value=3.0)",
    "F.pad(v.T[None], (1, 2), mode='reflect')",
    "F.pad(v[None], (1, -1, 2, 0), mode='replicate')",
    "F.pad(v.T[None], (2, 1), mode='circular')",
    "F.pad(v[:, None], (-1, 2), mode='circular')",
    "F.pad(v.view(n, 1, 2, 2), (1, 0, 0, 1), mode='reflect')",
    "F.pad(v.T, (0, 8 - n)).flatten()",
]


@over(EXPRESSIONS, quick=4)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
