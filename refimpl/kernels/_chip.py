"""The TPU that blocks are chosen for."""

import math
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

LANES = 128
# A grid step takes this long however little it does, to judge by published v5e times.
STEP_SECONDS = 350e-9
# How far modelled times are from the published ones.
MODEL_ERROR = 0.1
# Live extents aren't known when blocks are chosen, so estimates are averaged over these.
LIVE_SHARES = (0.05, 0.25, 1.0)


def target_chips() -> tuple[pltpu.TpuInfo, ...]:
    """The chip of the ambient mesh or the default device. If that's no TPU, a v5e and a v6e."""
    if _target_device().platform != "tpu":
        versions = (pltpu.ChipVersion.TPU_V5E, pltpu.ChipVersion.TPU_V6E)
        return tuple(pltpu.get_tpu_info_for_chip(version, 1) for version in versions)
    if is_unknown_tpu():  # No chip has less VMEM than a v4, or more cores.
        return (pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V4, 2),)
    return (pltpu.get_tpu_info(),)


def is_unknown_tpu() -> bool:
    """Whether the target is a TPU whose sizes Pallas doesn't know. If so, it warns."""
    if (device := _target_device()).platform != "tpu":
        return False
    try:
        pltpu.get_tpu_info()
    except ValueError:
        warnings.warn(
            f"JAX {jax.__version__} doesn't know the memory or the speed of a "
            f'{device.device_kind!r}. On it, kernels="auto" uses XLA, and kernels="pallas" takes '
            'the small blocks of a v4. Upgrade JAX, or pass kernels="xla".',
            stacklevel=1,
        )
        return True
    return False


def _target_device() -> jax.Device | jax.sharding.AbstractDevice:
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    is_platform = device is None or isinstance(device, str)
    return jax.local_devices(backend=device)[0] if is_platform else device


def multiplies(dtype: DTypeLike) -> bool:
    """Whether the MXU takes this type. Only the v5s and the v6e take int8."""
    return all(chip.is_matmul_supported(dtype, dtype) for chip in target_chips())


def imbalance(steps: int, chip: pltpu.TpuInfo) -> float:
    """The busiest core's share of a parallel axis, over an even share. A v4 or v5p has two."""
    return round_up(steps, chip.num_cores) / steps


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
