"""The backward ops of layer, group and batch norm, from the statistics that they are given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import Size, along, check_same_shape, widen
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]


def _through_statistics(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, dims: list[int]
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, given that of its standardised values; and those values.

    Eager differentiates this in turn as if the statistics had been computed here, so they get
    terms that are zero and have those slopes.
    """
    centre = x.mean(dims, keepdim=True)
    variance = (x - centre).square().mean(dims, keepdim=True)
    mean, rstd = (widen(each.detach()).reshape(centre.shape) for each in (mean, rstd))
    mean = mean + (centre - centre.detach())
    rstd = rstd * (1 + rstd.square() * (variance - variance.detach())).rsqrt()
    standard = (x - mean) * rstd
    shared = grad.mean(dims, keepdim=True) + standard * (grad * standard).mean(dims, keepdim=True)
    return rstd * (grad - shared), standard


def _wanted(
    mask: Sequence[bool], x: Tensor, weight: Tensor | None, *gradients: Tensor
) -> Gradients:
    dtypes = x.dtype, *[(x if weight is None else weight).dtype] * 2
    return tuple(
        each.to(dtype) if is_wanted else None
        for each, dtype, is_wanted in zip(gradients, dtypes, mask, strict=True)
    )


@transcribes(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> Gradients:
    first = x.ndim - len(shape)
    check_same_shape(x.shape[first:], shape, "layer_norm_backward: the normalised shape differs")
    grad = widen(grad).reshape(x.shape)
    scaled = grad if weight is None else grad * weight
    of_x, standard = _through_statistics(scaled, widen(x), mean, rstd, [*range(first, x.ndim)])
    sums = (each.unsqueeze(0).sum([*range(first + 1)]) for each in (grad * standard, grad))
    return _wanted(mask, x, weight, of_x, *sums)


@transcribes(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    mask: Sequence[bool],
) -> Gradients:
    check(channels % groups == 0, "group_norm_backward: groups must divide the channels")
    shape = [batch, groups, channels // groups, pixels]
    grad = widen(grad).reshape(shape)
    scaled = grad if weight is None else grad * weight.reshape([*shape[1:3], 1])
    of_x, standard = _through_statistics(scaled, widen(x).reshape(shape), mean, rstd, [2, 3])
    sums = (each.sum([0, 3]).reshape([channels]) for each in (grad * standard, grad))
    return _wanted(mask, x, weight, of_x.reshape(x.shape), *sums)


@transcribes(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    mask: Sequence[bool],
    reserve: Tensor | None = None,
) -> Gradients:
    grad, dims = widen(grad), [0, *range(2, x.ndim)]
    scaled = grad if weight is None else grad * along(weight, 1, x.ndim)
    if training:
        of_x, standard = _through_statistics(scaled, widen(x), mean, rstd, dims)
    else:
        rstd = along(widen(running_var) + eps, 1, x.ndim).rsqrt()
        of_x, standard = scaled * rstd, (widen(x) - along(running_mean, 1, x.ndim)) * rstd
    return _wanted(mask, x, weight, of_x, (grad * standard).sum(dims), grad.sum(dims))
