"""Runs a training step compiled and in eager, side by side, and compares all that it leaves."""

import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import refimpl
from tests.harness import scattered

ROWS, WIDTH = 16, 8


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)
        self.last, self.unused = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(1, 1, bias=False)

    def forward(self, x, keep, labels):
        return F.cross_entropy(self.last(self.norm(self.first(x[keep])).tanh()), labels[keep])


class Small(nn.Module):
    """Quick to compile."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, keep, labels):
        return self.last(x).tanh()[:, 0].index_select(0, labels).square().mean()


def batch(number):
    generator = torch.Generator().manual_seed(number)
    x, labels = torch.randn(ROWS, WIDTH, generator=generator), torch.arange(ROWS) * number % WIDTH
    return x, scattered(6 + number % 9, of=ROWS), labels


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Parameter(torch.randn(WIDTH))
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=not e) for e in range(3))

    def forward(self, x, choice):
        out = x * self.shared
        for e in F.one_hot(choice, 3).any(0).nonzero():
            (rows,) = torch.where(choice == e)
            out.index_add_(0, rows, self.experts[e](x[rows]))
        return out.square().mean()


def routed(hit):
    return batch(sum(hit))[0], torch.tensor(hit)[torch.arange(ROWS) % len(hit)]


def whole_step(run):
    model, optimiser = run.model, run.optimiser

    def step(*batch):
        loss = model(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


class Pair:
    """`make_step(run)` gives a step. A run has a `model`, an `optimiser` and a `schedule`."""

    def __init__(self, make_optimiser, make_step=whole_step, model=None, schedule=None, place=None):
        model = model or Classifier()
        self.runs = self.ours, self.eager = [
            SimpleNamespace(model=copy.deepcopy(model), schedule=None) for _ in range(2)
        ]
        if place:
            place(self.ours.model)
        for run in self.runs:
            run.optimiser = make_optimiser(run.model.parameters())
            run.schedule = schedule and schedule(run.optimiser)
        self.fast, self.slow = refimpl.compile(make_step(self.ours)), make_step(self.eager)

    def step(self, *args):
        assert_close(self.fast(*args), self.slow(*args))
        self.assert_same_state()

    def train(self, steps=3):
        for number in range(steps):
            self.step(*batch(number))
        return self

    def assert_same_state(self):
        assert_close(*map(state_of, self.runs))


def state_of(run):
    stored = run.optimiser.state_dict()
    groups = [
        {k: x for k, x in group.items() if type(x) is not str} for group in stored["param_groups"]
    ]
    gradients = {name: p.grad for name, p in run.model.named_parameters()}
    rates = run.schedule and (run.schedule.last_epoch, run.schedule.get_last_lr())
    return run.model.state_dict(), gradients, stored["state"], groups, rates


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6, equal_nan=True)
