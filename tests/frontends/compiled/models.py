"""Losses that each take a different way through the runtime, for the tests of derivatives."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import refimpl
from tests.harness import scattered


class Net(nn.Module):
    def __init__(self, loss, width=4):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, 1)
        self.loss = loss

    def forward(self, x, keep):
        return self.loss(self, x, keep)

    def score(self, x):
        return self.last(self.first(x).tanh())


def dense(net, x, keep):
    return net.score(x).sum()


def selected(net, x, keep):
    return net.score(x[keep])


def mean_of_selected(net, x, keep):
    return net.score(x[keep]).square().sum() / keep.sum().clamp(min=1)


def singular_at_padding(net, x, keep):
    rows = net.first(x[keep])
    return net.last(F.normalize(rows) * x[keep].abs().sqrt() * rows.square().sum().log1p()).sum()


def attention(net, x, keep):
    rows = x[keep]
    return net.last((net.first(rows) @ rows.T).softmax(-1) @ rows).square().sum()


def cond(net, x, keep):
    hidden, is_many, sides = net.first(x), keep.sum() > 2, (torch.sin, lambda y: y**3)
    if torch.compiler.is_exporting():
        return net.last(torch.cond(is_many, *sides, (hidden,))).sum()
    # Eager's own op leaves its branches out of a second derivative.
    return net.last(sides[not is_many](hidden)).sum()


def merged_block(net, x, keep):
    total = x.sin().sum() * net.last.bias.sum()
    if keep.any():
        total = total + net.score(x[keep]).sum()
    return total


def python_branch(net, x, keep):
    return net.score(x).sum() if keep.sum() > 2 else net.first(x).cos().sum()


def unbounded(net, x, keep):
    return net.score(x.repeat_interleave(keep * 5, dim=0)).square().sum()


def while_loop(net, x, keep):
    def body(count, y):
        return count + 1, net.first(y).sin() + x

    def goes_on(count, y):
        return count <= keep.sum()

    state = torch.tensor(0), x * 2
    if torch.compiler.is_exporting():
        return net.last(torch.while_loop(goes_on, body, state)[1]).sum()
    # Eager's own loop op has no second derivative.
    while goes_on(*state):
        state = body(*state)
    return net.last(state[1]).sum()


def pair(loss, width=4, **options):
    """A model, and a compiled copy of it."""
    model = Net(loss, width).double()
    return model, refimpl.compile(copy.deepcopy(model), **options)


def inputs(live, of=6, width=4):
    generator = torch.Generator().manual_seed(live)
    return torch.randn(of, width, generator=generator).double(), scattered(live, of)
