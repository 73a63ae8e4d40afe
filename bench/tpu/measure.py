"""Measures the kernel tables on a real TPU: `python -m bench.tpu.measure [part of a name ...]`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.tpu.cases import Case
from bench.tpu.tables import Entry, render, selected_cases

CALLS = 50
# Two results may differ by this share of the largest element: a few bfloat16 roundings.
TOLERANCE = 0.03


def measure_case(case: Case, chip: str) -> dict[Entry, float]:
    """Seconds a call for each contender and live extent, after checking that they agree."""
    keys = jax.random.split(jax.random.key(0), len(case.arrays))
    arrays = [
        (4 * jax.random.normal(key, array.shape)).astype(array.dtype)
        for key, array in zip(keys, case.arrays, strict=True)
    ]
    functions = {who: jax.jit(contender.function) for who, contender in case.contenders.items()}
    full = jnp.int32(case.capacity)
    expected = jax.tree.leaves(functions["XLA"](*arrays, full))
    for who, function in functions.items():
        for actual, wanted in zip(jax.tree.leaves(function(*arrays, full)), expected, strict=True):
            error = jnp.abs(actual.astype(np.float32) - wanted).max()
            if not error <= TOLERANCE * jnp.abs(wanted).max():
                raise AssertionError(f"{case.name}: {who} differs from XLA by {error}")
    return {
        Entry(case.name, who, chip, live): _seconds(partial(function, *arrays, jnp.int32(live)))
        for who, function in functions.items()
        for live in case.lives
    }


def _seconds(call: Callable[[], Any]) -> float:
    """Calls are queued without waiting, so dispatch overlaps the device's work."""

    def once() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / CALLS

    return min(once() for _ in range(3))


def main() -> None:
    cases = selected_cases(__doc__)
    device = jax.devices()[0]
    if device.platform != "tpu":
        sys.exit(
            f"There is no TPU to measure: JAX runs on {device.platform} here. On a TPU machine, "
            'install ".[tpu]". For modelled figures, run: python -m bench.tpu.tables'
        )
    seconds: dict[Entry, float] = {}
    for case in cases:
        seconds |= measure_case(case, device.device_kind)
    print(f"Measured on a {device.device_kind}. Short calls show the host's dispatch time.\n")
    print(render(seconds))


if __name__ == "__main__":
    main()
