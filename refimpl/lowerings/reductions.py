"""Reductions. The padding holds the value that changes nothing, and means divide by live counts."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl._torch_compat import Op
from refimpl.kernels._deferred import deferred
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import (
    cast,
    computation_dtype,
    highest,
    is_complex,
    is_inexact,
    lowest,
)
from refimpl.lowerings.facts import PASS, Combine, OpView, along, reduced_dims, reducing
from refimpl.lowerings.fusion import computed_once
from refimpl.lowerings.registry import Padding, lowers
from refimpl.lowerings.rounding import quotient
from refimpl.padded import Extent, Padded, Real, broadcast, filled, live_count, live_mask, resized

aten = torch.ops.aten

# A float32 holds each of these positions exactly.
_LENGTHS_FOR_TWO_PASSES = range(64, 2**24)


def with_elements(call: Call, x: Padded, dims: tuple[int, ...]) -> jax.Array:
    """The buffer, for a reduction that has no result over nothing."""
    call.check(live_count(x, dims) > 0, "it can't reduce a dimension of size 0")
    return resized(x.data, [max(capacity, dim in dims) for dim, capacity in enumerate(x.shape)])


def reduction(
    ops: list[Op], function: Callable[..., jax.Array], padding: Padding, combine: Combine
) -> None:
    @lowers(*ops, padding=padding, dims=reducing, combine=combine)
    def lowering(
        call: Call,
        x: Padded,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> jax.Array:
        data = cast(cast(x.data, call.dtype), computation_dtype(call.dtype))
        return function(data, axis=reduced_dims(x, dim), keepdims=keepdim)


@jax.custom_jvp
def _factors(data: jax.Array) -> jax.Array:
    return data


@_factors.defjvp
def _factors_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Unless the tensor holds a zero, eager divides the product by each factor, as inf by inf."""
    (data,), (change,) = primals, tangents
    has_slope = jnp.isfinite(data) | (data == 0).any()
    return _factors(data), change * jnp.where(has_slope, jnp.ones((), data.dtype), jnp.nan)


def _product(data: jax.Array, **options: Any) -> jax.Array:
    return jnp.prod(_factors(data) if is_inexact(data.dtype) else data, **options)


reduction([aten.sum.default, aten.sum.dim_IntList], jnp.sum, "zero", "sum")
reduction([aten.prod.default, aten.prod.dim_int], _product, "one", "prod")


def extreme(
    name: str, data: jax.Array, counted: jax.Array, dims: tuple[int, ...], shares: Extent = 1
) -> jax.Array:
    """`amax`, `amin`, `max` or `min` of the `counted` elements, kept. Ties share the gradient.

    JAX would share it with the other elements too, where the extreme equals their filler. An
    element that stands for several ties has as many `shares`.
    """
    find, filler = (jnp.max, lowest) if name.endswith("max") else (jnp.min, highest)

    def value(data: jax.Array, counted: jax.Array, shares: Extent) -> jax.Array:
        data = jnp.where(counted, data, jnp.asarray(filler(data.dtype), data.dtype))
        found = find(data, dims, keepdims=True)
        if not is_inexact(data.dtype):
            return found
        # XLA's CPU skips NaNs from 4,096 elements on, and between devices. It keeps them in a sum.
        total = jnp.abs(data).sum(dims, keepdims=True)
        return jnp.where(total != total, total, found)

    if not is_inexact(data.dtype):
        return value(data, counted, shares)
    shared = jax.custom_jvp(value)

    @shared.defjvp
    def change(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        # Each reader's own copy of the data might round otherwise, and then nothing would tie.
        data, (counted, shares) = computed_once(primals[0]), primals[1:]
        found = shared(data, counted, shares)
        # At a NaN, eager's `amax` has no tie and so a NaN gradient, and its `max` takes the NaNs.
        ties = (data == found) if name.startswith("a") else (data == found) | (data != data)
        ties = jnp.where(ties & counted, jnp.asarray(shares, data.dtype), 0)
        total = (jnp.where(counted, tangents[0], 0) * ties).sum(dims, keepdims=True)
        return found, total / ties.sum(dims, keepdims=True)

    return shared(data.astype(computation_dtype(data.dtype)), counted, shares)


def _lower_extreme(name: Combine) -> None:
    @lowers(getattr(aten, name).default, padding="unread", dims=reducing, combine=name)
    def lowering(
        call: Call, x: Padded, dim: int | Sequence[int] | None = None, keepdim: bool = False
    ) -> jax.Array:
        dims = reduced_dims(x, dim)
        data = with_elements(call, x, dims)
        counted = live_mask(Padded(data, x.sizes))
        return _dropped(extreme(name, data, counted, dims), dims, keepdim)


EXTREMES: tuple[Combine, ...] = ("amax", "amin", "max", "min")
for _name in EXTREMES:
    _lower_extreme(_name)


def _logical_dims(op: OpView) -> str | None:
    return None if getattr(op, "dim", None) == [] else reducing(op)


def _logical(
    op: Op, function: Callable[..., jax.Array], padding: Padding, combine: Combine
) -> None:
    def combine_if_bool(op: OpView) -> Combine | None:
        return combine if op.result.dtype == torch.bool else None

    @lowers(op, padding=padding, dims=_logical_dims, combine=combine_if_bool)
    def lowering(
        call: Call, x: Padded, dim: int | Sequence[int] | None = None, keepdim: bool = False
    ) -> jax.Array:
        # These alone take an empty list to mean no dimensions.
        dims = () if isinstance(dim, list | tuple) and not dim else reduced_dims(x, dim)
        return function(x.data != 0, axis=dims, keepdims=keepdim)


_logical(aten.any, jnp.any, "zero", "sum")
_logical(aten.all, jnp.all, "one", "prod")


def extreme_position(name: str, data: jax.Array, dim: int) -> jax.Array:
    """Where the `max` or `min` along `dim` first stands, kept. A NaN beats every number."""
    is_max, length = name.endswith("max"), data.shape[dim]
    plain = partial(jnp.argmax if is_max else jnp.argmin, axis=dim, keepdims=True)

    def in_two_passes(data: jax.Array) -> jax.Array:
        """XLA vectorises a CPU's reductions of one float, but not of a value with its index."""
        found = (jnp.max if is_max else jnp.min)(data, dim, keepdims=True)
        places = lax.broadcasted_iota(jnp.float32, data.shape, dim % data.ndim)
        places = jnp.where(data != data, places - length, jnp.where(data == found, places, length))
        return places.min(dim, keepdims=True).astype(int) % length

    if data.dtype == jnp.float32 and length in _LENGTHS_FOR_TWO_PASSES:
        return deferred(in_two_passes, plain, lax.stop_gradient(data), on="cpu")
    return plain(data)


def _lower_positions(name: Combine, padding: Padding) -> None:
    """A tie goes to the first, so the padding loses even to an infinite live element."""

    @lowers(getattr(aten, f"arg{name}").default, padding=padding, dims=along)
    def position(call: Call, x: Padded, dim: int | None = None, keepdim: bool = False) -> jax.Array:
        dims = reduced_dims(x, dim)
        data = with_elements(call, x, dims)
        if dim is not None and x.ndim:
            return _dropped(extreme_position(name, data, dim), dims, keepdim)
        (in_buffer,) = extreme_position(name, data.reshape(-1), 0)
        flat, coordinates = jnp.zeros((), int), jnp.unravel_index(in_buffer, data.shape)
        for coordinate, size in zip(coordinates, x.sizes, strict=True):
            flat = flat * size + coordinate
        return flat.reshape(call.shape)

    @lowers(getattr(aten, name).dim, padding=padding, dims=reducing, combine=name)
    def pair(call: Call, x: Padded, dim: int, keepdim: bool = False) -> tuple[jax.Array, ...]:
        if x.ndim == 0:
            return x.data, jnp.zeros((), int)
        data = with_elements(call, x, (dim % x.ndim,))
        index = extreme_position(name, data, dim)
        found = jnp.take_along_axis(data, index, dim, mode="clip"), index
        return found if keepdim else tuple(each.squeeze(dim) for each in found)


_lower_positions("max", "lowest")
_lower_positions("min", "highest")


def live_mean(x: Padded, dims: tuple[int, ...], count: Extent | None = None) -> jax.Array:
    """The sum of the live elements over `dims`, kept, divided by `count` or by their number."""
    total = filled(x, 0, dims).data.sum(dims, keepdims=True)
    return quotient(total, cast(live_count(x, dims) if count is None else count, total.dtype))


def spread(statistic: jax.Array, x: Padded, dims: tuple[int, ...]) -> jax.Array:
    """A kept reduction of `x`, broadcast back over `dims`."""
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.sizes)]
    return broadcast(Padded(statistic, sizes), x.shape, x.sizes).data


def widened(x: Padded, dtype: jnp.dtype | None = None) -> Padded:
    return Padded(cast(x.data, computation_dtype(dtype or x.dtype)), x.sizes)


def _dropped(kept: jax.Array, dims: tuple[int, ...], keepdim: bool) -> jax.Array:
    return kept if keepdim else kept.squeeze(dims)


@lowers(aten.mean.default, aten.mean.dim, padding="unread", dims=reducing, combine="mean")
def mean(
    call: Call,
    x: Padded,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> jax.Array:
    dims = reduced_dims(x, dim)
    return _dropped(live_mean(widened(x, call.dtype), dims), dims, keepdim)


@lowers(aten.var_mean.correction, padding="unread", dims=reducing, combine="variance")
def var_mean(
    call: Call,
    x: Padded,
    dim: int | Sequence[int] | None = None,
    correction: Real | None = None,
    keepdim: bool = False,
) -> tuple[jax.Array, jax.Array]:
    x, dims = widened(x), reduced_dims(x, dim)
    centre = live_mean(x, dims)
    deviation = x.data - spread(centre, x, dims)
    squares = (deviation * deviation.conj()).real if is_complex(x.dtype) else deviation**2
    freedom = jnp.maximum(live_count(x, dims) - (1 if correction is None else correction), 0)
    variance = live_mean(Padded(squares, x.sizes), dims, freedom)
    return _dropped(variance, dims, keepdim), _dropped(centre, dims, keepdim)


@lowers(aten.var.correction, padding="unread", dims=reducing, combine="variance")
def var(call: Call, x: Padded, *dim: Any, **options: Any) -> jax.Array:
    return var_mean(call, x, *dim, **options)[0]


@lowers(aten.var.dim, padding="unread", dims=reducing, combine="variance")
def var_dim(
    call: Call,
    x: Padded,
    dim: int | Sequence[int] | None,
    unbiased: bool = True,
    keepdim: bool = False,
) -> jax.Array:
    return var(call, x, dim, correction=int(unbiased), keepdim=keepdim)


@lowers(aten.std.correction, padding="unread", dims=reducing, combine="variance")
def std(call: Call, x: Padded, *dim: object, **options: object) -> jax.Array:
    return root(var(call, x, *dim, **options), 2)


def root(x: jax.Array, degree: float) -> jax.Array:
    """At 0 the slope is infinite, and PyTorch's norms take the subgradient 0."""
    safe = jnp.where(x == 0, 1, x)
    root = jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree)
    return jnp.where(x == 0, 0 if degree > 0 else jnp.inf, root)


@lowers(
    aten.linalg_vector_norm.default,
    padding="unread",
    dims=reducing,
    combine=lambda op: "norm" if op.ord >= 0 else None,
)
def vector_norm(
    call: Call,
    x: Padded,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> jax.Array:
    dims = reduced_dims(x, dim)
    data = x.data if is_complex(x.dtype) else widened(x, call.dtype).data
    if ord == 2:
        # With no `abs`, which would lose the curvature along a component that is 0.
        data = filled(Padded(data, x.sizes), 0, dims).data
        squares = (data * data.conj()).real if is_complex(x.dtype) else data * data
        return root(squares.sum(dims, keepdims=keepdim), 2)
    magnitudes = Padded(jnp.where(data == 0, 0, jnp.abs(data)), x.sizes)
    magnitudes = filled(magnitudes, jnp.inf if ord < 0 else 0, dims)
    data = with_elements(call, magnitudes, dims) if ord < 0 or math.isinf(ord) else magnitudes.data
    if math.isinf(ord):
        # Eager's gradient is the sign, which is 0 at a NaN.
        data, counted = jnp.where(data != data, jnp.nan, data), live_mask(Padded(data, x.sizes))
        return _dropped(extreme("max" if ord > 0 else "min", data, counted, dims), dims, keepdim)
    if ord in (0, 1):
        return (data if ord else data != 0).sum(dims, keepdims=keepdim)
    return root((data**ord).sum(dims, keepdims=keepdim), ord)


@lowers(aten.logsumexp.default, padding="unread", dims=reducing, combine="logsumexp")
def logsumexp(
    call: Call, x: Padded, dim: int | Sequence[int] | None, keepdim: bool = False
) -> jax.Array:
    data = filled(widened(x, call.dtype), -jnp.inf).data
    return jax.nn.logsumexp(data, reduced_dims(x, dim), keepdims=keepdim)


@lowers(aten._softmax.default, padding="lowest", dims=along, work=4 * PASS)
def softmax(call: Call, x: Padded, dim: int, half_to_float: bool = False) -> jax.Array:
    return jax.nn.softmax(widened(x).data, reduced_dims(x, dim))


@lowers(aten._safe_softmax.default, padding="lowest", dims=along, work=4 * PASS)
def safe_softmax(call: Call, x: Padded, dim: int, dtype: torch.dtype | None = None) -> jax.Array:
    """Attention's softmax: a row that is masked throughout gives zeros, not NaN."""
    data, dims = widened(x, call.dtype).data, reduced_dims(x, dim)
    peak = lax.stop_gradient(data).max(dims, keepdims=True, initial=jnp.finfo(data.dtype).min)
    weights = jnp.exp(data - peak)
    total = weights.sum(dims, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


@lowers(aten._log_softmax.default, padding="lowest", dims=along, work=4 * PASS)
def log_softmax(call: Call, x: Padded, dim: int, half_to_float: bool = False) -> jax.Array:
    return jax.nn.log_softmax(widened(x).data, reduced_dims(x, dim))
