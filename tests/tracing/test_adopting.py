"""A program from stock `torch.export` is brought to our form."""

import torch
from torch import nn
from torch.export import Dim

from refimpl.tracing import adopt
from refimpl.tracing.origin import origin_of
from tests.tracing.checks import assert_same, aten, first, nodes_of, ops_of, rows


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, keep):
        self.calls += 1
        with torch.no_grad():
            scale = self.layer(x).sum()
        with torch.autocast("cpu", torch.bfloat16):
            low = x @ x.T
        return self.layer(x[keep]) * scale, low


def test_names_lines_sizes_and_regions_survive():
    model, rows_dim = Model(), Dim("n", max=9)
    shapes = {"x": {0: rows_dim}, "keep": {0: rows_dim}}
    stock = torch.export.export(model, (rows(8, 4),), {"keep": first(3)}, dynamic_shapes=shapes)
    program = adopt(stock)
    assert program.graph_signature.parameters == ("layer.weight", "layer.bias")
    assert list(program.graph_signature.buffers_to_mutate.values()) == ["calls"]
    assert aten.detach.default in ops_of(program)
    origin = origin_of([n for n in nodes_of(program) if n.target is aten.addmm.default][-1])
    assert (origin.module, origin.op, origin.file) == ("layer", "linear", __file__)
    for size in (1, 6):
        x, keep = rows(size, 4), first(2, of=size)
        assert_same(program.module()(x, keep=keep), model(x, keep=keep))
