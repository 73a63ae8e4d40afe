"""Losses that compare two tensors element by element.

Each is a formula and a reduction. A mean is `mean`, so no formula divides by a size.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import check_same_shape, check_values, widen
from refimpl.decomps.registry import replaces, transcribes

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)
REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}
_LEAST_VARIANCE = 1e-12


def reduce_loss(loss: Tensor, reduction: int, dtype: torch.dtype | None = None) -> Tensor:
    if reduction != NONE:
        loss = loss.mean() if reduction == MEAN else loss.sum()
    return loss.to(dtype or loss.dtype)


@transcribes(aten.mse_loss)
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    error = widen(x) - widen(target)
    return reduce_loss(error * error, reduction, torch.result_type(x, target))


@transcribes(aten.smooth_l1_loss)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    check(beta >= 0, "smooth_l1_loss: beta can't be negative")
    error = widen(x) - widen(target)
    loss = error.abs()
    if beta > 0:
        loss = torch.where(loss < beta, 0.5 * error * error / beta, loss - 0.5 * beta)
    return reduce_loss(loss, reduction, torch.result_type(x, target))


@transcribes(aten.huber_loss)
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    """Squares the error itself, since its `abs` has no curvature at 0."""
    check(delta > 0, "huber_loss: delta must be positive")
    error = widen(x) - widen(target)
    size = error.abs()
    loss = torch.where(size < delta, 0.5 * error * error, delta * (size - 0.5 * delta))
    return reduce_loss(loss, reduction, torch.result_type(x, target))


@transcribes(aten.soft_margin_loss)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    """Overflows as eager's `log1p(exp(...))` does, whose curvature would be lost long before."""
    margin = widen(x) * widen(target)
    loss = torch.where((-margin).exp().isinf(), math.inf, -F.logsigmoid(margin))
    return reduce_loss(loss, reduction, x.dtype)


@transcribes(aten.binary_cross_entropy)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    check(x.numel() == target.numel(), "binary_cross_entropy: the input and target differ in size")
    p, target = widen(x), widen(target).reshape(x.shape)
    for each in (p, target):
        check_values((each >= 0) & (each <= 1), "binary_cross_entropy: a value is outside [0, 1]")
    # Eager's slope is (p - target) / (p (1 - p)), with a floor under the divisor.
    is_saturated, change = p * (1 - p) < _LEAST_VARIANCE, p - p.detach()
    floored = (p - target).detach() / _LEAST_VARIANCE * torch.where(is_saturated, change, 0)
    p = torch.where(is_saturated, p.detach(), p)
    # Eager floors each logarithm at -100. Taking it of a safe value keeps the gradient finite.
    log_p = torch.where(p > 0, torch.where(p > 0, p, 1).log().clamp(min=-100), -100)
    log_q = torch.where(p < 1, torch.where(p < 1, -p, 0).log1p(), -100)
    loss = (target - 1) * log_q - target * log_p + floored
    return reduce_loss(loss if weight is None else loss * weight, reduction, x.dtype)


@transcribes(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    log_p = F.logsigmoid(widen(x))
    if pos_weight is not None:
        log_p = log_p * ((pos_weight - 1) * target + 1)
    loss = (1 - target) * widen(x) - log_p
    return reduce_loss(loss if weight is None else loss * weight, reduction, target.dtype)


@transcribes(aten.cosine_embedding_loss)
def cosine_embedding_loss(
    first: Tensor, second: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    check(
        first.ndim == second.ndim == target.ndim + 1 <= 2,
        "cosine_embedding_loss: expected vectors, and a target for each pair",
    )
    squares = ((first * first).sum(-1) + 1e-12) * ((second * second).sum(-1) + 1e-12)
    cosine = (first * second).sum(-1) / squares.sqrt()
    apart = torch.where(target == -1, (cosine - margin).clamp(min=0), 0)
    return reduce_loss(torch.where(target == 1, 1 - cosine, apart), reduction)


def _skips_the_warning(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch compares the shapes only to warn of a broadcast. Broadcasting first settles it."""

    def broadcast_first(input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
        sizes = zip(input.shape, target.shape, strict=False)
        if all(known(a == b) or known(a != b) for a, b in sizes):
            return NotImplemented
        return function(*torch.broadcast_tensors(input, target), *args, **kwargs)

    return broadcast_first


for _function in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss):
    replaces(_function)(_skips_the_warning(_function))


@replaces(F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
def check_target_shape(input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Checks what PyTorch's function compares, so that it can then run as it is."""
    check_same_shape(input.shape, target.shape, "binary_cross_entropy: the two shapes differ")
    return NotImplemented


@replaces(F.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Checks the variance when the graph runs, where eager branches on its values."""
    check(reduction in REDUCTIONS, f"gaussian_nll_loss: there is no reduction {reduction!r}")
    if not isinstance(var, Tensor):
        var = torch.full_like(input, var)
    check_values(~(var < 0), "gaussian_nll_loss: a variance is negative")
    if var.ndim == input.ndim - 1:
        check_same_shape(var.shape, input.shape[:-1], "gaussian_nll_loss: var has the wrong shape")
        var = var.unsqueeze(-1)
    check(var.ndim == input.ndim, "gaussian_nll_loss: var has the wrong rank")
    # Eager clamps the value and lets the gradient through.
    var = torch.where(var < eps, eps + (var - var.detach()), var).expand(input.shape)
    loss = 0.5 * (var.log() + (input - target) ** 2 / var)
    return reduce_loss(loss + 0.5 * math.log(2 * math.pi) if full else loss, REDUCTIONS[reduction])
