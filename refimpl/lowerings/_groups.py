"""Splits a dimension of channels into groups, and joins it again. Either count may be run-time."""

import jax.numpy as jnp

from refimpl.padded import Extent, Padded, filled, is_static, reshaped


def split_groups(x: Padded, dim: int, groups: Extent, capacity: int) -> Padded:
    """Makes `dim` two: the group, with `capacity` for that many, and the channel within it."""
    each = x.sizes[dim] // (groups if is_static(groups) else jnp.maximum(groups, 1))
    shape = (*x.shape[:dim], capacity, x.shape[dim] // max(capacity, 1), *x.shape[dim + 1 :])
    sizes = (*x.sizes[:dim], groups, each, *x.sizes[dim + 1 :])
    if is_static(each):
        return Padded(x.data.reshape(shape), sizes)
    return filled(Padded(reshaped(x, shape, sizes), sizes), 0, [dim, dim + 1])


def join_groups(x: Padded, dim: int, capacity: int, channels: Extent) -> Padded:
    """Makes `dim` and the next one dimension of `channels`, with `capacity` for that many."""
    shape = (*x.shape[:dim], capacity, *x.shape[dim + 2 :])
    sizes = (*x.sizes[:dim], channels, *x.sizes[dim + 2 :])
    if all(map(is_static, (*x.sizes[dim : dim + 2], channels))):
        return Padded(x.data.reshape(shape), sizes)
    return filled(Padded(reshaped(x, shape, sizes), sizes), 0, [dim])
