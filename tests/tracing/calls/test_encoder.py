"""The stock encoder gives eager's values at padded positions, whichever route eager takes."""

import pytest
import torch
from torch import nn

import refimpl
from tests.harness import SEEDS, load_program
from tests.tracing.checks import assert_same, rows

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

TRAILING = torch.arange(5) >= torch.tensor([[3], [5], [0]])
GAPS = torch.tensor([[0, 1, 0, 0, 1], [0, 0, 0, 0, 0], [1, 0, 0, 1, 1]], dtype=torch.bool)


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_pooling_over_all_positions(grad):
    program = load_program("reported", "encoder_with_padding_mask")
    model = program.build()
    fast = refimpl.compile(model)
    with torch.set_grad_enabled(grad):
        for args in map(program.inputs, SEEDS):
            assert_same(fast(*args), model(*args))
    assert fast.compilations == 1


@pytest.mark.parametrize(
    ("options", "frozen", "additive"),
    [
        ({"norm": nn.LayerNorm(8)}, True, False),
        ({"mask_check": False}, True, True),
        ({"enable_nested_tensor": False}, True, False),
        ({}, False, False),
    ],
)
def test_only_the_nested_route_clears_the_padding(options, frozen, additive):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, **options).eval().requires_grad_(not frozen)
    if model.norm is not None:
        model.norm.bias.fill_(0.5)
    masks = [TRAILING if model.use_nested_tensor and frozen else TRAILING[[0, 1, 0]], GAPS]
    masks = [torch.where(mask, -torch.inf, 0) if additive else mask for mask in masks]
    x = rows(3, 5, 8)
    module = refimpl.trace(model, (x, None, masks[0])).module()
    for mask in masks:
        assert_same(module(x, None, mask), model(x, None, mask))
