"""Second derivatives of what real models use, where it is least smooth."""

import torch

from tests.decomps.expressions import LIVE, function_of, inputs, over
from tests.lowerings.second_order import differences

# Whole numbers, so zeros, limits and ties, but with the slope of `v`.
K = "(k := (2 * v).data.round() + (v - v.data))"
IMAGES = "(v[:, :2, None, None] * x[:5] + x[3:])"
HEADS = "(q := v.view(n, 2, 2).transpose(0, 1))"

EXPRESSIONS = [
    f"F.relu({K}), F.leaky_relu(k), F.hardtanh(k), F.relu6(3 * k), k.abs(), k.clamp(-1, 1)",
    "F.layer_norm(v @ x.T, [8], x[:, 0], x[:, 1]).softmax(0)",
    f"F.elu({K}), F.selu(k), F.celu(k, 2.0), F.threshold(k, 1, 2)",
    # At exactly 0, eager differentiates the slope of the side that it did not take.
    "F.prelu(v, x[0])",
    f"F.gelu({K}), F.gelu(k, approximate='tanh'), F.silu(k), F.mish(k), F.glu(k)",
    f"F.softplus({K}), F.softplus(10 * k), F.softplus(k, 2, 3)",
    f"F.logsigmoid({K}), torch.xlogy(k.abs(), v.exp()), torch.special.xlog1py(k, v.exp())",
    f"F.hardswish({K} * 1.5), F.softshrink(k, 1), F.hardshrink(k, 1), F.softsign(k)",
    f"({K} * 50).sigmoid(), (k * 50).tanh(), F.tanhshrink(k), k.erf(), k.expm1()",
    f"{K}.square(), k**3, k.abs() ** 2.5, 2**k, (k.abs() + 1) ** k, k ** (k.data.abs() + 1)",
    f"torch.maximum({K}, k.flip(1)), k.amax(0), k.max(), k.min(1).values, k.sort(0).values",
    f"torch.logaddexp({K}, k.flip(1)), k.logsumexp(0), k.logcumsumexp(0)",
    f"{K}.prod(1), k.cumprod(1), k.prod(0)",
    "x.scatter_reduce(0, torch.arange(n)[:, None].expand(n, 4) // 2, v - v.data[:1], 'prod')",
    "v.log_softmax(0), v.softmax(1), v.log_softmax(1), (v @ v.T).softmax(1)",
    "F.batch_norm(torch.cat([v, x[:3]]), None, None, x[0], x[1], True)",
    "F.batch_norm(v, x.data[0], x.data[1].abs(), x[2], x[3]), F.rms_norm(v, [4], x[0])",
    f"F.group_norm({IMAGES}, 2, x[0, :2], x[1, :2]), F.instance_norm(torch.cat([v, x]).T[None])",
    "F.layer_norm(torch.cat([v, x[:2]]).T, [n + 2]), torch.cat([v, x]).std(0), v.var(1)",
    "v.norm(dim=1), v.norm(dim=0), v.norm(p=3), F.normalize(v), F.cosine_similarity(v, w.cos())",
    f"{K}.norm(dim=1), k.norm(p=1, dim=1), (k + 0.5).norm(p=math.inf, dim=1)",
    "torch.cdist(v, x + 1, compute_mode='use_mm_for_euclid_dist'), F.pairwise_distance(v, x[:1])",
    "(v[:, None] - w.cos()).norm(dim=-1), torch.hypot(v, w), torch.atan2(v, w)",
    f"F.scaled_dot_product_attention({HEADS}, q.cos(), q.sin(), is_causal=True)",
    f"F.scaled_dot_product_attention({HEADS}, q.cos(), q.sin(), v[:, 0] > w[:, :1])",
    "F.cross_entropy(v, w.argmax(1), x.data[0].abs(), reduction='sum', label_smoothing=0.1)",
    "F.cross_entropy(v, w.argmax(1)), F.cross_entropy(v.T, w.T.softmax(1))",
    f"F.binary_cross_entropy_with_logits({K}, w.data.sigmoid(), reduction='none')",
    "F.binary_cross_entropy(v.sigmoid(), w.data.sigmoid()), F.kl_div(v, w.exp(), reduction='sum')",
    f"F.mse_loss({K}, 0 * v.data, reduction='sum'), F.l1_loss(k, 0 * v.data, reduction='sum')",
    f"F.huber_loss({K}, 0 * v.data, 'none'), F.smooth_l1_loss(k, 0 * v.data, reduction='none')",
    f"F.conv2d({IMAGES}, x.view(4, 2, 2, 2), x[0], 2, 1)",
    "F.conv1d(v.T, x.view(2, 4, 4), padding=3)",
    f"F.conv_transpose2d({IMAGES}, x.view(2, 4, 2, 2), stride=2, groups=2)",
    f"F.max_pool2d({IMAGES}, 3, 1, 1), F.max_pool1d({K}.T, 3, 2, 1), F.avg_pool1d(v.T, 3, 2, 1)",
    f"F.adaptive_avg_pool1d(v.T, 3), F.interpolate({IMAGES}, scale_factor=1.5, mode='bilinear')",
    f"F.grid_sample({IMAGES}, w.view(n, 1, 2, 2).tanh(), align_corners=False)",
    "x[v.argmax(1)] * v, x.index_add(0, v.argmax(1), w), v.gather(1, w.argsort(1)), v.cumsum(0)",
    "F.embedding(v.argmax(1), x, 1) * v, x.index_put([v.argmax(1)], w, True), v.topk(2).values",
    "L.pinv(torch.cat([v, x])), L.pinv(v.T @ v + torch.eye(4), hermitian=True)",
    "torch.bmm(v.view(n, 2, 2), w.view(n, 2, 2)), v.T @ w, F.linear(v, x, x[:, 0])",
]


@over(EXPRESSIONS, quick=2)
def test_matches_eager(expression):
    # Eager's fused attention has no second derivative.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        found = dict(differences(function_of(expression), [inputs(live) for live in LIVE]))
    assert {0, 1} <= found.keys(), "eager has no finite second derivative to compare"
    assert not any(found.values()), found
