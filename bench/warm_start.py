"""How long a process waits for its first answer from encoder layers over `x[keep]`.

Each first call has a process of its own. It is cold with an empty cache on disk, and warm after.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import refimpl
from bench.main_job import example
from bench.timing import QUICK, median_seconds

ROWS, WIDTH, FEW, MANY = (32, 16, 1, 2) if QUICK else (1024, 256, 2, 24)
COMPILERS = {"refimpl": refimpl.compile, "torch.compile": torch.compile}


class Encoder(nn.Module):
    def __init__(self, layers):
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True)
        self.layers = nn.Sequential(*(layer() for _ in range(layers)))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x, keep):
        return self.head(self.layers(x[keep][None])).square().mean()


def step(run, model, args, trains):
    model.zero_grad()
    with torch.set_grad_enabled(trains):
        loss = run(*args)
    if trains:
        loss.backward()
    return loss, [x.grad for x in model.parameters()]


def measure(compiler, layers, trains):
    """The seconds of this process's first step, and then a steady step's ratio to eager's."""
    args, model = example(ROWS, WIDTH), Encoder(layers)
    fast = COMPILERS[compiler](model)
    ours, eager = (partial(step, run, model, args, trains) for run in (fast, model))
    start = time.perf_counter()
    found = ours()
    first = time.perf_counter() - start
    torch.testing.assert_close(found, eager(), rtol=1e-3, atol=1e-3)
    steady, baseline = median_seconds(ours, eager, rounds=7)
    return first, steady / baseline


def in_turn(processes, compiler, layers, trains):
    """`measure` in each of some processes, which share a cache that starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
            # Inductor keeps its precompiled headers among the temporary files.
            "TMPDIR": cache,
        }
        command = [sys.executable, "-m", "bench.warm_start", json.dumps([compiler, layers, trains])]
        options = {"env": os.environ | settings, "cwd": Path(__file__).parents[1]}
        return [json.loads(subprocess.check_output(command, **options)) for _ in range(processes)]


def track_warm_over_cold():
    (cold, _), (warm, _) = in_turn(2, "refimpl", FEW, trains=True)
    return warm / cold


def track_24_layers_over_2():
    few, many = (in_turn(1, "refimpl", layers, trains=False)[0][0] for layers in (FEW, MANY))
    return many / few


track_warm_over_cold.unit = track_24_layers_over_2.unit = "ratio"
track_warm_over_cold.timeout = track_24_layers_over_2.timeout = 600


def print_tables(compilers):
    print(f"| Training, {FEW} layers | Cold, s | Warm, s | Warm over cold | Steady, over eager |")
    print("|---|---|---|---|---|")
    for name in compilers:
        (cold, _), (warm, steady) = in_turn(2, name, FEW, trains=True)
        print(
            f"| {name} | {cold:.1f} | {warm:.1f} | {warm / cold:.2f} | {steady:.2f} |", flush=True
        )
    heads = f"{FEW} layers, s | {MANY} layers, s | {MANY} over {FEW} | Steady at {MANY}, over eager"
    print(f"\n| Forward, cold | {heads} |\n|---|---|---|---|---|")
    for name in compilers:
        [(few, _)], [(many, steady)] = (in_turn(1, name, n, trains=False) for n in (FEW, MANY))
        print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.2f} | {steady:.2f} |", flush=True)


if __name__ == "__main__":
    if set(sys.argv[1:]) <= set(COMPILERS):
        print_tables(sys.argv[1:] or COMPILERS)
    else:
        print(json.dumps(measure(*json.loads(sys.argv[1]))))
