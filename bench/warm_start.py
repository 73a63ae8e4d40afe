"""How much of a first call a second process saves with JAX's persistent compilation cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import refimpl
from bench.main_job import LAYERS, MaskedNetwork, example


def first_call_seconds():
    model, args = MaskedNetwork(2 * LAYERS), example(512)
    fast = refimpl.compile(model)
    with torch.no_grad():
        start = time.perf_counter()
        found = fast(*args)
        seconds = time.perf_counter() - start
        torch.testing.assert_close(found, model(*args), rtol=1e-2, atol=1e-2)
    return seconds


def track_warm_over_cold():
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, "-m", "bench.warm_start"]
        options = {"env": os.environ | settings, "cwd": Path(__file__).parents[1]}
        cold, warm = (float(subprocess.check_output(command, **options)) for _ in range(2))
    return warm / cold


track_warm_over_cold.unit = "ratio"

if __name__ == "__main__":
    print(first_call_seconds())
