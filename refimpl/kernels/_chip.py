"""The TPU that blocks are chosen for."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

LANES = 128
# A grid step takes this long however little it does, to judge by published v5e times.
STEP_SECONDS = 350e-9
# How far modelled times are from the published ones.
MODEL_ERROR = 0.1


def target_chips() -> tuple[pltpu.TpuInfo, ...]:
    """The chip of the ambient mesh or the default device; with neither, both a v5e and a v6e."""
    if pltpu.is_tpu_device():
        return (pltpu.get_tpu_info(),)
    versions = (pltpu.ChipVersion.TPU_V5E, pltpu.ChipVersion.TPU_V6E)
    return tuple(pltpu.get_tpu_info_for_chip(version, 1) for version in versions)


def vmem_capacity() -> int:
    return min(chip.vmem_capacity_bytes for chip in target_chips())


def sublanes(dtype: DTypeLike) -> int:
    """Rows in a vector register: eight of 32 bits, and narrower types are packed."""
    return 8 * 4 // jnp.dtype(dtype).itemsize


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def stored_order(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[int, ...]:
    """The axes from major to minor as XLA stores them: the last two are those that pad least.

    A kernel's operands are row-major, so transposing to this order is free; any other is a copy.
    """

    def padding(pair: tuple[int, int]) -> float:
        rows, lanes = shape[pair[0]], shape[pair[1]]
        tile_rows = min(max(pl.next_power_of_2(rows), sublanes(dtype) // 8), 8)
        return round_up(rows, tile_rows) * round_up(lanes, LANES) / (rows * lanes)

    axes = range(len(shape))
    pairs = [(rows, lanes) for lanes in axes[::-1] for rows in axes[::-1] if rows != lanes]
    minor = min(pairs, key=padding)
    return (*(axis for axis in axes if axis not in minor), *minor)


def vmem_bytes(shape: Sequence[int], dtype: DTypeLike) -> int:
    """What a block takes up, as whole vector registers."""
    *leading, rows, lanes = shape
    padded = math.prod(leading) * round_up(rows, sublanes(dtype)) * round_up(lanes, LANES)
    return padded * jnp.dtype(dtype).itemsize
