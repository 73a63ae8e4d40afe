from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.cov(v.T), torch.corrcoef(v.T)",
    "torch.cov(v.T, correction=0, fweights=v.argmax(1) + 1, aweights=w[:, 0].abs().detach())",
    "v.detach().histc(5), v.detach().histc(3, -1, 1)",
    "v.detach().histogram(4, weight=w.detach(), density=True)",
    "v.detach().histogram(torch.tensor([-1, 0, 0.5]))",
    "torch.histogramdd(v[:, :2].detach(), [2, 3])",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
