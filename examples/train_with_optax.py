"""Trains an unedited PyTorch model with optax. Each batch has its own number of labelled rows."""

import jax
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

import refimpl


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2)
        )

    def forward(self, x, labels):
        labelled = labels >= 0
        return F.cross_entropy(self.layers(x[labelled]), labels[labelled])


def batch():
    x = torch.randn(64, 8)
    return x, torch.where(torch.rand(64) < 0.5, (x[:, 0] > x[:, 1]).long(), -1)


def main():
    torch.manual_seed(0)
    model = Classifier()
    net = refimpl.to_jax(model, batch())
    optimiser = optax.adam(0.02)

    @jax.jit
    def step(params, buffers, state, x, labels):
        gradients, effects = jax.grad(net.apply, has_aux=True)(params, buffers, x, labels)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, effects

    held_out = batch()
    before = model(*held_out).item()
    params, buffers, state = net.params, net.buffers, optimiser.init(net.params)
    for _ in range(100):
        new_params, state, effects = step(params, buffers, state, *(x.numpy() for x in batch()))
        effects.check()
        params, buffers = new_params, effects.buffers

    model.load_state_dict(
        {name: torch.tensor(np.array(x)) for name, x in (params | buffers).items()}
    )
    after = model.eval()(*held_out).item()
    print(f"held-out loss in PyTorch: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
