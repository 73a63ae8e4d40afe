from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.mse_loss(v, w), F.l1_loss(v, w, reduction='sum')",
    "F.smooth_l1_loss(v, w, beta=0.5), F.huber_loss(v, w, reduction='none')",
    "F.binary_cross_entropy(v.sigmoid(), w.sigmoid(), x[0].detach())",
    "F.binary_cross_entropy_with_logits(v, w.sigmoid(), pos_weight=x[0].detach().abs())",
    "F.kl_div(v.log_softmax(1), w.softmax(1), reduction='batchmean')",
    "F.poisson_nll_loss(v, w.abs(), full=True), F.soft_margin_loss(v, w.sign().detach())",
    "F.gaussian_nll_loss(v, w, v[:, 0].abs(), eps=0.3)",
    "F.cosine_embedding_loss(v, w, v[:, 0].sign(), margin=0.1)",
    "F.margin_ranking_loss(v, w, v.sign()), F.hinge_embedding_loss(v, v.sign())",
    "F.triplet_margin_loss(v, v.flip(1), w, swap=True)",
    "F.multilabel_soft_margin_loss(v, (w > 0).float())",
]


@over(EXPRESSIONS, quick=3)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
