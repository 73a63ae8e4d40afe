"""Products of vectors and matrices beyond `matmul` and `einsum`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import assume, check
from refimpl.decomps.operands import check_nonempty, check_same_shape, is_inexact, merge
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


def _scale_and_add(bias: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """A beta of zero ignores the bias, even its NaNs."""
    bias = bias.expand(product.shape)
    if not is_inexact(product):
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


@transcribes(aten.addmv.default)
def addmv(
    bias: Tensor, matrix: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _scale_and_add(bias, torch.mv(matrix, vector), beta, alpha)


@transcribes(aten.addbmm.default)
def addbmm(
    bias: Tensor, first: Tensor, second: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _scale_and_add(bias, torch.bmm(first, second).sum(0, dtype=first.dtype), beta, alpha)


@transcribes(aten.bilinear)
def bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    check_same_shape(first.shape[:-1], second.shape[:-1], "bilinear: the two batches differ")
    widths = [first.shape[-1], second.shape[-1]]
    check_same_shape(widths, weight.shape[1:], "bilinear: the inputs don't match the weight")
    check_nonempty(widths, "bilinear: an input has no features")
    halfway = (first @ merge(weight.transpose(0, 1), 1)).reshape(
        [*first.shape[:-1], weight.shape[0], weight.shape[2]]
    )
    terms = halfway * second.unsqueeze(-2)
    result = terms.sum(-1, dtype=terms.dtype)
    return result if bias is None else result + bias


@transcribes(aten.linalg_cross)
def linalg_cross(first: Tensor, second: Tensor, *, dim: int = -1) -> Tensor:
    check(first.ndim == second.ndim, "cross: the inputs differ in rank")
    for x in (first, second):
        check(x.shape[dim] == 3, "cross: the vectors must have 3 components")
    return (first * second.roll(-1, dim) - first.roll(-1, dim) * second).roll(-1, dim)


@transcribes(aten.cross)
def cross(first: Tensor, second: Tensor, dim: int | None = None) -> Tensor:
    """With no `dim`, eager takes the first of size 3. A run-time size is assumed not to be it."""
    if dim is None:
        message = "cross with no dim would run along this dimension if its size were 3"
        dim = next((d for d, n in enumerate(first.shape) if not assume(n != 3, message)), None)
    if dim is None:
        raise RuntimeError("cross: no dimension has size 3")
    return linalg_cross(first, second, dim=dim)


@transcribes(aten.linalg_multi_dot)
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """Multiplies from the left where the cheapest order depends on a run-time size."""
    if all(isinstance(size, int) for x in tensors for size in x.shape):
        return NotImplemented
    check(len(tensors) >= 2, "multi_dot: expected at least 2 tensors")
    check(all(x.ndim == 2 for x in tensors[1:-1]), "multi_dot: the inner tensors must be matrices")
    return functools.reduce(torch.matmul, tensors)


@transcribes(aten.linalg_vecdot)
def vecdot(first: Tensor, second: Tensor, *, dim: int = -1) -> Tensor:
    return (first.conj() * second).sum(dim)
