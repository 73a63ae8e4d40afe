from tests.decomps.expressions import assert_matches_eager, over

EXPRESSIONS = [
    "torch.fft.rfft(v, dim=0), torch.fft.ifft(v, dim=0, norm='ortho')",
    "torch.fft.fft(v, 6, 0), torch.fft.ihfft(v, 3, 0)",
    "torch.fft.fft2(v + 1j * w), torch.fft.ifftn(v, norm='forward'), torch.fft.ihfft2(v)",
    "torch.fft.irfft(v + 1j * w, dim=0), torch.fft.hfft2(v + 1j * w, (3, 5))",
    "torch.stft(v.flatten(), 6, 2, 4, x[0], return_complex=True)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)
