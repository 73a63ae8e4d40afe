import pytest
import torch

import refimpl
from tests.decomps.expressions import assert_matches_eager, inputs, over

EXPRESSIONS = [
    "v.softmax(0), v.log_softmax(0), F.softmin(v, 1)",
    "F.scaled_dot_product_attention(v[None, None], x[None, None], x[None, None])",
    "F.scaled_dot_product_attention(v[:, None, None], w[:, None, None], w[:, None, None])",
    "F.scaled_dot_product_attention(x[None], v[None], w[None], is_causal=True, scale=0.3)",
    "F.scaled_dot_product_attention(v[None], v[None], v[None], v @ v.T > 4)",
    "F.scaled_dot_product_attention(v.T[None], v.T[None], v.T[None], x[:4])",
    "F.scaled_dot_product_attention(x.view(4, 4, 2), *[v.view(2, n, 2)] * 2, enable_gqa=True)",
]


@over(EXPRESSIONS, quick=3)
def test_matches_eager_at_every_size(expression):
    assert_matches_eager(expression)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("rows_are", ["tokens", "batch"])
def test_multi_head_attention_with_both_masks(rows_are, need_weights):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x, keep):
            query, memory = x[keep], x[keep.flip(0)]
            if rows_are == "tokens":
                query, memory = query[None], memory[None]
            else:
                query, memory = (torch.stack([rows, rows.flip(1)], 1) for rows in (query, memory))
            padding, bias = memory[..., 0], query[:1, :, :1].sum(0) * memory[:1, :, 0].sum(0)
            return self.attention(query, memory, memory * 2, padding, need_weights, bias)

    model = Model().eval()
    module = refimpl.trace(model, inputs(8)).module()
    for live in (1, 2, 8):
        torch.testing.assert_close(module(*inputs(live)), model(*inputs(live)))
