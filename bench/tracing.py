"""What a trace costs: beside stock `torch.export`, and as a model gets deeper."""

import os
import time

import torch
from torch import nn

import refimpl

QUICK = os.environ.get("REFIMPL_BENCH_QUICK") == "1"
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


def cpu_seconds(tracer, layers, rows):
    model, args = Stack(layers, rows == "selected"), (torch.randn(8, 16), torch.rand(8) < 0.5)
    start = time.process_time()
    tracer(model, args)
    return time.process_time() - start


class Tracing:
    params = ("static", "selected")
    param_names = ("rows",)

    def setup(self, rows):
        for tracer in (refimpl.trace, stock_export):
            cpu_seconds(tracer, 1, rows)

    def track_ratio_to_stock_export(self, rows):
        return cpu_seconds(refimpl.trace, DEEP, rows) / cpu_seconds(stock_export, DEEP, rows)

    def track_cost_of_a_layer_deep_over_shallow(self, rows):
        """1 is linear growth."""
        deep, shallow = (cpu_seconds(refimpl.trace, n, rows) / n for n in (DEEP, SHALLOW))
        return deep / shallow

    track_ratio_to_stock_export.unit = "ratio"
    track_cost_of_a_layer_deep_over_shallow.unit = "ratio"
