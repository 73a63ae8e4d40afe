"""Diagonals and triangles, as masks that compare a row's number with a column's."""

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import Size, extend, merge, positions, wrap_dim
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


def diagonal_numbers(rows: Size, columns: Size, device: torch.device | None) -> Tensor:
    """Which diagonal each element of a matrix is on: 0 is the main one, and 1 lies above it."""
    return torch.arange(columns, device=device) - torch.arange(rows, device=device).unsqueeze(1)


def _numbers_of(x: Tensor) -> Tensor:
    check(x.ndim >= 2, "tril, triu: expected at least 2 dimensions")
    return diagonal_numbers(x.shape[-2], x.shape[-1], x.device)


@transcribes(aten.tril)
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return torch.where(_numbers_of(x) <= diagonal, x, x.new_zeros(()))


@transcribes(aten.triu)
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return torch.where(_numbers_of(x) >= diagonal, x, x.new_zeros(()))


@transcribes(aten.eye)
def eye(
    n: Size,
    m: Size | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    m = n if m is None else m
    check((n >= 0) & (m >= 0), "eye: a size is negative")
    return (diagonal_numbers(n, m, device) == 0).to(dtype or torch.get_default_dtype())


def _lower_count(rows: Size, columns: Size, offset: Size) -> Size:
    """The elements on or below a diagonal: a triangle, less the corners outside the matrix."""

    def triangle(side: Size) -> Size:
        side = torch.sym_max(side, 0)
        return side * (side + 1) // 2

    corners = triangle(offset) + triangle(rows + offset - columns) - triangle(offset - columns)
    return triangle(rows + offset) - corners


def _pairs(mask: Tensor, count: Size, dtype: torch.dtype | None) -> Tensor:
    check(count >= 0, "tril_indices, triu_indices: a size is negative")
    return aten.nonzero_static(mask, size=count).t().to(dtype or torch.int64).contiguous()


@transcribes(aten.tril_indices)
def tril_indices(
    row: Size,
    col: Size,
    offset: Size = 0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    """Counts by a formula with no cases, so it never asks where the diagonal leaves the matrix."""
    mask = diagonal_numbers(row, col, device) <= offset
    return _pairs(mask, _lower_count(row, col, offset), dtype)


@transcribes(aten.triu_indices)
def triu_indices(
    row: Size,
    col: Size,
    offset: Size = 0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    mask = diagonal_numbers(row, col, device) >= offset
    return _pairs(mask, _lower_count(col, row, -offset), dtype)


@transcribes(aten.diag_embed)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    dims = [wrap_dim(dim, x.ndim + 1) for dim in (dim1, dim2)]
    check(dims[0] != dims[1], "diag_embed: the two dimensions must differ")
    size = x.shape[-1] + abs(offset)
    by_column = extend(x, -1, 0, max(offset, 0), max(-offset, 0)).unsqueeze(-2)
    on_diagonal = diagonal_numbers(size, size, x.device) == offset
    return torch.where(on_diagonal, by_column, x.new_zeros(())).movedim([-2, -1], dims).contiguous()


@transcribes(aten.diag)
def diag(x: Tensor, diagonal: int = 0) -> Tensor:
    check(x.ndim in (1, 2), "diag: expected a vector or a matrix")
    return aten.diag_embed(x, diagonal) if x.ndim == 1 else x.diagonal(diagonal).clone()


@transcribes(aten.diagflat)
def diagflat(x: Tensor, offset: int = 0) -> Tensor:
    return aten.diag_embed(merge(x), offset)


@transcribes(aten.linalg_vander)
def vander(x: Tensor, *, N: Size | None = None) -> Tensor:
    x = torch.atleast_1d(x)
    columns = x.shape[-1] if N is None else N
    check(columns > 1, "vander: expected more than one column")
    return x.unsqueeze(-1) ** positions(columns, x)


@transcribes(aten.vander)
def vander_of_vector(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    check(x.ndim == 1, "vander: expected a vector")
    powers = positions(x.shape[0] if N is None else N, x)
    return x.unsqueeze(1) ** (powers if increasing else powers.flip(0))
