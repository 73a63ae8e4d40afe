"""Fourier transforms. Padding would change the length, so a run-time one takes a convolution."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, is_static, positions, replaced, resized

aten = torch.ops.aten


def _squares(capacity: int, modulus: jax.Array) -> jax.Array:
    """The squares of 0, 1, 2, ... as running sums of odd numbers, which never overflow."""
    index = jnp.arange(capacity, dtype=jnp.uint32)
    if capacity <= 2**16:
        return index * index % modulus
    odd = jnp.where(index > 0, 2 * index - 1, 0) % modulus
    return lax.associative_scan(lambda a, b: (a + b) % modulus, odd)


def _bluestein(data: jax.Array, dim: int, length: Extent, forward: bool) -> jax.Array:
    """As 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution with a chirp, of any length."""
    data, capacity = jnp.moveaxis(data, dim, -1), data.shape[dim]
    length, real = jnp.maximum(length, 1), data.real.dtype
    half_turns = _squares(capacity, 2 * length.astype(jnp.uint32)).astype(real) / length.astype(
        real
    )
    chirp = jnp.exp((-1j if forward else 1j) * math.pi * half_turns)
    period = 1 << (2 * capacity - 2).bit_length()
    kernel = jnp.concatenate([resized(chirp, [period - capacity + 1]), chirp[:0:-1]]).conj()
    convolved = jnp.fft.ifft(jnp.fft.fft(data * chirp, period) * jnp.fft.fft(kernel))
    return jnp.moveaxis(convolved[..., :capacity] * chirp, -1, dim)


def _transformed(data: jax.Array, x: Padded, dims: Sequence[int], forward: bool) -> jax.Array:
    """The plain sums, with no scaling in either direction."""
    for dim in dims:
        if not is_static(x.sizes[dim]):
            data = _bluestein(data, dim, x.sizes[dim], forward)
        elif forward:
            data = jnp.fft.fft(data, axis=dim)
        else:
            data = jnp.fft.ifft(data, axis=dim, norm="forward")
    return data


def _scaled(data: jax.Array, sizes: Sequence[Extent], dims: Sequence[int], mode: int) -> jax.Array:
    """ATen's modes 0, 1 and 2 divide by nothing, the root of the length, and the length."""
    length = jnp.maximum(cast(math.prod(sizes[dim] for dim in dims), data.real.dtype), 1)
    return data / length ** (mode / 2) if mode else data


@lowers(aten._fft_c2c.default, padding="zero")
def complex_to_complex(
    call: Call, x: Padded, dims: Sequence[int], mode: int, forward: bool
) -> jax.Array:
    return _scaled(_transformed(x.data, x, dims, forward), x.sizes, dims, mode)


@lowers(aten._fft_r2c.default, padding="zero")
def real_to_complex(
    call: Call, x: Padded, dims: Sequence[int], mode: int, onesided: bool
) -> jax.Array:
    *others, last = dims
    if onesided and is_static(x.sizes[last]):
        data = jnp.fft.rfft(x.data, axis=last)
    else:
        data = _transformed(x.data, x, [last], True)
    return _scaled(_transformed(data, x, others, True), x.sizes, dims, mode)


@lowers(aten._fft_c2r.default, padding="zero")
def complex_to_real(
    call: Call, x: Padded, dims: Sequence[int], mode: int, length: Extent
) -> jax.Array:
    *others, last = dims
    data, length = _transformed(x.data, x, others, False), call.sizes[last]
    if 0 in call.shape:
        return jnp.zeros(call.shape, call.dtype)
    if is_static(length):
        data = jnp.fft.irfft(data, length, axis=last, norm="forward")
    else:
        # A frequency counts for its mirror image too, unless it is its own.
        data = resized(data, replaced(data.shape, last, call.shape[last]))
        twice = 2 * positions(data.shape, last)
        counts = jnp.where((twice == 0) | (twice == length), 1, 2 * (twice < length))
        data = _bluestein(data * counts, last, length, False).real
    return _scaled(data, call.sizes, dims, mode)
