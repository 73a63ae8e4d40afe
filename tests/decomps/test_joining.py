from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.cat([v, x, w]), torch.cat([v, w.double()], 1), torch.cat([torch.tensor([]), v])",
    "torch.cat([v, x], 1)",
    "torch.stack([v, w], -1), torch.hstack([v, w]), torch.vstack([v[:, 0], w[:, 0]])",
    "torch.dstack([v, w]), torch.column_stack([v, v[:, 0]])",
    "v.repeat(2, 1), x.repeat(n, 1, 2), v.tile(2)",
    "torch.block_diag(v, x[0], w), torch.kron(v, x[:2]), torch.cartesian_prod(v[:, 0], x[0])",
    "torch.nn.utils.rnn.pad_sequence([v, x[:3]], batch_first=True, padding_side='left')",
    "torch.combinations(v[:, 0], 3), torch.combinations(v[:, 0], 2, with_replacement=True)",
]


@over(EXPRESSIONS, quick=3)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
