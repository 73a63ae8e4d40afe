"""Finite differences and the trapezoid rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import along, to_float, wrap_dim, wrap_dims
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last, and all but the first. One length for both shows that they agree."""
    length = torch.sym_max(x.shape[dim] - 1, 0)
    return x.narrow(dim, 0, length), x.narrow(dim, x.shape[dim] - length, length)


@transcribes(aten.diff)
def diff(
    x: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    check(x.ndim >= 1 and n >= 0, "diff: expected a dimension, and an order that isn't negative")
    if n == 0:
        return x.clone()
    if prepend is not None or append is not None:
        x = torch.cat([each for each in (prepend, x, append) if each is not None], dim)
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after ^ before if x.dtype == torch.bool else after - before
    return x


def _trapezoids(y: Tensor, x: Tensor | None, dx: float, dim: int) -> Tensor:
    dim = wrap_dim(dim, y.ndim)
    before, after = _neighbours(y, dim)
    if x is None:
        return (before + after) * dx / 2
    if x.ndim == 1:
        check(x.shape[0] == y.shape[dim], "trapezoid: expected one x for each y")
        x = along(x, dim, y.ndim)
    x = x.reshape([*[1] * (y.ndim - x.ndim), *x.shape])
    return (before + after) * x.diff(dim=dim) / 2


@transcribes(aten.trapezoid, aten.trapz)
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """Has no shortcut for an empty dimension."""
    return _trapezoids(y, x, dx, dim).sum(wrap_dim(dim, y.ndim))


@transcribes(aten.cumulative_trapezoid)
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1
) -> Tensor:
    return _trapezoids(y, x, dx, dim).cumsum(wrap_dim(dim, y.ndim))


def _derivative(y: Tensor, spacing: Any, dim: int, edge_order: int) -> Tensor:
    """Differentiates the parabola through each three points, from their divided differences."""
    size = y.shape[dim]
    check(size > edge_order, "gradient: a dimension has too few points for edge_order")
    if isinstance(spacing, Tensor):
        check(spacing.ndim == 1, "gradient: the coordinates must be vectors")
        check(spacing.shape[0] == size, "gradient: expected one coordinate for each point")
        steps = along(spacing.diff(), dim, y.ndim)
    else:
        steps = along(y.new_full([size - 1], spacing), dim, y.ndim)
    slopes = y.diff(dim=dim) / steps
    left, right = _neighbours(steps, dim)
    bends = slopes.diff(dim=dim) / (left + right)
    inner = _neighbours(slopes, dim)[0] + bends * left
    first, last = slopes.narrow(dim, 0, 1), slopes.narrow(dim, -1, 1)
    if edge_order == 2:
        first = first - bends.narrow(dim, 0, 1) * steps.narrow(dim, 0, 1)
        last = last + bends.narrow(dim, -1, 1) * steps.narrow(dim, -1, 1)
    return torch.cat([first, inner, last], dim)


@transcribes(aten.gradient)
def gradient(
    y: Tensor,
    *,
    spacing: object = None,
    dim: Sequence[int] | int | None = None,
    edge_order: int = 1,
) -> list[Tensor]:
    check(edge_order in (1, 2), "gradient: edge_order must be 1 or 2")
    dims = wrap_dims(dim, y.ndim)
    if not isinstance(spacing, Sequence):
        spacing = [1 if spacing is None else spacing] * len(dims)
    check(len(spacing) == len(dims), "gradient: expected one spacing for each dimension")
    return [_derivative(to_float(y), *each, edge_order) for each in zip(spacing, dims, strict=True)]
