import copy

import pytest
import torch
from torch import nn

from refimpl.frontends.compiled import CompiledFunction
from tests.harness import scattered


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh())

    def forward(self, x, keep):
        return self.layers(x[keep]).square().mean()


# With fullgraph, Dynamo itself stops at batch norm's test for a single row.
@pytest.mark.parametrize(("fullgraph", "norm"), [(False, nn.BatchNorm1d), (True, nn.LayerNorm)])
def test_torch_compile_trains_through_the_entry_point(fullgraph, norm, monkeypatch):
    calls, call = [], CompiledFunction.__call__
    monkeypatch.setattr(CompiledFunction, "__call__", lambda *a: calls.append(a[0]) or call(*a))
    torch.compiler.reset()
    model = Model(norm)
    twin = copy.deepcopy(model)
    fast = torch.compile(twin, backend="refimpl", fullgraph=fullgraph)
    for rows, live in [(8, 5), (8, 3), (12, 7), (10, 10)]:
        args = torch.randn(rows, 4), scattered(live, of=rows)
        losses = [run(*args) for run in (fast, model)]
        torch.testing.assert_close(*losses)
        sum(losses).backward()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (twin, model)))
    assert len(calls) >= 4 and sum(each.compilations for each in set(calls)) <= 4


def test_a_view_stays_a_view_across_a_graph_break():
    def model(x):
        y = x * 2
        front, back = y[:2], x.unbind()[2]
        if x.sum() > 0:
            front += 1
        torch.compiler.disable(back.neg_)()
        return y

    found, expected = torch.arange(3.0), torch.arange(3.0)
    fast = torch.compile(model, backend="refimpl", mode="reduce-overhead")
    torch.testing.assert_close((fast(found), found), (model(expected), expected))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_results_have_eagers_strides(dynamic):
    conv = nn.Conv2d(3, 4, 1).to(memory_format=torch.channels_last)

    def model(x):
        y = conv(x)
        return y, y.mT * 2, (y + 1)[:, ::2], y.sum(0).expand(2, -1, -1, -1), y.mean((2, 3), True)

    x = torch.randn(2, 3, 5, 6).to(memory_format=torch.channels_last)
    found, expected = torch.compile(model, backend="refimpl", dynamic=dynamic)(x), model(x)
    torch.testing.assert_close(found, expected, check_stride=True)
    losses = (sum(y.square().sum() for y in outputs) for outputs in (found, expected))
    torch.testing.assert_close(*(torch.autograd.grad(loss, conv.weight) for loss in losses))
