"""Vector and matrix norms, and the distances that are built on them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import Dims, is_inexact, widen, wrap_dim, wrap_dims
from refimpl.decomps.reductions import DType, amax_or, check_reducible, root
from refimpl.decomps.registry import transcribes
from refimpl.decomps.triangles import triu_indices

aten = torch.ops.aten

_NEVER_BY_PRODUCT = 2


@transcribes(aten.linalg_vector_norm)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    """Checks for elements where the order needs some, and has no shortcut for a single one."""
    x = x.to(dtype or x.dtype)
    check(is_inexact(x), f"norm: expected floats or complex numbers, got {x.dtype}")
    dims = wrap_dims(dim, x.ndim)
    if ord < 0 or ord == math.inf:
        check_reducible(f"norm of order {ord}", x, dims)
    size = widen(x) if ord == 2 and not x.is_complex() else widen(x).abs()
    if ord == 0:
        result = (size != 0).sum(dims, keepdim)
    elif math.isinf(ord):
        result = size.amax(dims, keepdim) if ord > 0 else size.amin(dims, keepdim)
    elif ord == 1:
        result = size.sum(dims, keepdim)
    elif ord < 0:
        result = (size**ord).sum(dims, keepdim) ** (1 / ord)
    else:
        powers = root(size, 1 / ord) if ord < 1 else size**ord
        result = root(powers.sum(dims, keepdim), ord)
    return result.to(x.dtype.to_real())


@transcribes(aten.norm)
def norm(
    x: Tensor, p: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    return aten.linalg_vector_norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)


@transcribes(aten.linalg_matrix_norm)
def matrix_norm(
    x: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType = None,
) -> Tensor:
    check(x.ndim >= 2 and len(dim) == 2, "matrix_norm: expected two dimensions to reduce")
    check(ord in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf), f"matrix_norm: no order {ord}")
    dims = wrap_dims(dim, x.ndim)
    if ord == "fro":
        return aten.linalg_vector_norm(x, 2, dims, keepdim, dtype=dtype)
    matrices = x.to(dtype or x.dtype).movedim(dims, [-2, -1])
    if ord in ("nuc", 2, -2):
        sizes = torch.linalg.svdvals(matrices)
    else:
        sizes = matrices.abs().sum(-2 if ord in (1, -1) else -1)
    if isinstance(ord, str):
        result = sizes.sum(-1)
    else:
        result = amax_or(sizes, [-1], False, 0) if ord > 0 else sizes.amin(-1)
    return result.unsqueeze(min(dims)).unsqueeze(max(dims)) if keepdim else result


@transcribes(aten.linalg_norm)
def linalg_norm(
    x: Tensor,
    ord: float | str | None = None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
) -> Tensor:
    count = x.ndim if dim is None else len(dim)
    check(count in (1, 2) or (ord is None and dim is None), "norm: expected 1 or 2 dimensions")
    if isinstance(ord, str) or (ord is not None and count == 2):
        return matrix_norm(x, ord, dim or range(count), keepdim, dtype=dtype)
    return aten.linalg_vector_norm(x, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@transcribes(aten.renorm)
def renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    check(p > 0 and maxnorm >= 0, "renorm: p must be positive, and maxnorm not negative")
    check(x.ndim >= 2, "renorm: expected at least 2 dimensions")
    others = [d for d in range(x.ndim) if d != wrap_dim(dim, x.ndim)]
    length = aten.linalg_vector_norm(widen(x), p, others, True)
    return (x * torch.where(length > maxnorm, maxnorm / (length + 1e-7), 1)).to(x.dtype)


@transcribes(aten.cosine_similarity)
def cosine_similarity(first: Tensor, second: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = torch.result_type(first, second)
    first, second = (
        x / aten.linalg_vector_norm(x, 2, [dim], True).clamp(min=eps)
        for x in torch.broadcast_tensors(first.to(dtype), second.to(dtype))
    )
    return (first * second).sum(dim)


@transcribes(aten.dist)
def dist(first: Tensor, second: Tensor, p: float = 2) -> Tensor:
    return aten.linalg_vector_norm(first - second, p)


def _distance(difference: Tensor, p: float) -> Tensor:
    if p == math.inf:
        return amax_or(difference.abs(), [-1], False, 0)
    return aten.linalg_vector_norm(difference, p, [-1])


@transcribes(aten.cdist, aten._cdist_forward)
def cdist(first: Tensor, second: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    check(first.ndim >= 2 and second.ndim >= 2, "cdist: expected at least 2 dimensions")
    check(first.shape[-1] == second.shape[-1], "cdist: the points differ in width")
    check(p >= 0, "cdist: p can't be negative")
    if p == 2 and compute_mode != _NEVER_BY_PRODUCT:
        return aten._euclidean_dist(first, second)
    return _distance(first.unsqueeze(-2) - second.unsqueeze(-3), p)


@transcribes(aten._euclidean_dist)
def euclidean_dist(first: Tensor, second: Tensor) -> Tensor:
    """Subtracts, whatever the number of rows: eager's matmul above 25 rows only loses precision."""
    return _distance(first.unsqueeze(-2) - second.unsqueeze(-3), 2)


@transcribes(aten.pdist, aten._pdist_forward)
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    check(x.ndim == 2 and p >= 0, "pdist: expected a matrix, and p not negative")
    pairs = triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _distance(x.index_select(0, pairs[0]) - x.index_select(0, pairs[1]), p)
