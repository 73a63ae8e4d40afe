import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import refimpl

LAYERS = [
    lambda: nn.LSTM(3, 4, bidirectional=True, proj_size=2),
    lambda: nn.GRU(3, 4, num_layers=2, batch_first=True),
    lambda: nn.RNN(3, 4, bias=False, nonlinearity="relu"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", LAYERS)
def test_one_graph_serves_every_length(build):
    layer = build()

    def cut(x, length):
        return layer(x.narrow(int(layer.batch_first), 0, length.item()))

    x = torch.randn(4, 4, 3)
    program = refimpl.trace(cut, (x, torch.tensor(3))).module()
    for length in torch.tensor([1, 4]):
        torch.testing.assert_close(program(x, length), cut(x, length))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", LAYERS)
def test_a_short_static_sequence_is_unrolled(build):
    layer, x = build(), torch.randn(2, 2, 3)
    program = refimpl.trace(layer, (x,))
    torch.testing.assert_close(program.module()(x), layer(x))
    assert "scan" not in program.graph_module.code


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", LAYERS)
def test_one_compilation_serves_every_packing(build):
    layer = build()

    def packed(x, lengths):
        y, last = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return y.data, last, pad_packed_sequence(y, True, -1.0, 6), pad_packed_sequence(y)

    fast, x = refimpl.compile(packed), torch.randn(3, 5, 3)
    for lengths in torch.tensor([[2, 5, 3], [1, 1, 1], [5, 5, 5]]):
        torch.testing.assert_close(fast(x, lengths), packed(x, lengths))
    assert fast.compilations == 1
    with pytest.raises(refimpl.CheckError, match="at least 1"):
        fast(x, torch.tensor([2, 0, 3]))
