from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.embedding(v.argmax(1), x, padding_idx=1)",
    "F.embedding(torch.tensor([0]), v)",
    "F.embedding(v.argmax(1), table := x.detach().clone(), max_norm=1.0), table",
    "F.embedding_bag(v.argsort(1), x, mode='mean', padding_idx=2)",
    "F.embedding_bag(v.argmax(1), x, torch.tensor([0, 2, 2]), mode='max')",
    "F.embedding_bag(v.argmax(1), x, torch.tensor([0, 1]), mode='sum', per_sample_weights=w[:, 0])",
    "torch.segment_reduce(v, 'max', lengths=torch.stack([keep[:3].sum(), keep[3:].sum()]))",
]


@over(EXPRESSIONS, quick=3)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
