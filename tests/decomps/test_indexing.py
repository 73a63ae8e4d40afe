from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "v.gather(0, v.argsort(0)), x.gather(1, v.argsort(1))",
    "v.gather(1, x[:3].argsort(1))",
    "v.index_select(0, torch.tensor([0, 0]))",
    "v.masked_select(v > 0), v.masked_select(x[0] > 0)",
    "v.take(torch.tensor([[-1], [2]]))",
    "v.take_along_dim(v[:, :1].argsort(0), 0), x[:1].take_along_dim(v.argsort(1), 1)",
    "F.one_hot(v.argmax(1))",
    "F.one_hot(v.argmax(1), 5)",
    "v.repeat_interleave(2, 0), x.repeat_interleave(n, 1)",
    "v.repeat_interleave((w[:, 0] > 0) + 1, 0)",
    "(v > 0).nonzero_static(size=5, fill_value=-2), (v > 0).argwhere(), torch.where(v > 0)",
    "v.roll(1, 0), v.roll((-9, 1), (0, 1)), v.roll(3), x.roll(n, 0)",
    "torch.fft.fftshift(v), torch.fft.ifftshift(v, 0), v.flip(0), v.rot90()",
    "v[:, 0].round().unique(return_counts=True, return_inverse=True)[1:]",
    "v.argmax(1).bincount(), v.argmax(1).unique_consecutive(return_counts=True)",
    "torch.unravel_index(v.argmax(), v.shape)",
]


@over(EXPRESSIONS, quick=5)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
