"""Saves a model, weights and all, as one JAX program. `run_exported.py` runs it without torch.

Usage: python examples/export_program.py FILE
"""

import sys
from pathlib import Path

import jax
import torch
from torch import nn

import refimpl


class BestOfKept(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)

    def forward(self, x, keep):
        scores = self.score(x[keep])[:, 0]
        return scores, scores.max(0)


def main(path):
    torch.manual_seed(0)
    model, args = BestOfKept(), (torch.randn(8, 4), torch.ones(8, dtype=torch.bool))
    net = refimpl.to_jax(model, args)
    function = jax.jit(lambda x, keep: net.apply(net.params, net.buffers, x, keep))
    Path(path).write_bytes(jax.export.export(function)(*(x.numpy() for x in args)).serialize())
    return model


if __name__ == "__main__":
    main(sys.argv[1])
