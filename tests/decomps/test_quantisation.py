import pytest
import torch

import refimpl
from tests.decomps.expressions import assert_matches_eager, over

SCALES = "torch.tensor([0.5, 0.1, 0.25, 1.0])"
EXPRESSIONS = [
    "torch.fake_quantize_per_tensor_affine((v * 8).round() / 8 + (v - v.detach()), 0.25, 1, -3, 4)",
    "torch.fake_quantize_per_tensor_affine(v.data.log(), x.data.max(), keep.sum().int(), 0, 9)",
    f"torch.fake_quantize_per_channel_affine(v, {SCALES}, torch.arange(4).int(), 1, -2, 5)",
    f"torch.fake_quantize_per_channel_affine(v, {SCALES}, x[0].detach(), 1, -2, 5)",
    "torch.fake_quantize_per_channel_affine(v, w.data[:, 0], w.int()[:, 0] + n, 0, 3, 20)",
    "torch.fake_quantize_per_tensor_affine(v.bfloat16(), 0.3, 0, -3, 4).float()",
    "torch._fake_quantize_learnable_per_tensor_affine(v, x[0, :1].abs(), x[1, :1], -2, 1, 0.5)",
    "torch._fake_quantize_learnable_per_channel_affine(v, x[0].abs(), 2 * x[1], 1, -4, 3, 0.5)",
]


@over(EXPRESSIONS, quick=1)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)


@pytest.mark.sweep
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("limits", [(0, 255), (-128, 127), (0, 127), (-127, 127)])
def test_the_fused_op_fits_eagers_levels_to_any_range(limits, symmetric):
    def fitted(x):
        on, count = torch.ones(1, dtype=torch.long), len(x)
        state = torch.empty(0), torch.empty(0), torch.ones(count), torch.zeros(count).int()
        torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, 0.1, *limits, 0, True, symmetric)
        return state

    ends = torch.tensor([0, 1e-9, 1e-4, 0.3, 1, 2, 6, 127.5, 255, 1e6])
    x = torch.cat([torch.cartesian_prod(*[torch.cat([-ends, ends])] * 2), torch.randn(500, 2)])
    torch.testing.assert_close(refimpl.compile(fitted)(x), fitted(x), rtol=3e-7, atol=0)
