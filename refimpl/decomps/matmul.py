"""Matrix products, as `mm`, `addmm` and `bmm`."""

import math

import torch
from torch import SymInt, Tensor

from refimpl.decomps.broadcasting import broadcast_shapes, expand
from refimpl.decomps.checks import check
from refimpl.decomps.operands import Number
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten


@transcribes(aten.matmul.default)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Picks its method by rank alone, where torch compares sizes and strides to fold a batch."""
    check(min(a.ndim, b.ndim) > 0, "both arguments to matmul need to be at least 1D")
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if a.ndim == b.ndim == 2:
        return torch.mm(a, b)
    _check_product(a, b)
    if b.ndim == 2 and _is_static(a) and _is_static(b):
        return torch.mm(_rows(a), b).view([*a.shape[:-1], b.shape[1]])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2], to_expand=True)
    product = torch.bmm(_stacked(a, batch), _stacked(b, batch))
    return product.view([*batch, a.shape[-2], b.shape[-1]])


def _is_static(x: Tensor) -> bool:
    return not any(isinstance(size, SymInt) for size in x.shape)


def _rows(x: Tensor) -> Tensor:
    return x.reshape([math.prod(x.shape[:-1]), x.shape[-1]])


def _stacked(x: Tensor, batch: torch.Size) -> Tensor:
    matrix = x.shape[-2:]
    return x.expand([*batch, *matrix]).reshape([math.prod(batch), *matrix])


def _check_product(a: Tensor, b: Tensor) -> None:
    check(a.dtype == b.dtype, f"a product needs one dtype, but got {a.dtype} and {b.dtype}")
    check(
        a.shape[-1] == b.shape[-2],
        f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied",
    )


@transcribes(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return matmul(x, weight.t())
    if weight.ndim == 2 and x.ndim == 2:
        return torch.addmm(bias, x, weight.t())
    if weight.ndim == 2 and bias.ndim == 1 and x.ndim > 2 and _is_static(x):
        return torch.addmm(bias, _rows(x), weight.t()).view([*x.shape[:-1], weight.shape[0]])
    return matmul(x, weight.t()) + bias


@transcribes(aten.mv.default)
def mv(a: Tensor, b: Tensor) -> Tensor:
    check(
        a.ndim == 2 and b.ndim == 1, f"mv expects a matrix and a vector, got {a.ndim}D, {b.ndim}D"
    )
    return matmul(a, b)


@transcribes(aten.dot.default)
def dot(a: Tensor, b: Tensor) -> Tensor:
    check(a.ndim == b.ndim == 1, f"1D tensors expected, but got {a.ndim}D and {b.ndim}D tensors")
    return matmul(a, b)


@transcribes(aten.vdot.default)
def vdot(a: Tensor, b: Tensor) -> Tensor:
    return dot(a.conj(), b)


@transcribes(aten.baddbmm.default)
def baddbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    product = torch.bmm(a, b)
    x = x.expand(product.shape)
    product = product if alpha == 1 else product * alpha
    # With beta 0, eager doesn't read `x`, so a NaN in it doesn't spread.
    return product if beta == 0 else torch.add(product, x, alpha=beta)


@shape_rule(aten.mm.default)
def _mm_shape(a: Tensor, b: Tensor) -> Tensor:
    check(a.ndim == b.ndim == 2, f"mm expects two matrices, but got {a.ndim}D and {b.ndim}D")
    _check_product(a, b)
    return a.new_empty(a.shape[0], b.shape[1])


@shape_rule(aten.addmm.default)
def _addmm_shape(x: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    product = _mm_shape(a, b)
    check(x.dtype == a.dtype, f"addmm needs one dtype, but got {x.dtype} and {a.dtype}")
    expand(x, product.shape)
    return product


@shape_rule(aten.bmm.default)
def _bmm_shape(a: Tensor, b: Tensor) -> Tensor:
    check(a.ndim == b.ndim == 3, f"bmm expects 3D tensors, but got {a.ndim}D and {b.ndim}D")
    check(a.shape[0] == b.shape[0], f"bmm got batches of {a.shape[0]} and {b.shape[0]} matrices")
    _check_product(a, b)
    return a.new_empty(a.shape[0], a.shape[1], b.shape[2])
