from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.cross_entropy(v, v.argmin(1), label_smoothing=0.1)",
    "F.cross_entropy(v, w.argmin(1), x[0].detach().abs(), ignore_index=1, label_smoothing=0.2)",
    "F.cross_entropy(v, w.softmax(1), x[0].detach().abs(), label_smoothing=0.1)",
    "F.cross_entropy(v.T[None], v.argmax(1)[None], reduction='none')",
    "F.cross_entropy(v[:, 0], v[:, 1].argmax())",
    "F.nll_loss(v.view(n, 2, 1, 2), (v[:, None, :2] > 0).long(), reduction='sum')",
    "F.multi_margin_loss(v, w.argmax(1), p=2, weight=x[0].detach(), reduction='none')",
    "F.multilabel_margin_loss(v, v.argsort(1) - 1, reduction='none')",
    "F.ctc_loss(v.log_softmax(1), torch.tensor([1]), keep.sum(), torch.tensor(1))",
]


@over(EXPRESSIONS, quick=3)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
