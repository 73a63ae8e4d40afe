from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.linspace(0, 1, n), torch.linspace(x[0, 0].detach(), 3, n), torch.logspace(-1, 1, n)",
    "torch.linspace(0, n, 4), torch.linspace(-3.5, 20, n, dtype=torch.int64)",
    "torch.arange(1, 2 * n + 1, 3), torch.full((n, 2), 3), torch.ones_like(v), v.new_zeros(n)",
    "torch.hann_window(n), torch.hamming_window(n, False), torch.kaiser_window(n, True, 3.0)",
    "torch.blackman_window(n), torch.bartlett_window(n, False)",
    "torch.fft.fftfreq(n + 1, 0.5), torch.fft.rfftfreq(n + 1)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
