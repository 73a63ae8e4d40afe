"""Normalises kept rows in training, with running statistics that plainly average all calls."""

import torch
from torch import nn


class BatchNormPlainAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, momentum=None)

    def forward(self, rows, keep):
        return self.norm(rows[keep]), self.norm.running_mean.clone(), self.norm.running_var.clone()


def build() -> torch.nn.Module:
    torch.manual_seed(0)
    return BatchNormPlainAverage().train()


def inputs(seed: int) -> tuple[torch.Tensor, ...]:
    g = torch.Generator().manual_seed(seed)
    keep = torch.randperm(8, generator=g) < (5, 3, 8, 4, 3, 2, 7, 4, 6, 5)[seed]
    return torch.randn(8, 4, generator=g), keep
