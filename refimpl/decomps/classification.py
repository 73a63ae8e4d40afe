"""Losses over classes: cross entropy, negative log likelihood and the margin losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refimpl._torch_compat import HAS_LINEAR_CROSS_ENTROPY
from refimpl.decomps.checks import check
from refimpl.decomps.losses import MEAN, NONE, reduce_loss
from refimpl.decomps.operands import (
    Size,
    along,
    as_tensor,
    check_same_shape,
    check_values,
    positions,
    widen,
)
from refimpl.decomps.registry import replaces, shape_rule, transcribes

aten = torch.ops.aten


def _class_dim(x: Tensor, weight: Tensor | None) -> int:
    check(x.ndim >= 1, "a loss over classes needs an input with at least one dimension")
    dim = min(x.ndim - 1, 1)
    if weight is not None:
        check_same_shape(weight.shape, [x.shape[dim]], "the loss needs one weight for each class")
    return dim


def _likelihood_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Size,
    smoothing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The loss and the total weight. Ignored targets are masked, where eager selects the others."""
    dim = _class_dim(x, weight)
    check(target.dtype in (torch.int64, torch.uint8), f"nll_loss: the target is {target.dtype}")
    if x.ndim == 1 and target.ndim == 1:
        target = target.reshape(())
    expected = [*x.shape[:dim], *x.shape[dim + 1 :]]
    check_same_shape(target.shape, expected, "nll_loss: expected one target for each prediction")
    counts = target.long() != ignore_index
    weighted = widen(x) if weight is None else widen(x) * along(weight, dim, x.ndim)
    label = torch.where(counts, target.long(), 0)
    loss = -weighted.gather(dim, label.unsqueeze(dim)).squeeze(dim)
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * weighted.mean(dim)
    loss = torch.where(counts, loss, 0)
    shares = counts if weight is None else torch.where(counts, aten.index(weight, [label]), 0)
    total = shares.sum(dtype=loss.dtype)
    if reduction != NONE:
        loss = loss.sum() / total if reduction == MEAN else loss.sum()
    return loss.to(x.dtype), total.to(x.dtype)


@transcribes(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd)
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: Size = -100,
) -> Tensor:
    return _likelihood_loss(x, target, weight, reduction, ignore_index)[0]


@transcribes(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Size
) -> tuple[Tensor, Tensor]:
    loss, total = _likelihood_loss(x, target, weight, reduction, ignore_index)
    return loss, torch.zeros_like(total) if reduction == NONE and x.ndim > 1 else total


@transcribes(aten.cross_entropy_loss)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: Size = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Tells probabilities from labels by dtype, where eager compares shapes."""
    check(label_smoothing <= 1, "cross_entropy: label_smoothing must be at most 1")
    dim = _class_dim(x, weight)
    log_p = x.log_softmax(dim)
    if not target.is_floating_point():
        return _likelihood_loss(log_p, target, weight, reduction, ignore_index, label_smoothing)[0]
    check_same_shape(x.shape, target.shape, "cross_entropy: probabilities need the input's shape")
    check(ignore_index < 0, "cross_entropy: ignore_index doesn't apply to probabilities")
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / as_tensor(x.shape[dim], target)
    if weight is not None:
        target = target * along(weight, dim, x.ndim)
    return reduce_loss(-(log_p * target).sum(dim), reduction)


def linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Tensor:
    """Takes the whole batch at once. The options cut it into chunks, in a loop over its size."""
    return NotImplemented if options is None else F.linear_cross_entropy(*args, **kwargs)


if HAS_LINEAR_CROSS_ENTROPY:
    replaces(F.linear_cross_entropy)(linear_cross_entropy)


@shape_rule(aten._ctc_loss.Tensor)
def ctc_loss_shape(log_probs: Tensor, targets: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    """The second result has a column for each state of the longest target, which is data."""
    check(log_probs.numel() > 0, "ctc_loss: log_probs is empty")
    frames, batch, _ = log_probs.shape
    states = torch.library.get_ctx().new_dynamic_size(min=1)
    return log_probs.new_empty(batch), log_probs.new_empty([batch, frames, states])


@transcribes(aten.multi_margin_loss)
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    check(p in (1, 2), "multi_margin_loss: p must be 1 or 2")
    rows = torch.atleast_2d(x)
    _class_dim(rows, weight)
    check(x.ndim <= 2 and target.ndim <= 1, "multi_margin_loss: too many dimensions")
    check(rows.shape[1] >= 1, "multi_margin_loss: there are no classes")
    check(target.numel() == rows.shape[0], "multi_margin_loss: expected one target for each row")
    label = target.reshape(rows.shape[0], 1)
    excess = (margin - rows.gather(1, label) + rows).relu() ** p
    if weight is not None:
        excess = excess * aten.index(weight, [label])
    loss = torch.where(positions(rows.shape[1], x) == label, 0, excess).mean(1)
    return reduce_loss(loss.reshape(target.shape), reduction)


@transcribes(aten.multilabel_margin_loss_forward)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    check(x.ndim <= 2, "multilabel_margin_loss: too many dimensions")
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    check_same_shape(rows.shape, labels.shape, "multilabel_margin_loss: the two shapes differ")
    classes = rows.shape[1]
    check(classes >= 1, "multilabel_margin_loss: there are no classes")
    check_values((labels >= -1) & (labels < classes), "multilabel_margin_loss: no such class")
    listed = (labels < 0).cumsum(1) == 0
    labels = torch.where(listed, labels, 0)
    is_target = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) > 0
    excess = (1 - rows.gather(1, labels).unsqueeze(2) + rows.unsqueeze(1)).relu()
    loss = torch.where(listed.unsqueeze(2) & ~is_target.unsqueeze(1), excess, 0).sum(1).mean(1)
    loss = loss if x.ndim == 2 else loss.squeeze(0)
    return reduce_loss(loss, reduction), is_target.to(x.dtype).reshape(target.shape)
