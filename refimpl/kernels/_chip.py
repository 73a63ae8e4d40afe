"""The TPU that blocks are chosen for."""

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

LANES = 128
# A grid step takes this long however little it does, to judge by published v5e times.
STEP_SECONDS = 350e-9


def target_chip() -> pltpu.TpuInfo:
    """The chip of the ambient mesh or the default device, and otherwise a v6e.

    A v6e has as much VMEM as a v5e and less bandwidth for each FLOP, so its blocks suit both.
    """
    if pltpu.is_tpu_device():
        return pltpu.get_tpu_info()
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V6E, 1)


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
        return round_up(rows, 8) * round_up(lanes, LANES) / (rows * lanes)

    axes = range(len(shape))
    pairs = [(rows, lanes) for lanes in axes[::-1] for rows in axes[::-1] if rows != lanes]
    minor = min(pairs, key=padding)
    return (*(axis for axis in axes if axis not in minor), *minor)
