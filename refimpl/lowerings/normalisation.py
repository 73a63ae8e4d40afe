"""Layer, group and batch normalisation, with statistics over the live elements alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl import kernels
from refimpl.kernels._dispatch import supports
from refimpl.lowerings._groups import join_groups, split_groups
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype
from refimpl.lowerings.facts import BATCHED, PASS, mixing_last
from refimpl.lowerings.reductions import live_mean, spread, widened
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, Real, broadcast, filled, live_count, padded_dims, resized

aten = torch.ops.aten
Parameter = Padded | None
Arrays = tuple[jax.Array, ...]


def _standardised(
    x: Padded, dims: tuple[int, ...], eps: Real
) -> tuple[Padded, jax.Array, jax.Array]:
    """`x` with mean 0 and variance 1 over `dims`; and the mean and the variance that it had."""
    x = widened(x)
    mean = live_mean(x, dims)
    centred = x.data - spread(mean, x, dims)
    variance = live_mean(Padded(centred * centred, x.sizes), dims)
    y = centred * spread(_inverse_std(variance, eps), x, dims)
    return Padded(y, x.sizes), mean, variance


def _inverse_std(variance: jax.Array, eps: Real) -> jax.Array:
    return lax.rsqrt(variance + cast(eps, variance.dtype))


def _scaled(x: Padded, weight: Parameter, bias: Parameter, later_dims: int = 0) -> jax.Array:
    def across(parameter: Padded) -> jax.Array:
        ones = (1,) * later_dims
        data = parameter.data.astype(x.dtype).reshape(parameter.shape + ones)
        return broadcast(Padded(data, parameter.sizes + ones), x.shape, x.sizes).data

    y = x.data if weight is None else x.data * across(weight)
    return y if bias is None else y + across(bias)


@lowers(
    aten.native_layer_norm.default,
    padding="carried",
    dims=lambda op: mixing_last(len(op.normalized_shape)),
    work=4 * PASS,
)
def layer_norm(
    call: Call, x: Padded, shape: Sequence[Extent], weight: Parameter, bias: Parameter, eps: Real
) -> Arrays:
    y, mean, variance = _standardised(x, tuple(range(x.ndim - len(shape), x.ndim)), eps)
    return _scaled(y, weight, bias), *lax.stop_gradient((mean, _inverse_std(variance, eps)))


@lowers(aten.native_group_norm.default, padding="carried", dims=BATCHED, work=4 * PASS)
def group_norm(call: Call, x: Padded, weight: Parameter, bias: Parameter, *settings: Any) -> Arrays:
    """Of the three norms, only this one's statistics have a gradient in eager."""
    *_sizes, groups, eps = settings
    grouped = split_groups(x, 1, groups, call.result(1).shape[1])
    dims = tuple(range(2, grouped.ndim))
    y, mean, variance = _standardised(grouped, dims, eps)
    y = join_groups(y, 1, x.shape[1], x.sizes[1])
    statistics = mean.squeeze(dims), _inverse_std(variance, eps).squeeze(dims)
    return _scaled(y, weight, bias, x.ndim - 2), *statistics


def _per_channel(x: Padded, vector: Parameter) -> Any:
    return None if vector is None else resized(vector.data.ravel(), [x.shape[1]])


def _run_kernel(call: Call, x: Padded, eps: Real, *vectors: Parameter) -> Arrays:
    """The kernel takes one run-time size, on axis 0, so the first that there is goes there."""
    if not isinstance(eps, int | float):
        call.refuse("eps must be known when it is traced")
    rows, *others = [dim for dim in padded_dims(x) if dim != 1] or [0]
    weight, bias, mean, variance = (_per_channel(x, vector) for vector in vectors)
    y, mean, variance = kernels.batch_norm(
        filled(x, 0, others).data.swapaxes(0, rows),
        weight,
        bias,
        rows=x.sizes[rows] if rows in padded_dims(x) else None,
        eps=eps,
        axis=1,
        mean=mean,
        variance=variance,
        kernels=call.options.kernels if supports("batch_norm", x.dtype) else "xla",
    )
    y = filled(Padded(y.swapaxes(0, rows), x.sizes), 0, others).data
    return y, lax.stop_gradient(mean), lax.stop_gradient(variance)


@lowers(aten._native_batch_norm_legit_no_training.default, padding="carried", dims=BATCHED)
def batch_norm_inference(call: Call, x: Padded, *arguments: Any) -> Arrays:
    *vectors, _momentum, eps = arguments
    unused = (jnp.zeros(call.result(index).shape) for index in (1, 2))
    return _run_kernel(call, x, eps, *vectors)[0], *unused


@lowers(aten._native_batch_norm_legit_functional.default, padding="carried", work=4 * PASS)
def batch_norm(
    call: Call,
    x: Padded,
    weight: Parameter,
    bias: Parameter,
    running_mean: Padded,
    running_var: Padded,
    training: bool,
    momentum: Any,
    eps: Real,
) -> Arrays:
    """Gives y, the batch's mean and inverse deviation, and the new running statistics."""
    running = running_mean, running_var
    if not training:
        results = batch_norm_inference(call, x, weight, bias, *running, momentum, eps)
        return *results, running_mean.data, running_var.data
    dims = (0, *range(2, x.ndim))
    if len(set(dims).intersection(padded_dims(x))) <= 1:
        y, mean, variance = _run_kernel(call, x, eps, weight, bias, None, None)
    else:
        standard, mean, variance = _standardised(x, dims, eps)
        y = _scaled(standard, weight, bias, x.ndim - 2)
        mean, variance = lax.stop_gradient((mean.ravel(), variance.ravel()))
    dtype = computation_dtype(x.dtype)
    count, momentum = cast(live_count(x, dims), dtype), cast(momentum, dtype)
    updated = (
        momentum * new + (1 - momentum) * _per_channel(x, old).astype(dtype)
        for new, old in zip((mean, variance * count / (count - 1)), running, strict=True)
    )
    return y, mean, _inverse_std(variance, eps), *updated


@lowers(aten._native_batch_norm_legit.no_stats, padding="carried", work=4 * PASS)
def batch_norm_without_statistics(
    call: Call, x: Padded, weight: Parameter, bias: Parameter, *settings: Any
) -> Arrays:
    unused = Padded(jnp.zeros(x.shape[1]))
    return batch_norm(call, x, weight, bias, unused, unused, *settings)[:3]
