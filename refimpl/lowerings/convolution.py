"""Convolution. Zeros in a buffer's padding are just what the convolution's own padding holds."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.decomps.operands import per_dimension
from refimpl.kernels._half import accumulated
from refimpl.kernels._matmul.reference import PRECISIONS
from refimpl.lowerings._groups import join_groups, split_groups
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import computation_dtype
from refimpl.lowerings.facts import BATCHED, OpView
from refimpl.lowerings.precision import at_precision
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, is_static, resized, window

aten = torch.ops.aten

# Each place in the kernel costs `_patches` a slice.
_MOST_TAPS = 27
# Each input that reaches one output of a transposed convolution costs a copy of the result.
_MOST_OVERLAPS = 9


class _FilterAxis(NamedTuple):
    """How the filter moves along one spatial dimension, to fill a buffer of `outputs`."""

    stride: int
    padding: Extent
    dilation: int
    outputs: int


def _work(op: OpView) -> float:
    each = op.weight.numel() / max(op.weight.shape[0], 1)
    return (op.input if op.transposed else op.result).numel() * each


@lowers(aten.convolution.default, padding="zero", dims=BATCHED, work=_work)
def convolution(
    call: Call,
    x: Padded,
    weight: Padded,
    bias: Padded | None,
    stride: Sequence[int],
    padding: Sequence[Extent],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: Extent,
) -> jax.Array:
    if not all(map(is_static, [*stride, *dilation])):
        call.refuse("its stride and its dilation must be known when it is traced")
    settings = (per_dimension(each, x.ndim - 2) for each in (stride, padding, dilation))
    axes = [_FilterAxis(*each) for each in zip(*settings, call.shape[2:], strict=True)]
    dtype = computation_dtype(call.dtype)
    if 0 in (*x.shape, *weight.shape, *call.shape):
        y = jnp.zeros(call.shape, dtype)
    else:
        capacity = _capacity_for_groups(call, x, weight, groups, transposed)
        images = split_groups(x, 1, groups, capacity).data
        filters = split_groups(weight, 0, groups, capacity)
        if transposed:
            filters = Padded(filters.data.swapaxes(1, 2), _swapped(filters.sizes))
        depth = min(images.shape[2], filters.shape[2])
        y = at_precision(
            partial(_convolve, axes=axes, transposed=transposed, groups=capacity),
            "conv",
            call.options.flags,
            call.dtype,
            images[:, :, :depth].reshape(x.shape[0], -1, *x.shape[2:]).astype(call.dtype),
            filters.data[:, :, :depth].reshape(-1, depth, *weight.shape[2:]).astype(call.dtype),
        )
        y = y.reshape(y.shape[0], capacity, filters.shape[1], *y.shape[2:])
        grouped = Padded(y, (y.shape[0], *filters.sizes[:2], *y.shape[3:]))
        y = join_groups(grouped, 1, call.shape[1], call.sizes[1]).data
    if bias is None:
        return y
    return y + resized(bias.data, [y.shape[1]]).astype(dtype).reshape(-1, *[1] * len(axes))


def _swapped(sizes: Sequence[Extent]) -> list[Extent]:
    return [sizes[0], sizes[2], sizes[1], *sizes[3:]]


def _capacity_for_groups(
    call: Call, x: Padded, weight: Padded, groups: Extent, transposed: bool
) -> int:
    if is_static(groups):
        return groups
    channels = call.shape[1] if transposed else x.shape[1]
    capacity = min(channels // weight.shape[1], x.shape[1], weight.shape[0])
    if not is_static(weight.sizes[1]) or not capacity:
        call.refuse("the number of groups and their width can't both be run-time sizes")
    for operand, dim in ((x, 1), (weight, 0)):
        each, fits = operand.sizes[dim] // jnp.maximum(groups, 1), operand.shape[dim] // capacity
        call.check(each <= fits, "a group of {0} channels exceeds its capacity of {1}", each, fits)
    return capacity


def _convolve(
    images: jax.Array,
    filters: jax.Array,
    axes: Sequence[_FilterAxis],
    transposed: bool,
    groups: int,
    precision: str,
) -> jax.Array:
    """Takes and gives PyTorch's layouts, but computes with the channels last."""
    spatial = range(2, images.ndim)
    edges = []
    for dim, axis in zip(spatial, axes, strict=True):
        size, span = images.shape[dim], axis.dilation * (filters.shape[dim] - 1) + 1
        known = axis.padding if is_static(axis.padding) else 0
        if transposed:
            before, spread = span - 1 - known, (size - 1) * axis.stride + 1
            outputs = axis.outputs if is_static(axis.padding) else spread + span - 1
            edges.append((before, outputs + span - 1 - spread - before))
        else:
            read = (axis.outputs - 1) * axis.stride + span
            if not is_static(axis.padding):
                images, size = _delayed(images, dim, axis.padding, read), read
            edges.append((known, max(read - size - known, 0)))

    def directly(images: jax.Array, filters: jax.Array) -> jax.Array:
        letters, strides = "DHW"[-len(axes) :], [axis.stride for axis in axes]
        convolve = partial(
            lax.conv_general_dilated,
            window_strides=[1] * len(axes) if transposed else strides,
            padding=edges,
            lhs_dilation=strides if transposed else None,
            rhs_dilation=[axis.dilation for axis in axes],
            dimension_numbers=(f"N{letters}C", f"{letters}IO", f"N{letters}C"),
            feature_group_count=groups,
            precision=PRECISIONS[precision],
        )
        filters = (jnp.flip(filters, spatial) if transposed else filters).transpose(*spatial, 1, 0)
        return accumulated(convolve, images, filters, widen_on_cpu=True)

    def by_patches(images: jax.Array, filters: jax.Array) -> jax.Array:
        patches = _patches(jnp.pad(images, [(0, 0), *edges, (0, 0)]), filters.shape[2:], axes)
        multiply = partial(jnp.einsum, "...k,nk->...n", precision=PRECISIONS[precision])
        return accumulated(multiply, patches, filters.reshape(len(filters), -1), widen_on_cpu=True)

    def by_overlaps(images: jax.Array, filters: jax.Array) -> jax.Array:
        multiply = partial(jnp.tensordot, axes=1, precision=PRECISIONS[precision])
        spread = accumulated(multiply, images, jnp.moveaxis(filters, 0, -1), widen_on_cpu=True)
        for dim, (axis, (before, after)) in enumerate(zip(axes, edges, strict=True), 1):
            spread = _overlapped(spread, dim, len(axes) + 1, axis.stride, before, after)
        return spread

    images = jnp.moveaxis(images, 1, -1)
    taps = math.prod(filters.shape[2:])
    pixels = len(images) * math.prod(axis.outputs for axis in axes)
    overlaps = math.prod(-(-k // x.stride) for k, x in zip(filters.shape[2:], axes, strict=True))
    is_plain = groups == 1 and all(axis.dilation == 1 for axis in axes)
    # XLA's CPU gradient of a transposed convolution takes 15 to 50 times as long as torch's.
    if transposed and is_plain and overlaps <= _MOST_OVERLAPS:
        y = lax.platform_dependent(images, filters, cpu=by_overlaps, default=directly)
    # XLA's CPU convolution rearranges the filters on each call. A matmul reads them where they are
    # but rearranges the patches, which is less to move when there are fewer pixels than filters.
    elif transposed or groups > 1 or taps > _MOST_TAPS or (taps > 1 and pixels > len(filters)):
        y = directly(images, filters)
    elif taps == 1:
        y = by_patches(images, filters)
    else:
        y = lax.platform_dependent(images, filters, cpu=by_patches, default=directly)
    y = jnp.moveaxis(y, -1, 1)
    for dim, axis in zip(spatial, axes, strict=True):
        if transposed and not is_static(axis.padding):
            y = window(y, dim, axis.padding, axis.outputs)
    return y


def _patches(images: jax.Array, kernel: Sequence[int], axes: Sequence[_FilterAxis]) -> jax.Array:
    """For each output pixel, a last dimension of what it reads, in the order of a filter."""
    taps = []
    for place in itertools.product(*map(range, kernel)):
        tap = images
        for dim, (offset, axis) in enumerate(zip(place, axes, strict=True), 1):
            start, reach = offset * axis.dilation, (axis.outputs - 1) * axis.stride + 1
            tap = lax.slice_in_dim(tap, start, start + reach, axis.stride, dim)
        taps.append(tap)
    return jnp.stack(taps, -1).reshape(*taps[0].shape[:-1], -1)


def _overlapped(
    spread: jax.Array, dim: int, taps: int, stride: int, before: int, after: int
) -> jax.Array:
    """Adds up what each input along `dim` gives to the outputs that it reaches, along `taps`."""
    spread = jnp.moveaxis(spread, taps, dim + 1)
    inputs, span = spread.shape[dim : dim + 2]
    reach = -(-span // stride)

    def padded(x: jax.Array, at: int, low: int, high: int) -> jax.Array:
        edges = [(low, high, 0) if each == at else (0, 0, 0) for each in range(x.ndim)]
        return lax.pad(x, jnp.zeros((), x.dtype), edges)

    parts = jnp.split(padded(spread, dim + 1, 0, reach * stride - span), reach, dim + 1)
    summed = reduce(jnp.add, (padded(x, dim, i, reach - 1 - i) for i, x in enumerate(parts)))
    whole = lax.collapse(summed, dim, dim + 2)
    spare = whole.shape[dim] - (inputs - 1) * stride - span
    return padded(whole, dim, before - span + 1, after - span + 1 - spare)


def _delayed(data: jax.Array, dim: int, zeros: Extent, length: int) -> jax.Array:
    """`length` entries along `dim`: a run-time number of zeros, and then `data`."""
    before = [(length if each == dim else 0, 0) for each in range(data.ndim)]
    return window(jnp.pad(data, before), dim, jnp.maximum(length - zeros, 0), length)
