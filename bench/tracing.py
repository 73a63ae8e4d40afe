"""What a trace costs: beside stock `torch.export`, and as a model gets deeper."""

from functools import partial

import torch
from torch import nn

import refimpl
from bench.timing import QUICK, ratio

SHALLOW, DEEP = (2, 4) if QUICK else (10, 100)


class Stack(nn.Module):
    """Residual layers over all rows or a selection, in ops that stock export can trace too."""

    def __init__(self, layers, selects):
        super().__init__()
        self.selects = selects
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(layers)
        )

    def forward(self, x, keep):
        x = x[keep] if self.selects else x
        for layer in self.layers:
            x = x + layer(x)
        return x


def stock_export(model, args):
    return torch.export.export(model, args).run_decompositions()


def job(tracer, layers, rows):
    args = (torch.randn(8, 16), torch.rand(8) < 0.5)
    return partial(tracer, Stack(layers, rows == "selected"), args)


class Tracing:
    params = ("static", "selected")
    param_names = ("rows",)

    def track_ratio_to_stock_export(self, rows):
        return ratio(job(refimpl.trace, SHALLOW, rows), job(stock_export, SHALLOW, rows), rounds=3)

    def track_cost_of_a_layer_deep_over_shallow(self, rows):
        """1 is linear growth."""
        deep, shallow = (job(refimpl.trace, layers, rows) for layers in (DEEP, SHALLOW))
        return ratio(deep, shallow, rounds=3) * SHALLOW / DEEP

    track_ratio_to_stock_export.unit = "ratio"
    track_cost_of_a_layer_deep_over_shallow.unit = "ratio"
