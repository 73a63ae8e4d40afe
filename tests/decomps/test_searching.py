from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.searchsorted(v.T.sort()[0].contiguous(), x.T.contiguous(), right=True)",
    "torch.bucketize(x, v[:, 0].sort()[0]), torch.bucketize(v, x[:, 0].sort()[0], out_int32=True)",
    "torch.isin(x, v), torch.isin(v.repeat(2, 1), w.repeat(2, 1), invert=True), torch.isin(1.0, v)",
    "torch.searchsorted(v[:, 0], x, sorter=v[:, 0].argsort()), torch.searchsorted(w[:, 0], 0.1)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
