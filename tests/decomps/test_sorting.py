from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "v.sort(0), v.argsort(1, descending=True), v.msort()",
    "v.round().sort(stable=True, dim=0, descending=True)",
    "v.topk(2, 0)",
    "torch.cat([x, v]).T.detach().unique(dim=-1), x.detach().unique_consecutive(dim=-2)",
    "x.topk(n, 0, largest=False)",
    "v.median(), v.nanmedian(), v.round().long().median()",
    "v.median(0), v.where(v > -1, math.nan).median(0), v.where(v > -1, math.nan).nanmedian(0)[0]",
    "v.kthvalue(2, 0, keepdim=True)",
    "v.round().mode(0)",
    "v.quantile(0.3, 0), v.quantile(torch.tensor([0.2, 1]), keepdim=True, interpolation='nearest')",
    "v.where(v > -1, math.nan).nanquantile(0.5, 1, interpolation='midpoint')",
]


@over(EXPRESSIONS, quick=5)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
