"""Backward ops that a short formula gives, or that read what the forward op has saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.attention import flash_scores
from refimpl.decomps.checks import check
from refimpl.decomps.operands import (
    Size,
    along,
    as_tensor,
    check_same_shape,
    merge,
    widen,
)
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten

_MEAN = 1


@transcribes(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where((x >= -limit) & (x <= limit), 0, grad)


@transcribes(aten.log_sigmoid_backward)
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return (widen(grad) * (-widen(x)).sigmoid()).to(grad.dtype)


@transcribes(aten._softmax_backward_data)
def softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    check_same_shape(grad.shape, y.shape, "softmax_backward: the two tensors differ in shape")
    grad, y = widen(grad), widen(y)
    return (y * (grad - (grad * y).sum(dim, keepdim=True))).to(dtype).contiguous()


@transcribes(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    check_same_shape(grad.shape, y.shape, "log_softmax_backward: the two tensors differ in shape")
    grad, y = widen(grad), widen(y)
    return (grad - y.exp() * grad.sum(dim, keepdim=True)).to(dtype).contiguous()


def _of_loss(slope: Tensor, grad: Tensor, reduction: int) -> Tensor:
    """Divides tensors, so that a mean of nothing needs no question."""
    return slope * (grad / as_tensor(slope.numel(), slope) if reduction == _MEAN else grad)


def _register_loss(op: Op, slope: Any) -> None:
    @transcribes(op)
    def backward(
        grad: Tensor, x: Tensor, target: Tensor, reduction: int, *options: object
    ) -> Tensor:
        return _of_loss(slope(widen(x), widen(target), *options), grad, reduction).to(x.dtype)


for _op, _slope in {
    aten.mse_loss_backward: lambda x, target: 2 * (x - target),
    aten.huber_loss_backward: lambda x, target, delta: (x - target).clamp(-delta, delta),
    aten.smooth_l1_loss_backward: lambda x, target, beta: (
        ((x - target) / beta).clamp(-1, 1) if beta else (x - target).sign()
    ),
    aten.soft_margin_loss_backward: lambda x, target: -target * (-target * x).sigmoid(),
}.items():
    _register_loss(_op, _slope)


@transcribes(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    slope = (widen(x) - target) / (widen(x) * (1 - widen(x))).clamp(min=1e-12)
    return _of_loss(slope if weight is None else slope * weight, grad, reduction).to(x.dtype)


@transcribes(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    dim = min(x.ndim - 1, 1)
    target = target.long().reshape([*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    counts = target != ignore_index
    target = torch.where(counts, target, 0)
    grad = grad.reshape(target.shape) if reduction == 0 else grad
    slope = -(grad / total_weight if reduction == _MEAN else grad)
    if weight is not None:
        slope = slope * along(weight, dim, x.ndim).expand(x.shape).gather(dim, target)
    return x.new_zeros(x.shape).scatter(dim, target, torch.where(counts, slope, 0))


@transcribes(aten.embedding_dense_backward)
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: Size, padding_idx: Size, by_frequency: bool
) -> Tensor:
    indices, each = merge(indices).long(), widen(merge(grad, 0, -1))
    if by_frequency:
        counts = indices.new_zeros([rows]).index_add(0, indices, torch.ones_like(indices))
        each = each / counts[indices].unsqueeze(1)
    each = torch.where((indices == padding_idx).unsqueeze(1), 0, each)
    return each.new_zeros([rows, each.shape[1]]).index_add(0, indices, each).to(grad.dtype)


def _register_max_pool(rank: int, *ops: Op) -> None:
    @transcribes(*ops)
    def backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        """The indices come last, and say all that the other settings do."""
        indices, first = settings[-1], x.ndim - rank
        check_same_shape(grad.shape, indices.shape, "max_pool_backward: one index for each value")
        check_same_shape(grad.shape[:first], x.shape[:first], "max_pool_backward: batches differ")
        # Eager tracks the result through `x` too, with a gradient of zero.
        flat = torch.where(as_tensor(False, x, torch.bool), merge(x, first), 0)
        return flat.scatter_add(-1, merge(indices, first), merge(grad, first)).reshape(x.shape)


for _rank in (2, 3):
    _names = ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d")
    _register_max_pool(_rank, *(getattr(aten, f"{x.format(_rank)}_backward") for x in _names))


@transcribes(aten.index_select_backward)
def index_select_backward(grad: Tensor, shape: Sequence[Size], dim: int, index: Tensor) -> Tensor:
    return grad.new_zeros(shape).index_add(dim, index, grad)


@transcribes(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """`out` and `logsumexp` may be those of more keys than these, as in ring attention."""
    check(dropout_p == 0, "flash attention on a CPU has no dropout")
    heads, shared = key.shape[1], query.shape[1] // key.shape[1]
    g, q = widen(grad), widen(query)
    k, v = (widen(each).repeat_interleave(shared, 1) for each in (key, value))
    scores, factor = flash_scores(query, key, is_causal, attn_mask, scale)
    weights = (scores - logsumexp.unsqueeze(-1)).exp()
    by_score = weights * (g @ v.mT - (g * out).sum(-1, keepdim=True)) * factor
    of_keys = (x.unflatten(1, [heads, shared]).sum(2) for x in (by_score.mT @ q, weights.mT @ g))
    return tuple(x.to(query.dtype) for x in (by_score @ k, *of_keys))
