"""Explains, in the model's terms, why a device refused a call."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import torch
from jax.sharding import NamedSharding, Sharding

from refimpl.errors import BoundError, RefimplError
from refimpl.frontends.explain import amount

_BUFFERS_SHOWN = 5


class OutOfDeviceMemory(BoundError, torch.OutOfMemoryError):
    """Code that retries with a smaller batch looks for torch's class."""


class DeviceMismatch(RefimplError, RuntimeError):
    """Eager raises a RuntimeError for tensors on two devices."""


def is_out_of_memory(error: BaseException) -> bool:
    is_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return is_jax and ("RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error))


def out_of_memory(error: Exception, buffers: Iterable[tuple[str, Any]]) -> OutOfDeviceMemory:
    """Each of `buffers` has a name, and a shape and a dtype."""
    sized = [(math.prod(x.shape) * x.dtype.itemsize, name, x) for name, x in buffers]
    largest = sorted(sized, key=lambda each: -each[0])[:_BUFFERS_SHOWN]
    lines = (f"  {amount(size)}  {x.dtype}{list(x.shape)}  {name}\n" for size, name, x in largest)
    return OutOfDeviceMemory(
        f"the device is out of memory ({str(error).splitlines()[0]})\n"
        f"The largest buffers are:\n{''.join(lines)}"
        "Use a smaller batch or lower bounds, or shard the tensors with refimpl.to_device."
    )


@contextmanager
def naming_buffers(buffers: Iterable[tuple[str, object]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory(error, buffers) from error
        raise


@cache
def devices_of(sharding: Sharding) -> tuple[jax.Device, ...]:
    """In order: one program can't run on two arrangements of the same devices."""
    is_mesh = isinstance(sharding, NamedSharding)
    return tuple(sharding.mesh.devices.flat if is_mesh else sharding.device_set)  # type: ignore[attr-defined]


def reject_two_devices(shardings: Iterable[tuple[str, Sharding]]) -> None:
    first: Mapping[Any, str] = {devices_of(each): name for name, each in reversed(list(shardings))}
    if len(first) > 1:
        (ours, name), (theirs, other) = list(first.items())[:2]
        raise DeviceMismatch(
            f"{name} is on {', '.join(map(str, ours))}, but {other} is on "
            f"{', '.join(map(str, theirs))}\nMove one of them with refimpl.to_device."
        )
