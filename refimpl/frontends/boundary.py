"""The one place where tensors cross between torch and JAX, and where their bytes are counted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import torch
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from refimpl._torch_compat import address_of
from refimpl.errors import UnsupportedError
from refimpl.lowerings.dtypes import exact_dtype
from refimpl.padded import Padded, is_static

HOST = torch.device("cpu")

# NumPy has these only through JAX's extension types, which torch doesn't know.
_BITS = {
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}
DTYPES = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128, *_BITS),
}


@dataclass(eq=False)
class Transfers:
    """Bytes handed to JAX, and bytes taken back from it."""

    to_device: int = 0
    to_host: int = 0


_counters: list[Transfers] = []


@contextmanager
def count_transfers() -> Iterator[Transfers]:
    """Counts the bytes that cross between the host and JAX's devices, on any thread."""
    _counters.append(moved := Transfers())
    try:
        yield moved
    finally:
        _counters.remove(moved)


def _count(to_device: int = 0, to_host: int = 0) -> None:
    for moved in _counters.copy():
        moved.to_device += to_device
        moved.to_host += to_host


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A view of the tensor's own memory, if that is on the CPU."""
    try:
        if tensor.dtype in _BITS:
            bits = tensor.detach().view(_BITS[tensor.dtype]).numpy(force=True)
            return bits.view(exact_dtype(tensor.dtype))
        return tensor.numpy(force=True)
    except (TypeError, NotImplementedError) as error:
        kind = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise UnsupportedError(f"a tensor ({kind}) can't be handed to JAX: {error}") from None


def to_narrowed(name: str, value: Any) -> jax.Array:
    """A JAX copy of host data. JAX itself would drop the high bits of an int64 without a word."""
    is_tensor = isinstance(value, torch.Tensor)
    host = to_numpy(value.as_subclass(torch.Tensor)) if is_tensor else np.asarray(value)
    narrow = host.astype(jax.dtypes.canonicalize_dtype(host.dtype))
    if host.dtype.kind in "iu" and not np.array_equal(host, narrow):
        raise UnsupportedError(
            f"{name} holds integers that need 64 bits: turn on jax_enable_x64, or use compile"
        )
    _count(to_device=narrow.nbytes)
    return jax.numpy.asarray(narrow)


def from_numpy(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that takes over the memory of a result that nothing else holds."""
    if dtype in _BITS:
        return from_numpy(array.view(exact_dtype(_BITS[dtype])), _BITS[dtype]).view(dtype)
    if array.size < 1024 or not array.flags.c_contiguous:
        return torch.from_numpy(array.copy())
    # JAX marks its memory read-only, for which torch would warn.
    data = bytes_at(array.ctypes.data, array.nbytes, owner=array)
    return torch.from_numpy(data.view(array.dtype).reshape(array.shape))


def bytes_at(address: int, size: int, owner: object) -> np.ndarray:
    """A writable view of memory, which keeps `owner` alive."""
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


@cache
def by_dlpack(device: torch.device) -> bool:
    """Whether JAX runs on this GPU too. Any other tensor crosses on the host."""
    return device.type == "cuda" and jax.default_backend() == "gpu"


def to_argument(tensor: torch.Tensor, buffer_shape: Sequence[int] | None = None) -> Any:
    """What a jitted call takes for `tensor`, in the leading corner of a `buffer_shape`.

    It may be the tensor's own memory, so the call must end before the tensor is next written to.
    """
    is_local = by_dlpack(HOST if tensor.is_cpu else tensor.device)
    if _counters and not is_local:
        _count(to_device=tensor.nbytes)
    if buffer_shape is not None and tuple(buffer_shape) != tensor.shape:
        buffer = tensor.new_zeros(buffer_shape)
        buffer[tuple(map(slice, tensor.shape))] = tensor.detach()
        tensor = buffer
    return _imported(tensor) if is_local else to_numpy(tensor)


def lend(tensor: torch.Tensor) -> Any:
    """As `to_argument`, for a weight: `numpy()` would pin the size of its storage for good."""
    if not tensor.is_cpu or by_dlpack(HOST) or tensor.dtype not in DTYPES:
        return to_argument(tensor)
    if not (tensor.numel() and _is_dense(tensor)):
        return to_argument(tensor.detach().clone(memory_format=torch.contiguous_format))
    if _counters:
        _count(to_device=tensor.nbytes)
    return _own_memory(tensor, owner=tensor)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _own_memory(tensor: torch.Tensor, owner: object) -> np.ndarray:
    data = bytes_at(address_of(tensor), tensor.nbytes, owner)
    return data.view(exact_dtype(tensor.dtype)).reshape(tensor.shape)


def _imported(tensor: torch.Tensor) -> jax.Array:
    """By DLPack's protocol, JAX's stream waits for the work that torch's has been given so far."""
    return jax.dlpack.from_dlpack(tensor.detach().resolve_conj().resolve_neg().contiguous())


def share(tensor: torch.Tensor) -> jax.Array | None:
    """An array that is the tensor's own memory, and so sees every write, if JAX can make one."""
    is_local = by_dlpack(tensor.device)
    if not (_is_dense(tensor) and (is_local or (tensor.is_cpu and jax.default_backend() == "cpu"))):
        return None
    address = address_of(tensor)
    if is_local:
        array = _imported(tensor)
    elif address % 64 or not tensor.numel():
        return None
    else:
        # `numpy()` would give a lazy clone memory of its own, and pin the storage's size for good.
        array = jax.device_put(_own_memory(tensor, None), may_alias=True).block_until_ready()
    if array.unsafe_buffer_pointer() != address_of(tensor):
        return None
    _count(to_device=0 if is_local else tensor.nbytes)
    return array


def await_writes(tensors: Sequence[torch.Tensor]) -> None:
    """An array that was shared in an earlier call knows nothing of torch's later kernels."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def upload(
    tensor: torch.Tensor,
    sharding: Sharding | None = None,
    buffer_shape: Sequence[int] | None = None,
) -> jax.Array:
    """An array that no later write to `tensor` reaches."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return jax.device_put(to_argument(copy, buffer_shape), sharding, may_alias=True)


def to_torch(
    array: jax.Array, sizes: Sequence[int] | None, dtype: torch.dtype, device: torch.device = HOST
) -> torch.Tensor:
    """The leading corner of a result, or all of it. The tensor may take over its memory."""
    if not by_dlpack(device):
        tensor = from_numpy(download(array, sizes), dtype)
        return tensor if device is HOST else tensor.to(device)
    # Under DLPack's protocol, torch's stream waits for the array to be computed.
    tensor = torch.from_dlpack(array)
    return (tensor[tuple(map(slice, sizes))].contiguous() if sizes else tensor).to(device)


def download(array: jax.Array, sizes: Sequence[int] | None = None) -> np.ndarray:
    """Fetches only the leading corner of `sizes`. On a CPU, that is a view."""
    if not sizes or tuple(sizes) == array.shape:
        is_here = type(array.sharding) is SingleDeviceSharding or array.is_fully_addressable
        host = np.asarray(array if is_here else _piece(array, None, None))
    elif is_in_host_memory(array):
        host = np.asarray(array)[tuple(map(slice, sizes))]
    else:
        return _download_in_pieces(array, sizes)
    if _counters:
        _count(to_host=host.nbytes)
    return host


def is_in_host_memory(array: jax.Array) -> bool:
    return [device.platform for device in array.devices()] == ["cpu"]


def _download_in_pieces(array: jax.Array, sizes: Sequence[int]) -> np.ndarray:
    """A slice needs a compilation for its shape, so each live size is cut into powers of two."""
    cuts = [
        [(0, size)] if size == capacity else list(_powers_of_two(size))
        for size, capacity in zip(sizes, array.shape, strict=True)
    ]
    pieces = [
        (spans, _piece(array, *zip(*spans, strict=True))) for spans in product(*cuts)
    ]  # fmt: skip
    for _, piece in pieces:
        piece.copy_to_host_async()
    host = np.empty(sizes, array.dtype)
    for spans, piece in pieces:
        host[tuple(slice(start, start + length) for start, length in spans)] = download(piece)
    return host


def _powers_of_two(size: int) -> Iterator[tuple[int, int]]:
    start = 0
    while start < size:
        yield start, (length := 1 << (size - start).bit_length() - 1)
        start += length


def _piece(array: jax.Array, starts: Any, shape: Any) -> jax.Array:
    """A part of an array, or all of it, on each of its devices, so that any process can read it."""
    starts = np.asarray(starts or [0] * array.ndim, np.int32)
    with own_settings():
        return _slice(array, starts, shape or array.shape, replicated(array.sharding))


@partial(jax.jit, static_argnums=(2, 3))
def _slice(
    array: jax.Array, starts: Sequence[int], shape: tuple[int, ...], sharding: Sharding
) -> jax.Array:
    return constrained(lax.dynamic_slice(array, list(starts), shape), sharding)


def default_device() -> jax.Device:
    (device,) = jax.device_put(0).devices()
    return device


def replicated(sharding: Sharding) -> Sharding:
    """All of a tensor on each of the same devices."""
    is_mesh = isinstance(sharding, NamedSharding)
    return NamedSharding(sharding.mesh, PartitionSpec()) if is_mesh else sharding  # type: ignore[attr-defined]


def constrained(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    is_mesh = isinstance(sharding, NamedSharding)
    return lax.with_sharding_constraint(array, sharding) if is_mesh else array


@contextmanager
def own_settings() -> Iterator[None]:
    """Tensors keep their 64 bits, and their own mesh whichever the caller has set."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with jax.enable_x64(True), jax.set_mesh(None) if has_mesh else nullcontext():
        yield


def live_sizes(result: Padded) -> list[int]:
    return [size if is_static(size) else download(size).item() for size in result.sizes]
