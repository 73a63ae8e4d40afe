from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "F.batch_norm(v, x[0].detach(), x[1].detach().abs(), x[2], x[3])",
    "F.batch_norm(v, None, None, x[2], x[3], training=True)",
    "torch.batch_norm(v, None, None, None, None, True, 0.1, 1e-5, False)",
    "(F.batch_norm(v.T[None], m := torch.zeros(4), s := torch.ones(4), training=True), m, s)",
    "torch.native_batch_norm(v, x[0], None, None, None, True, 0.1, 1e-5)[0]",
    "F.instance_norm(v.T[None], weight=x[0], bias=x[1])",
    "(F.instance_norm(v.T.reshape(2, 2, n), m := torch.zeros(2), s := torch.ones(2)), m, s)",
    "F.group_norm(v, 2, x[0], x[1])",
    "F.group_norm(v.T[None], 2)",
    "F.layer_norm(v, (4,), x[0], x[1])",
    "F.layer_norm(v.T, (n,), w[:, 0])",
    "F.rms_norm(v.T, (n,), v[:, 0])",
    "F.local_response_norm(v.T[None], 2, alpha=0.5)",
]


@over(EXPRESSIONS, quick=8)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
