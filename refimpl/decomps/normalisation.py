"""Batch, instance, group, layer and RMS normalisation.

Batch statistics all go through `_native_batch_norm_legit_functional`, for a backend to keep.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import (
    Size,
    along,
    as_tensor,
    check_nonempty,
    check_same_shape,
    empty_image,
    extend,
    is_channels_last,
    merge,
    widen,
)
from refimpl.decomps.registry import replaces, shape_rule, transcribes

aten = torch.ops.aten
Stat = Tensor | None


def _values_per_channel(x: Tensor) -> Size:
    return x.shape[0] * math.prod(x.shape[2:])


def _check_per_channel(name: str, x: Tensor, *vectors: Stat) -> None:
    check(x.ndim >= 2, f"{name}: expected a batch and channels")
    for vector in vectors:
        if vector is not None:
            check(vector.numel() == x.shape[1], f"{name}: expected one parameter for each channel")


def _statistics_dtype(x: Tensor, *parameters: Stat) -> torch.dtype:
    return next((each.dtype for each in parameters if each is not None), x.dtype)


@transcribes(aten._native_batch_norm_legit_functional.default)
def batch_norm_functional(
    x: Tensor,
    weight: Stat,
    bias: Stat,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Counts the batch in a tensor, so it never asks whether that is empty or a single value."""
    if not training:
        results = aten._native_batch_norm_legit_no_training(
            x, weight, bias, running_mean, running_var, momentum, eps
        )
        return *results, running_mean.clone(), running_var.clone()
    wide, dims = widen(x), [0, *range(2, x.ndim)]
    mean, variance = wide.mean(dims), wide.var(dims, correction=0)
    inverse_std = (variance + eps).rsqrt()
    if all(known(size >= 1) for size in x.shape):
        y = aten._native_batch_norm_legit.no_stats(x, weight, bias, True, momentum, eps)[0]
    else:  # Core ATen's op refuses an empty batch.
        y = (wide - along(mean, 1, x.ndim)) * along(inverse_std, 1, x.ndim)
        y = y if weight is None else y * along(weight, 1, x.ndim)
        y = y if bias is None else y + along(bias, 1, x.ndim)
    count = as_tensor(_values_per_channel(x), wide)
    unbiased = variance.detach() * (count / (count - 1))
    new_mean = momentum * mean.detach() + (1 - momentum) * running_mean
    new_var = momentum * unbiased + (1 - momentum) * running_var
    statistics = (each.to(running_mean.dtype) for each in (mean, inverse_std, new_mean, new_var))
    return y.to(x.dtype), *statistics


def _normalise_batch(
    x: Tensor,
    weight: Stat,
    bias: Stat,
    running_mean: Stat,
    running_var: Stat,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    _check_per_channel("batch_norm", x, weight, bias, running_mean, running_var)
    running = [each for each in (running_mean, running_var) if each is not None]
    check(len(running) != 1, "batch_norm: give both running statistics or neither")
    if not training:
        check(bool(running), "batch_norm: evaluation needs running statistics")
        return aten._native_batch_norm_legit_no_training(x, weight, bias, *running, momentum, eps)
    old = running or [x.new_zeros(x.shape[1], dtype=_statistics_dtype(x, weight, bias))] * 2
    results = aten._native_batch_norm_legit_functional(x, weight, bias, *old, True, momentum, eps)
    count = _values_per_channel(x)
    for statistic, new in zip(running, results[3:], strict=False):
        if not known(count >= 1):
            new = torch.where(as_tensor(count, x, torch.int64) > 0, new, statistic)
        statistic.copy_(new.detach())
    return tuple(results[:3])


@transcribes(aten.batch_norm)
def batch_norm(x: Tensor, *arguments: Any) -> Tensor:
    """An empty batch takes the same path, and a `where` leaves its running statistics alone."""
    return x.clone() if known(x.numel() == 0) else _normalise_batch(x, *arguments[:-1])[0]


@transcribes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, training, _momentum, _eps = arguments
    if training:
        check_nonempty(x.shape, "native_batch_norm: the input is empty")
    return _normalise_batch(x, *arguments)


@shape_rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_training_shape(
    x: Tensor, weight: Stat, bias: Stat, *settings: object
) -> tuple[Tensor, ...]:
    _check_per_channel("batch_norm", x, weight, bias)
    check_nonempty(x.shape, "native_batch_norm: the input is empty")
    statistics = [
        x.new_empty(x.shape[1], dtype=_statistics_dtype(x, weight, bias)) for _ in range(2)
    ]
    return empty_image(x, x.shape, is_channels_last(x)), *statistics


@transcribes(aten._batch_norm_with_update.default)
def batch_norm_with_update(*arguments: Any) -> tuple[Tensor, ...]:
    x, *tensors, momentum, eps = arguments
    reserve = x.new_zeros(0, dtype=torch.uint8)
    return *native_batch_norm(x, *tensors, True, momentum, eps), reserve


@shape_rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm_evaluation_shape(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _check_per_channel("batch_norm", x, *arguments[:4])
    dtype = _statistics_dtype(x, *arguments[:4])
    y = empty_image(x, x.shape, is_channels_last(x))
    return y, x.new_empty(0, dtype=dtype), x.new_empty(0, dtype=dtype)


@replaces(F.batch_norm)
def functional_batch_norm(
    input: Tensor,
    running_mean: Stat,
    running_var: Stat,
    weight: Stat = None,
    bias: Stat = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Checks for a single value, where eager branches on it."""
    if not training:
        return NotImplemented
    check(eps > 0, "batch_norm: eps must be positive when training")
    check(
        _values_per_channel(input) != 1, "batch_norm: training needs more than one value a channel"
    )
    statistics = (running_mean, running_var)
    return torch.batch_norm(input, weight, bias, *statistics, True, momentum, eps, False)


@transcribes(aten.instance_norm)
def instance_norm(
    x: Tensor,
    weight: Stat,
    bias: Stat,
    running_mean: Stat,
    running_var: Stat,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """A group for each channel, where eager folds the batch into the channels."""
    if weight is not None or bias is not None:
        check_nonempty(x.shape[:2], "instance_norm: an empty batch can't have a weight or a bias")
    if not use_input_stats:
        return _normalise_batch(x, weight, bias, running_mean, running_var, False, momentum, eps)[0]
    _check_per_channel("instance_norm", x, weight, bias, running_mean, running_var)
    wide = merge(widen(x), 2)
    for statistic, reduce in ((running_mean, torch.mean), (running_var, torch.var)):
        if statistic is not None:
            rows = momentum * reduce(wide.detach(), 2) + (1 - momentum) * statistic
            rows = torch.where(as_tensor(wide.shape[2], x, torch.int64) > 0, rows, statistic)
            statistic.copy_(rows.mean(0))
    y = (wide - wide.mean(2, True)) * (wide.var(2, correction=0, keepdim=True) + eps).rsqrt()
    if weight is not None:
        y = y * weight.unsqueeze(1)
    if bias is not None:
        y = y + bias.unsqueeze(1)
    return y.reshape(x.shape).to(x.dtype)


@replaces(F.instance_norm)
def functional_instance_norm(
    input: Tensor,
    running_mean: Stat = None,
    running_var: Stat = None,
    weight: Stat = None,
    bias: Stat = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        check(math.prod(input.shape[2:]) != 1, "instance_norm: needs more than one value a channel")
    statistics = (running_mean, running_var)
    return torch.instance_norm(
        input, weight, bias, *statistics, use_input_stats, momentum, eps, False
    )


@transcribes(aten.group_norm)
def group_norm(
    x: Tensor,
    groups: int,
    weight: Stat = None,
    bias: Stat = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    _check_per_channel("group_norm", x)
    x = x if is_channels_last(x) else x.contiguous()
    sizes = (x.shape[0], x.shape[1], math.prod(x.shape[2:]))
    return aten.native_group_norm(x, weight, bias, *sizes, groups, eps)[0]


@shape_rule(aten.native_group_norm.default)
def group_norm_shape(
    x: Tensor, weight: Stat, bias: Stat, N: Size, C: Size, HxW: Size, groups: int, eps: float
) -> tuple[Tensor, ...]:
    _check_per_channel("group_norm", x, weight, bias)
    check(groups > 0, "group_norm: the number of groups must be positive")
    check(C % groups == 0, "group_norm: the number of groups must divide the channels")
    check(x.numel() == N * C * HxW, "group_norm: the sizes don't match the input")
    dtype = _statistics_dtype(x, weight, bias)
    statistics = [x.new_empty([N, groups], dtype=dtype) for _ in range(2)]
    return empty_image(x, x.shape, is_channels_last(x)), *statistics


@replaces(F.group_norm)
def functional_group_norm(
    input: Tensor, num_groups: int, weight: Stat = None, bias: Stat = None, eps: float = 1e-5
) -> Tensor:
    _check_per_channel("group_norm", input)
    count = input.shape[0] * input.shape[1] // num_groups * math.prod(input.shape[2:])
    check(count != 1, "group_norm: needs more than one value a group")
    return torch.group_norm(input, num_groups, weight, bias, eps)


def _check_normalised_shape(name: str, x: Tensor, shape: Sequence[Size], *parameters: Stat) -> None:
    check(1 <= len(shape) <= x.ndim, f"{name}: normalized_shape has the wrong length")
    check_same_shape(
        x.shape[-len(shape) :], shape, f"{name}: the input must end in normalized_shape"
    )
    for parameter in parameters:
        if parameter is not None:
            check_same_shape(parameter.shape, shape, f"{name}: a parameter has the wrong shape")


@transcribes(aten.layer_norm)
def layer_norm(
    x: Tensor,
    shape: Sequence[Size],
    weight: Stat = None,
    bias: Stat = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return aten.native_layer_norm(x, shape, weight, bias, eps)[0]


@shape_rule(aten.native_layer_norm.default)
def layer_norm_shape(
    x: Tensor, shape: Sequence[Size], weight: Stat, bias: Stat, eps: float
) -> tuple[Tensor, ...]:
    _check_normalised_shape("layer_norm", x, shape, weight, bias)
    kept = [*x.shape[: -len(shape)], *[1] * len(shape)]
    dtype = _statistics_dtype(x, weight, bias)
    return x.new_empty(x.shape), x.new_empty(kept, dtype=dtype), x.new_empty(kept, dtype=dtype)


@transcribes(aten.rms_norm)
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Stat = None, eps: float | None = None
) -> Tensor:
    _check_normalised_shape("rms_norm", x, shape, weight)
    wide = widen(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    y = wide * ((wide * wide).mean(list(range(-len(shape), 0)), True) + eps).rsqrt()
    return (y if weight is None else y * weight).to(x.dtype)


@replaces(F.local_response_norm)
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Sums shifted channels, which needs no shortcut for an empty input as pooling does."""
    check(input.ndim >= 3, "local_response_norm: expected at least 3 dimensions")
    squares = extend(input * input, 1, 0, size // 2, (size - 1) // 2)
    first, *rest = (squares.narrow(1, shift, input.shape[1]) for shift in range(size))
    return input / (sum(rest, first) * (alpha / size) + k) ** beta
