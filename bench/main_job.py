"""What it costs to trace, compile and run `Linear -> BatchNorm1d -> ReLU` over `x[keep]`."""

import time

import jax
import numpy as np
import torch
from torch import nn

import refimpl
from bench.timing import QUICK, ratio

WIDTH = 256
ROWS, LAYERS = (256, 1) if QUICK else (4096, 10)


class MaskedNetwork(nn.Module):
    def __init__(self, layers=1, width=WIDTH):
        super().__init__()
        blocks = [
            (nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(layers)
        ]
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block))

    def forward(self, x, keep):
        return self.layers(x[keep])


def example(rows, width=WIDTH):
    torch.manual_seed(0)
    return torch.randn(rows, width), torch.randperm(rows) < rows // 4


class MainJob:
    number, repeat, warmup_time = 1, 3, 0

    def setup(self):
        self.model, self.args = MaskedNetwork(), example(ROWS)
        self.fast = refimpl.compile(self.model)
        with torch.no_grad():
            expected = self.model(*self.args)
            torch.testing.assert_close(self.fast(*self.args), expected, rtol=1e-3, atol=1e-3)

    def time_trace(self):
        refimpl.trace(self.model, self.args)

    @torch.no_grad()
    def time_compile(self):
        refimpl.compile(self.model)(*self.args)

    @torch.no_grad()
    def time_run(self):
        self.fast(*self.args)

    @torch.no_grad()
    def peakmem_run(self):
        self.fast(*self.args)


def build_seconds(layers, rows):
    """CPU seconds to trace and lower, and then to compile."""
    model, args = MaskedNetwork(layers, width=32), example(rows, width=32)
    start = time.process_time()
    net = refimpl.to_jax(model, args)
    lowered = jax.jit(net.apply).lower(net.params, net.buffers, *(x.numpy() for x in args))
    middle = time.process_time()
    lowered.compile()
    return np.array([middle - start, time.process_time() - middle])


class Scaling:
    """Linear growth is 10 for ten times the layers, and 1 for any number of rows."""

    params, param_names, unit = ["lowering", "compiling"], ["stage"], "ratio"

    def setup_cache(self):
        build_seconds(1, 64)
        ratios = {
            "layers": build_seconds(10 * LAYERS, 128) / build_seconds(LAYERS, 128),
            "rows": build_seconds(LAYERS, 2**20) / build_seconds(LAYERS, 2**14),
        }
        return {name: dict(zip(self.params, each, strict=True)) for name, each in ratios.items()}

    def track_100_layers_over_10(self, ratios, stage):
        return float(ratios["layers"][stage])

    def track_64_times_the_capacity(self, ratios, stage):
        return float(ratios["rows"][stage])


def track_call_overhead():
    """A compiled `x + 1`, in bare round trips from torch to JAX and back through NumPy."""
    x, fast, add = torch.ones(8), refimpl.compile(lambda x: x + 1), jax.jit(lambda x: x + 1)

    def bare():
        return torch.from_numpy(np.array(add(x.numpy())))

    assert torch.equal(fast(x), x + 1) and torch.equal(bare(), x + 1)
    return ratio(lambda: fast(x), bare, calls=2000)


track_call_overhead.unit = "round trips"
