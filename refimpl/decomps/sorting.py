"""`sort` and `topk` stay in the graph. Order statistics are built on a stable sort."""

import math
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Op, OpOverloadPacket
from refimpl.decomps.checks import check
from refimpl.decomps.operands import (
    Size,
    check_values,
    extend,
    merge,
    positions,
    size_at,
    with_size,
    wrap_dim,
)
from refimpl.decomps.reductions import check_reducible
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten
Pair = tuple[Tensor, Tensor]


@shape_rule(aten.topk.default)
def topk_shape(
    x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Pair:
    check(k >= 0, "topk: k is negative")
    check(k <= size_at(x, dim), "topk: k is larger than the dimension")
    shape = with_size(x.shape, dim, k) if x.ndim else []
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _same(first: Tensor, second: Tensor) -> Tensor:
    """Equality as a sort sees it, where NaN equals NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def _run_numbers(ordered: Tensor, dim: int) -> Tensor:
    """Numbers the runs of equal values along `dim`, from zero."""
    previous = (positions(ordered.shape[dim], ordered) - 1).clamp(min=0)
    return (~_same(ordered, ordered.index_select(dim, previous))).cumsum(dim)


@transcribes(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Pair:
    """Core ATen's sort promises no order among ties, so a second one orders them by position."""
    values, indices = aten.sort.default(x, dim, descending)
    if not stable or x.ndim == 0:
        return values, indices
    keys = _run_numbers(values, dim) * x.shape[dim] + indices
    indices = indices.gather(dim, aten.sort.default(keys, dim)[1])
    return x.gather(dim, indices), indices


def _order_statistic(name: str, x: Tensor, dim: int, keepdim: bool, choose: Any) -> Pair:
    """`choose` maps rows that are sorted along the last dimension to a position in each."""
    dim = wrap_dim(dim, x.ndim)
    check_reducible(name, x, dim)
    rows = torch.atleast_1d(x).movedim(dim, -1)
    ordered, order = rows.sort(stable=True, dim=-1)
    position = choose(ordered).expand([*rows.shape[:-1], 1])
    values, indices = (each.gather(-1, position).movedim(-1, dim) for each in (ordered, order))
    if keepdim and x.ndim:
        return values, indices
    return values.squeeze(dim), indices.squeeze(dim)


def _count_numbers(ordered: Tensor) -> Tensor:
    return (~ordered.isnan()).sum(-1, keepdim=True)


def _middle_of_numbers(ordered: Tensor) -> Tensor:
    return (_count_numbers(ordered) - 1).clamp(min=0) // 2


def _middle_or_nan(ordered: Tensor) -> Tensor:
    numbers = _count_numbers(ordered)
    return torch.where(numbers < ordered.shape[-1], numbers, (numbers - 1) // 2)


def _end_of_longest_run(ordered: Tensor) -> Tensor:
    runs = _run_numbers(ordered, -1)
    lengths = torch.zeros_like(runs).scatter_add(-1, runs, torch.ones_like(runs))
    return lengths.cumsum(-1).gather(-1, lengths.argmax(-1, keepdim=True)) - 1


@transcribes(aten.kthvalue)
def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> Pair:
    check(k >= 1, "kthvalue: k must be at least 1")
    check(k <= size_at(x, dim), "kthvalue: k is larger than the dimension")
    position = x.new_full([1], k - 1, dtype=torch.int64)
    return _order_statistic("kthvalue", x, dim, keepdim, lambda _: position)


@transcribes(aten.mode)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    return _order_statistic("mode", x, dim, keepdim, _end_of_longest_run)


def _register_median(op: OpOverloadPacket, middle: Any) -> None:
    @transcribes(op.dim)
    def along_dimension(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
        return _order_statistic("median", x, dim, keepdim, middle)

    @transcribes(op.default)
    def of_all(x: Tensor) -> Tensor:
        """One more element, never chosen among others, is what an empty tensor's median reads."""
        flat = merge(x)
        if not x.is_floating_point():
            lowest = torch.iinfo(x.dtype).min if x.element_size() >= 4 else 0
            ordered = flat.sort().values
            position = _middle_of_numbers(ordered)
            return extend(ordered, 0, lowest, after=1).gather(0, position).squeeze(0)
        ordered = flat.detach().sort().values
        value = extend(ordered, 0, math.nan, after=1).gather(0, middle(ordered).clamp(min=0))
        # A maximum over the ties shares the gradient among them, as eager does.
        flat = extend(flat, 0, math.nan, after=1)
        return torch.where(_same(flat, value), flat, -math.inf).amax()


_register_median(aten.median, _middle_or_nan)
_register_median(aten.nanmedian, _middle_of_numbers)


def _register_quantile(op: Op, skips_nan: bool) -> None:
    @transcribes(op)
    def quantile(
        x: Tensor,
        q: Tensor | float,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Tensor:
        roundings = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
        check(
            interpolation in (*roundings, "linear", "midpoint"), "quantile: no such interpolation"
        )
        check(x.dtype in (torch.float32, torch.float64), "quantile: expected float32 or float64")
        check_reducible("quantile", x, None)
        q = q if isinstance(q, Tensor) else x.new_full((), q)
        check(q.ndim <= 1, "quantile: q must be a number or a vector")
        check_values((q >= 0) & (q <= 1), "quantile: q is outside [0, 1]")
        rows = merge(x) if dim is None or x.ndim == 0 else x.movedim(dim, -1)
        ordered = rows.sort().values
        numbers, last = _count_numbers(ordered), rows.shape[-1] - 1
        rank = merge(q) * (numbers - 1).clamp(min=0)
        if not skips_nan:
            rank = torch.where(numbers <= last, last, rank)
        result = ordered.gather(-1, roundings.get(interpolation, torch.floor)(rank).long())
        if interpolation not in roundings:
            weight = rank - rank.floor() if interpolation == "linear" else 0.5
            result = result.lerp(ordered.gather(-1, rank.ceil().long()), weight)
        shape = list(rows.shape[:-1])
        if keepdim and x.ndim:
            shape = [1] * x.ndim if dim is None else with_size(x.shape, dim, 1)
        return result.movedim(-1, 0).reshape([*q.shape, *shape])


_register_quantile(aten.quantile, skips_nan=False)
_register_quantile(aten.nanquantile, skips_nan=True)


def _with_integer_indices(values: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
    """Some releases of torch give the inverse and the counts the dtype of the values."""
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in indices)


@shape_rule(aten._unique2.default)
def unique_shape(x: Tensor, *options: bool) -> tuple[Tensor, ...]:
    return _with_integer_indices(*aten._unique2.default(x, *options))


@shape_rule(aten.unique_dim.default)
def unique_slices_shape(x: Tensor, dim: int, *options: bool) -> tuple[Tensor, ...]:
    """Torch's rule, which is right only for a dimension that is counted from the front."""
    return _with_integer_indices(*aten.unique_dim.default(x, wrap_dim(dim, x.ndim), *options))


@shape_rule(aten.unique_consecutive.default)
def unique_runs_shape(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> tuple[Tensor, ...]:
    dim = dim and wrap_dim(dim, x.ndim)
    return _with_integer_indices(*aten.unique_consecutive.default(x, inverse, counts, dim))


@shape_rule(aten.bincount.default)
def bincount_shape(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Some releases of torch give the result the dtype of `x`, whatever the weights."""
    shape = aten.bincount.default(x, weights, minlength).shape
    if weights is None:
        return x.new_empty(shape, dtype=torch.int64)
    return weights.new_empty(shape, dtype=None if weights.dtype == torch.float32 else torch.float64)
