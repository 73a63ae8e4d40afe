"""Covariance and histograms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.checks import assume, check
from refimpl.decomps.operands import (
    along,
    as_tensor,
    check_same_shape,
    check_values,
    extend,
    merge,
    to_float,
)
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


def _covariance(
    x: Tensor, correction: int, fweights: Tensor | None, aweights: Tensor | None
) -> Tensor:
    check(x.ndim <= 2, "cov: expected at most 2 dimensions")
    x = to_float(torch.atleast_2d(x))
    count = x.shape[1]
    weights = x.new_ones(count, dtype=x.dtype.to_real())
    for given in (fweights, aweights):
        if given is not None:
            check(given.numel() == count, "cov: expected one weight for each observation")
            check_values(given >= 0, "cov: a weight is negative")
            weights = weights * merge(given)
    total = weights.sum()
    if fweights is not None or aweights is not None:
        check_values(total != 0, "cov: the weights add up to zero")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    return centred @ (centred * weights).t().conj() / (total - lost).clamp(min=0)


def _squeezed(matrix: Tensor) -> Tensor:
    several = assume(matrix.shape[0] != 1, "the covariance of a single variable is a scalar")
    return matrix if several else matrix.reshape(())


@transcribes(aten.cov)
def cov(
    x: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Clamps the degrees of freedom, where eager branches on them."""
    return _squeezed(_covariance(x, correction, fweights, aweights))


@transcribes(aten.corrcoef)
def corrcoef(x: Tensor) -> Tensor:
    if x.is_complex():
        return NotImplemented
    covariance = _covariance(x, 1, None, None)
    deviation = covariance.diagonal().sqrt()
    return _squeezed((covariance / deviation.unsqueeze(1) / deviation).clamp(-1, 1))


def _outer_edges(values: Tensor, given: Sequence[float] | None, margin: float) -> Sequence[Tensor]:
    """The given range, or that of the values. A range of one point is widened by `margin`."""
    if given is not None:
        low, high = (as_tensor(edge, values) for edge in given)
    else:
        empty = as_tensor(values.shape[0], values, torch.int64) == 0
        low = torch.where(empty, 0, extend(values, 0, math.inf, after=1).amin())
        high = torch.where(empty, int(margin < 1), extend(values, 0, -math.inf, after=1).amax())
    check_values(low.isfinite() & high.isfinite() & (low <= high), "histogram: a bad range")
    return torch.where(low == high, low - margin, low), torch.where(
        low == high, high + margin, high
    )


@transcribes(aten.histc)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    check(bins > 0, "histc: expected at least one bin")
    values = merge(x.detach())
    low, high = _outer_edges(values, None if min == max else (min, max), 1)
    inside = (values >= low) & (values <= high)
    slot = torch.where(inside, (values - low) * bins / (high - low), 0).int().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, slot.long(), inside.to(x.dtype))


def _even_edges(values: Tensor, bins: int, given: Sequence[float] | None) -> Tensor:
    check(bins > 0, "histogram: expected at least one bin")
    low, high = _outer_edges(values, given, 0.5)
    return torch.linspace(low, high, bins + 1, dtype=values.dtype)


@transcribes(aten._histogramdd_bin_edges)
def histogram_edges(
    x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: object
) -> list[Tensor]:
    check(x.shape[-1] == len(bins), "histogramdd: expected bins for each coordinate")
    return [
        _even_edges(merge(x.select(-1, i)), count, range and range[2 * i : 2 * i + 2])
        for i, count in enumerate(bins)
    ]


@transcribes(aten._histogramdd_from_bin_tensors)
def histogram_from_edges(
    x: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    check(x.shape[-1] == len(bins), "histogramdd: expected bins for each coordinate")
    if weight is not None:
        check_same_shape(weight.shape, x.shape[:-1], "histogram: expected a weight for each point")
    amounts = merge(x.new_ones(x.shape[:-1]) if weight is None else weight)
    slots: list[Tensor | None] = []
    for i, edges in enumerate(bins):
        check(edges.shape[0] >= 2, "histogram: expected at least one bin")
        values = merge(x.select(-1, i))
        amounts = torch.where((values >= edges[0]) & (values <= edges[-1]), amounts, 0)
        slots.append((torch.bucketize(values, edges, right=True) - 1).clamp(0, edges.shape[0] - 2))
    counts = x.new_zeros([edges.shape[0] - 1 for edges in bins]).index_put(slots, amounts, True)
    if density:
        widths = [along(edges.diff(), dim, len(bins)) for dim, edges in enumerate(bins)]
        counts = counts / counts.sum() / math.prod(widths)
    return counts


@transcribes(aten._histogramdd_from_bin_cts)
def histogram_from_counts(
    x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **options: Any
) -> Tensor:
    return histogram_from_edges(x, histogram_edges(x, bins, range=range), **options)


@transcribes(aten.histogram)
def histogram(
    x: Tensor,
    bins: Any = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    if weight is not None:
        check_same_shape(weight.shape, x.shape, "histogram: expected a weight for each value")
        weight = merge(weight)
    edges = bins.clone() if isinstance(bins, Tensor) else _even_edges(merge(x), bins, range)
    return histogram_from_edges(
        merge(x).unsqueeze(1), [edges], weight=weight, density=density
    ), edges
