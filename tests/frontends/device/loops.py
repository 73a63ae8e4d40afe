"""An unedited training loop, run on the device and in eager."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import refimpl
from tests.harness import scattered

ROWS, WIDTH, ALLOWANCE = 32, 64, 16 * 1024


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, keep, labels):
        return F.cross_entropy(self.last(self.norm(self.first(x[keep])).tanh()), labels[keep])


def batch(number):
    generator = torch.Generator().manual_seed(number)
    x = torch.randn(ROWS, WIDTH, generator=generator)
    return x, scattered(9 + number, of=ROWS), torch.randint(WIDTH, (ROWS,), generator=generator)


def train(run, model, optimiser, steps=3, place=lambda batch: batch):
    """Each step's losses, and the bytes that the last step moved beyond its batches."""
    schedule, losses = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9), []
    for step in range(steps):
        batches = [batch(2 * step), batch(2 * step + 1)]
        with refimpl.count_transfers() as moved:
            for each in batches:
                loss = run(*place(each)) / 2
                loss.backward()
                losses.append(loss.item())
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    own = sum(tensor.nbytes for each in batches for tensor in each)
    return losses, moved.to_device + moved.to_host - own


def assert_trains_on_device(make_optimiser, where=None, compiled=None, steps=3, **options):
    torch.manual_seed(0)
    eager = Classifier()
    model = refimpl.to_device(copy.deepcopy(eager), where)
    optimisers = [make_optimiser(each.parameters()) for each in (model, eager)]
    run = refimpl.compile(model) if compiled is None else lambda *args: compiled(model, *args)
    losses, extra = train(run, model, optimisers[0], steps, **options)
    expected, _ = train(eager, eager, optimisers[1], steps)
    close = {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(losses, expected, **close)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), **close)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimisers), **close)
    assert extra <= ALLOWANCE
    return model, optimisers[0]
