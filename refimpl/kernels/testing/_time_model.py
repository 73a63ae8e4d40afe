"""A time model for compiled TPU programs. Its counts are exact; its times are only modelled.

    cycles an iteration = max(bundles, cycles that its matmul instructions hold the MXUs)
    time of an op = max(cycles / clock + pipeline fill, HBM bytes / bandwidth)

Against the v5e times in JAX's Pallas matmul tutorial it is good to about 10% for large blocks, so
a smaller lead means nothing. It is unchecked on a v6e.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refimpl.kernels._chip import STEP_SECONDS
from refimpl.kernels.testing._compiler import LIBTPU_VERSION, Compiled
from refimpl.kernels.testing._schedule import Iteration, replay


class Rates(NamedTuple):
    clock: float  # Inferred from the peak FLOP/s.
    bandwidth: float
    bf16_flops: float


RATES = {"v5e": Rates(1.5e9, 820e9, 197e12), "v6e": Rates(1.75e9, 1640e9, 918e12)}

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\(", re.MULTILINE)
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]\{([^}]*)\}")
_RELAYOUTS = ("copy", "transpose", "pad", "reshape")


@dataclass(frozen=True)
class Cost:
    seconds: float
    bundles: int
    hbm_bytes: int
    # Written by ops that only move data: padding, transposing or changing the layout.
    copied_bytes: int


def model(
    compiled: Compiled,
    chip: str,
    scalars: Mapping[str, Mapping[int, Sequence[int]]] | None = None,
    *,
    only: Collection[str] = (),
) -> Cost:
    """The cost of a straight-line program that was compiled with `schedules=True`.

    `scalars` gives the run-time integers that steer a kernel: for a part of the kernel's name,
    the values of its operands by position. With `only`, just the ops whose names hold one of these
    parts are counted, and the rest of the program may have loops.
    """
    if chip not in RATES:
        raise ValueError(f"the time model covers {tuple(RATES)}, but not {chip!r}")
    if compiled.error:
        raise RuntimeError(compiled.error)
    if not compiled.schedules:
        raise ValueError(f"no schedules: they need schedules=True, and libtpu {LIBTPU_VERSION}")
    rates = RATES[chip]
    seconds, bundles, traffic, copied = 0.0, 0, 0, 0
    instructions = _INSTRUCTION.findall(compiled.text.partition("\nENTRY")[2])
    for part in only:
        if not any(part in name and name in compiled.schedules for name, _, _ in instructions):
            raise ValueError(f"no op's name holds {part!r}: there are {sorted(compiled.schedules)}")
    for name, result, op in instructions:
        if only and not any(part in name for part in only):
            continue
        if op in ("while", "conditional"):
            raise ValueError(f"the model covers straight-line programs, but {name} is a {op}")
        if op in ("copy-done", "slice-done"):  # XLA moves the array to or from VMEM in the shadows.
            traffic += _bytes(result)
        elif name in compiled.schedules:
            given = (values for part, values in (scalars or {}).items() if part in name)
            iterations = replay(compiled.schedules[name], next(given, {}))
            moved = sum(iteration.read + iteration.written for iteration in iterations)
            seconds += max(_busy_seconds(iterations, rates), moved / rates.bandwidth)
            bundles += sum(iteration.bundles for iteration in iterations)
            traffic += moved
            copied += _bytes(result) if name.startswith(_RELAYOUTS) else 0
    return Cost(max(seconds, traffic / rates.bandwidth), bundles, traffic, copied)


def _busy_seconds(iterations: Sequence[Iteration], rates: Rates) -> float:
    steps = [0.0]
    for iteration in iterations:
        steps[-1] += max(iteration.bundles, iteration.mxu_cycles) / rates.clock
        if iteration.ends_step:
            steps.append(0.0)
    # The pipeline's first and last iterations only start and finish DMAs.
    busy = sum(steps) + sum(max(STEP_SECONDS - step, 0) for step in steps[1:-2])
    # Nothing hides the blocks that the first step waits for, nor the last step's result.
    first_reads = min(sum(it.awaited for it in iterations[:2]), sum(it.read for it in iterations))
    last_write = next((it.written for it in reversed(iterations) if it.written), 0)
    return busy + (first_reads + last_write) / rates.bandwidth


def _bytes(result: str) -> int:
    return sum(
        math.prod(int(size) for size in shape.split(",") if size) * int(bits or 8) // 8
        for bits, shape, _ in _ARRAY.findall(result)
    )
