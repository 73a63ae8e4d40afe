"""Searches in sorted sequences, and membership."""

import math
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import (
    Number,
    along,
    check_same_shape,
    check_values,
    extend,
    is_inexact,
    merge,
)
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten
_MOST_HALVINGS = 40


def _check_search(
    boundaries: Tensor, x: Tensor | Number, right: bool, side: str | None, sorter: Tensor | None
) -> None:
    check(side in (None, "right") or (side == "left" and not right), "searchsorted: a bad side")
    check(boundaries.ndim >= 1, "searchsorted: the boundaries are a scalar")
    if boundaries.ndim > 1:
        batch = x.shape[:-1] if isinstance(x, Tensor) else ()
        check_same_shape(boundaries.shape[:-1], batch, "searchsorted: the batches differ")
    if sorter is not None:
        check_same_shape(sorter.shape, boundaries.shape, "searchsorted: sorter has the wrong shape")


@shape_rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted_shape(
    boundaries: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    _check_search(boundaries, x, right, side, sorter)
    shape = x.shape if isinstance(x, Tensor) else ()
    return boundaries.new_empty(shape, dtype=torch.int32 if out_int32 else torch.int64)


@transcribes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    boundaries: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Halves as often as the largest possible length needs, so it never asks for the real one."""
    _check_search(boundaries, x, right, side, sorter)
    dtype, length = torch.result_type(boundaries, x), boundaries.shape[-1]
    x = x if isinstance(x, Tensor) else boundaries.new_full((), x, dtype=dtype)
    values = (merge(x) if boundaries.ndim == 1 else x).to(dtype)
    if sorter is not None:
        check_values((sorter >= 0) & (sorter < length), "searchsorted: sorter is out of range")
        boundaries = boundaries.gather(-1, sorter)
    # A search that has ended past the last boundary still reads one.
    boundaries = extend(boundaries.to(dtype), -1, 0, after=1)
    halvings = next((n for n in range(_MOST_HALVINGS) if known(length < 2**n)), _MOST_HALVINGS)
    check(length < 2**halvings, "searchsorted: there are too many boundaries")
    low = values.new_zeros(values.shape, dtype=torch.int64)
    high = low + length
    for _ in range(halvings):
        middle = torch.div(low + high, 2, rounding_mode="floor")
        probe = boundaries.gather(-1, middle)
        go_left = probe > values if right or side == "right" else probe >= values
        low = torch.where(go_left, low, torch.minimum(middle + 1, high))
        high = torch.where(go_left, middle, high)
    return low.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


@transcribes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Tensor | float, boundaries: Tensor, **options: bool) -> Tensor:
    check(boundaries.ndim == 1, "bucketize: the boundaries must be a vector")
    return aten.searchsorted(boundaries, x, **options)


@transcribes(aten.isin)
def isin(
    x: Any, candidates: Tensor | Number, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Compares all pairs only where one side is known to be small. Eager asks about both sizes."""
    if not isinstance(candidates, Tensor):
        found = x == candidates
    elif not isinstance(x, Tensor):
        found = (candidates == x).any()
    elif known(candidates.numel() <= 32) or known(x.numel() <= 32):
        found = (x.unsqueeze(-1) == along(merge(candidates), -1, x.ndim + 1)).any(-1)
    else:
        ordered = merge(candidates).sort().values
        # NaN would mislead the binary search.
        searched = (
            torch.where(ordered.isnan(), math.inf, ordered) if is_inexact(ordered) else ordered
        )
        position = aten.searchsorted(searched, x)
        nearest = aten.index(extend(ordered, 0, 0, after=1), [position])
        found = (position < ordered.shape[0]) & (nearest == x)
    return ~found if invert else found
