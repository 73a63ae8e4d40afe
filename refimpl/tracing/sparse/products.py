"""A sparse matrix times a dense one: a gather, a product with the values, and a scatter."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import Number
from refimpl.tracing.sparse.matrices import CSR, Matrix

Operand = Matrix | Tensor


def matmul(a: Operand, b: Operand) -> Operand:
    if isinstance(a, Matrix) and isinstance(b, Tensor):
        check(b.ndim > 0, "both operands of matmul need a dimension")
        dim = max(b.ndim - 2, 0)
        return _product(a, b.movedim(dim, 0)).movedim(0, dim)
    if isinstance(a, Tensor) and isinstance(b, Matrix):
        check(a.ndim > 0, "both operands of matmul need a dimension")
        return _product(b.transposed(), a.movedim(-1, 0)).movedim(0, -1)
    return NotImplemented


def mm(a: Operand, b: Operand) -> Any:
    check(len(a.shape) == len(b.shape) == 2, "both operands of mm must be matrices")
    return matmul(a, b)


def mv(a: Operand, b: Operand) -> object:
    check(len(a.shape) == 2 and len(b.shape) == 1, "mv takes a matrix and a vector")
    return matmul(a, b)


def addmm(start: Operand, a: Operand, b: Operand, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _added(start, mm(a, b), beta, alpha)


def addmv(start: Operand, a: Operand, b: Operand, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _added(start, mv(a, b), beta, alpha)


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> object:
    product = matmul(x, weight.transposed() if isinstance(weight, Matrix) else weight.t())
    return product if bias is None else _added(bias, product, 1, 1)


def sparse_mm(a: Operand, b: Operand, reduce: str | None = None) -> Operand:
    product = mm(_stored(a), _stored(b))
    if reduce is None or product is NotImplemented:
        return product
    if not isinstance(a, Matrix) or reduce not in ("sum", "mean"):
        return NotImplemented
    check(a.layout is CSR, "sparse.mm takes a reduction only with a CSR matrix")
    return product if reduce == "sum" else product / a.indices[0].diff().clamp(min=1)[:, None]


def sparse_addmm(
    start: Operand, a: Operand, b: Operand, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return _added(start, sparse_mm(a, b), beta, alpha)


def _stored(x: Operand) -> Operand:
    """The functions of `torch.sparse` give a gradient to the stored entries alone."""
    return replace(x, zeros=None) if isinstance(x, Matrix) else x


def _added(start: Operand, product: Any, beta: Number, alpha: Number) -> Tensor:
    if product is NotImplemented or isinstance(start, Matrix):
        return NotImplemented
    start = _autocast(start).expand_as(product)
    check(start.dtype == product.dtype, "the operands of a sparse product must have one dtype")
    product = product if isinstance(alpha, int) and alpha == 1 else product * alpha
    if isinstance(beta, int | float) and beta == 0:
        # Eager ignores even a NaN there, and still gives it a gradient of zero.
        return product + start.masked_fill(start.new_ones((), dtype=torch.bool), 0)
    return product + (start if isinstance(beta, int) and beta == 1 else start * beta)


def _product(a: Matrix, x: Tensor) -> Tensor:
    """Contracts the columns of `a` with the first dimension of `x`."""
    values, x = _autocast(a.values), _autocast(x)
    check(values.dtype == x.dtype, "the operands of a sparse product must have one dtype")
    check(a.shape[1] == x.shape[0], "the shapes of a sparse product's operands don't match")
    rows, columns = a.coordinates()
    zeros = a.zeros if torch.is_grad_enabled() else None
    values = values if zeros is None else values.detach()
    terms = values[(slice(None), *[None] * (x.ndim - 1))] * x.index_select(0, columns)
    result = x.new_zeros((a.shape[0], *x.shape[1:])).index_add(0, rows, terms)
    if zeros is None:
        return result
    nothing = torch.tensordot(zeros.to(x.dtype), x.detach(), 1)
    # An entry that isn't stored must not make NaN of an infinity.
    return result + torch.where(nothing == 0, nothing, 0)


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
