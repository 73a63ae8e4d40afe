"""What things cost on each platform, in the time of one multiply-add of a matrix product.

The CPU's figures were measured. The others are modelled on data sheets, in bfloat16.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Machine:
    # One step of a loop, whatever it holds. A tile has at least this much work.
    step: int
    # A region that saves less at full capacity would only be slowed by a loop.
    least_work: int
    # A pass over an element, as a multiple of what the facts state.
    pass_cost: int
    # Reading its weights costs each tile as much as this many rows do.
    overhead: int
    # In rows of a matrix product, largest first. The largest is some four times the overhead.
    tiles: tuple[int, ...]
    # Buckets span this many halvings of the capacity, with at most so many in each.
    octaves: int
    buckets_per_octave: float
    # Whether a product's kernel skips dead rows by itself.
    has_kernels: bool = False
    # A buffer for this many rows' products, in all of a graph's loops, is cleared on every call.
    saved_rows: int = 1024
    # Buckets are multiples of this many rows.
    bucket_step: int = 64
    # Each bucket is compiled, so this limits a graph's bucketed nodes times their buckets.
    bucket_budget: int = 320
    # A region runs in buckets if tiles would leave more than this share of it at full capacity.
    mixing_share: float = 1 / 64


_MACHINES = {
    # The uneven steps let one or two tiles cover any remainder closely.
    "cpu": Machine(
        step=2**20, least_work=2**25, pass_cost=1, overhead=96, tiles=(512, 448, 256, 128),
        octaves=5, buckets_per_octave=3,
    ),
    # A v5e does 120 multiply-adds while it moves a byte, and a v6e 280. A step is 10 us of a v5e.
    "tpu": Machine(
        step=2**30, least_work=2**33, pass_cost=32, overhead=512, tiles=(2048,),
        octaves=2, buckets_per_octave=0.5, has_kernels=True,
    ),
    # An H100 does 150. The host waits to learn whether a loop goes on, even one of no steps: 10 us.
    "gpu": Machine(
        step=2**32, least_work=2**34, pass_cost=32, overhead=256, tiles=(1024, 256),
        octaves=4, buckets_per_octave=1,
    ),
}  # fmt: skip

_changes: dict[str, Any] = {}


def machine_for(platform: str, kernels: str = "auto") -> Machine:
    changes = {name: x for name, x in _changes.items() if name not in ("platform", "enabled")}
    machine = _MACHINES.get(_changes.get("platform", platform), _MACHINES["gpu"])
    return replace(machine, has_kernels=machine.has_kernels and kernels != "xla", **changes)


def is_enabled() -> bool:
    return _changes.get("enabled", True)


@contextmanager
def tuned(**changes: object) -> Iterator[None]:
    """For tests, which make tiny programs loop or plan for another `platform`, and benchmarks."""
    global _changes
    before, _changes = _changes, _changes | changes
    try:
        yield
    finally:
        _changes = before
