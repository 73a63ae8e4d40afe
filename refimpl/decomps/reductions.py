"""Reductions and scans. Those of core ATen stay in the graph, and the others become them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import (
    Dims,
    Size,
    check_nonempty,
    extend,
    is_inexact,
    to_float,
    widen,
    wrap_dim,
    wrap_dims,
)
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten
DType = torch.dtype | None


def _reduced(x: Tensor, dim: Dims, keepdim: bool, dtype: DType = None) -> Tensor:
    dims = wrap_dims(dim, x.ndim)
    shape = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims]
    return x.new_empty(shape, dtype=dtype)


def _accumulator(x: Tensor, dtype: DType) -> torch.dtype:
    return dtype or (x.dtype if is_inexact(x) else torch.int64)


def check_reducible(name: str, x: Tensor, dim: Dims) -> None:
    """For a reduction with no identity, which has no answer for no elements."""
    sizes = [x.shape[d] for d in wrap_dims(dim, x.ndim)]
    check_nonempty(sizes, f"{name}: the reduced dimension is empty")


@shape_rule(aten.sum.dim_IntList, aten.prod.default, aten.prod.dim_int)
def sum_shape(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    return _reduced(x, dim, keepdim, _accumulator(x, dtype))


@shape_rule(aten.mean.default, aten.mean.dim)
def mean_shape(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    result = _reduced(x, dim, keepdim, dtype)
    check(is_inexact(result), f"mean: expected floats or complex numbers, got {result.dtype}")
    return result


@shape_rule(aten.var.correction)
def var_shape(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    check(is_inexact(x), f"var: expected floats or complex numbers, got {x.dtype}")
    return _reduced(x, dim, keepdim, x.dtype.to_real())


@shape_rule(aten.amax.default, aten.amin.default)
def extreme_shape(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    check_reducible("max, min", x, dim)
    return _reduced(x, dim, keepdim)


@shape_rule(aten.argmax.default, aten.argmin.default)
def extreme_position_shape(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    check_reducible("argmax, argmin", x, dim)
    return _reduced(x, dim, keepdim, torch.int64)


@shape_rule(aten.max.dim, aten.min.dim)
def extreme_and_position_shape(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return extreme_shape(x, dim, keepdim), _reduced(x, dim, keepdim, torch.int64)


@shape_rule(aten.hash_tensor.default)
def hash_shape(x: Tensor, dim: Dims = None, *, keepdim: bool = False, mode: int = 0) -> Tensor:
    check_reducible("hash_tensor", x, dim)
    return _reduced(x, dim, keepdim, torch.uint64)


@shape_rule(aten.cumsum.default, aten.cumprod.default)
def scan_shape(x: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
    wrap_dim(dim, x.ndim)
    return x.new_empty(x.shape, dtype=_accumulator(x, dtype))


@shape_rule(aten.cummax.default, aten.cummin.default)
def running_extreme_shape(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    wrap_dim(dim, x.ndim)
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)


@transcribes(aten.max.default)
def max_of_all(x: Tensor) -> Tensor:
    return x.amax()


@transcribes(aten.min.default)
def min_of_all(x: Tensor) -> Tensor:
    return x.amin()


@transcribes(aten._is_all_true)
def is_all_true(x: Tensor) -> Tensor:
    return x.all()


@transcribes(aten._is_any_true)
def is_any_true(x: Tensor) -> Tensor:
    return x.any()


@transcribes(aten.aminmax)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@transcribes(aten.std.correction)
def std(x: Tensor, dim: Dims = None, **options: object) -> Tensor:
    return root(aten.var.correction(widen(x), dim, **options), 2).to(x.dtype.to_real())


@transcribes(aten.var_mean.correction)
def var_mean(x: Tensor, dim: Dims = None, **options: object) -> tuple[Tensor, Tensor]:
    mean = aten.mean.dim(x, dim, options.get("keepdim", False))
    return aten.var.correction(x, dim, **options), mean


@transcribes(aten.std_mean.correction)
def std_mean(x: Tensor, dim: Dims = None, **options: object) -> tuple[Tensor, Tensor]:
    return std(x, dim, **options), aten.mean.dim(x, dim, options.get("keepdim", False))


def root(x: Tensor, degree: float) -> Tensor:
    """A root whose gradient at zero is zero, as in eager's `std` and norms, and not infinite."""
    safe = torch.where(x == 0, 1, x)
    return torch.where(x == 0, 0, safe.sqrt() if degree == 2 else safe ** (1 / degree))


def amax_or(x: Tensor, dims: list[int], keepdim: bool, empty: float) -> Tensor:
    """`amax`, or `empty` where there are no elements. `empty` must be no more than any element."""
    for dim in dims:
        if not known(x.shape[dim] >= 1):
            x = extend(x, dim, empty, before=1)
    return x.amax(dims, keepdim)


@transcribes(aten.logsumexp)
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """Pads with -inf, so it never asks whether there is a maximum to subtract."""
    if x.is_complex():
        return NotImplemented
    x, dims = to_float(x), wrap_dims(dim, x.ndim)
    peak = amax_or(widen(x).detach(), dims, True, -math.inf)
    peak = torch.where(peak.isinf(), 0, peak)
    result = (x - peak).exp().sum(dims, True).log() + peak
    return (result if keepdim else result.squeeze(dims)).to(x.dtype)


@transcribes(aten.nanmean)
def nanmean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    check(is_inexact(x), f"nanmean: expected floats or complex numbers, got {x.dtype}")
    return aten.nansum(x, dim, keepdim, dtype=dtype) / (~x.isnan()).sum(
        wrap_dims(dim, x.ndim), keepdim
    )


@transcribes(aten.sum_to_size)
def sum_to_size(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Sums wherever the target is 1, without asking whether the input is 1 there too."""
    extra = x.ndim - len(shape)
    check(extra >= 0, "sum_to_size: the size has more dimensions than the tensor")
    dims = list(range(extra))
    for dim, size in enumerate(shape, extra):
        if known(size == 1):
            dims += [] if known(x.shape[dim] == 1) else [dim]
        else:
            check(size == x.shape[dim], "sum_to_size: the size doesn't expand to the tensor's")
    return x.sum(dims, keepdim=True).reshape(shape) if dims else x
