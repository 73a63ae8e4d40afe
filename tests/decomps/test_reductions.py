import torch

from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "v.sum(), v.mean(0), v.prod(0), v.any(0), v.all(), v.count_nonzero(0)",
    "v.var(0), v.std(), torch.var_mean(v, 0, correction=0), torch.std_mean(v, 1, keepdim=True)",
    "(v * 0).std(1)",
    "v.max(), v.min()",
    "v.amax(0)",
    "v.argmax()",
    "v.max(0), v.argmin(0, keepdim=True)",
    "v.max(1), v.argmax(1)",
    "v.logsumexp(0), v.logsumexp((0, 1), keepdim=True)",
    "v.cumsum(0), v.cumprod(0), v.logcumsumexp(0), v.cummax(0), v.cummin(1)",
    "v.where(v > 0, math.nan).nanmean(1), v.where(v > 0, math.nan).nansum(0)",
    "v.sum_to_size(1, 4), v.sum_to_size(n, 1)",
]


@over(EXPRESSIONS, quick=7)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)


def test_aminmax_matches_eager_at_every_size():
    eager_has_a_derivative = torch.__version__ >= "2.12"
    assert_matches_eager("v.aminmax(dim=0)", gradients=eager_has_a_derivative)
