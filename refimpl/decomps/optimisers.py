"""The fused optimisers and the loss scaler's ops, restated one tensor at a time.

They serve a trace, and eager code on device tensors. Either way XLA fuses each parameter's steps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat.optimisers import function_of
from refimpl.decomps.registry import replaces

Tensors = Sequence[Tensor]


def _number(lr: Tensor | float) -> Any:
    return lr.item() if isinstance(lr, Tensor) else lr


def _gradients(
    gradients: Tensors, maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Tensors:
    """There are none if the loss scaler found an infinity. Scaled ones are unscaled in place."""
    if found_inf is not None and found_inf.item() == 1:
        return []
    if grad_scale is not None:
        gradients = [gradient.div_(grad_scale) for gradient in gradients]
    return [-gradient for gradient in gradients] if maximize else gradients


def _wide(tensor: Tensor) -> Tensor:
    """The fused kernels compute in float32, and round each result once."""
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def _adam(
    is_decoupled: bool,
    parameters: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: Tensor | float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for i, gradient in enumerate(
        map(_wide, _gradients(gradients, maximize, grad_scale, found_inf))
    ):
        weight, step = _wide(parameters[i]), steps[i].item()
        if weight_decay != 0 and is_decoupled:
            weight = weight * (1 - _number(lr) * weight_decay)
        elif weight_decay != 0:
            gradient = gradient.add(weight, alpha=weight_decay)
        mean = _wide(means[i]).lerp(gradient, 1 - beta1)
        square = (_wide(squares[i]) * beta2).addcmul(gradient, gradient, value=1 - beta2)
        means[i].copy_(mean)
        squares[i].copy_(square)
        if amsgrad:
            peaks[i].copy_(square := torch.maximum(_wide(peaks[i]), square))
        spread = square.sqrt() / (1 - beta2**step) ** 0.5 + eps
        parameters[i].copy_(weight.addcdiv(mean, spread, value=-_number(lr) / (1 - beta1**step)))


def _sgd(
    parameters: Tensors,
    gradients: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Tensor | float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for i, gradient in enumerate(
        map(_wide, _gradients(gradients, maximize, grad_scale, found_inf))
    ):
        weight = _wide(parameters[i])
        if weight_decay != 0:
            gradient = gradient.add(weight, alpha=weight_decay)
        if velocities:
            velocity = gradient
            if not is_first_step:
                velocity = (_wide(velocities[i]) * momentum).add(gradient, alpha=1 - dampening)
            velocities[i].copy_(velocity)
            gradient = gradient.add(velocity, alpha=momentum) if nesterov else velocity
        parameters[i].copy_(weight.add(gradient, alpha=-_number(lr)))


def _adagrad(
    parameters: Tensors,
    gradients: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: Tensor | float,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for i, gradient in enumerate(
        map(_wide, _gradients(gradients, maximize, grad_scale, found_inf))
    ):
        weight, rate = _wide(parameters[i]), _number(lr) / (1 + (steps[i].item() - 1) * lr_decay)
        if weight_decay != 0:
            gradient = gradient.add(weight, alpha=weight_decay)
        sums[i].copy_(total := _wide(sums[i]).addcmul(gradient, gradient))
        parameters[i].copy_(weight.addcdiv(gradient, total.sqrt() + eps, value=-rate))


def _unscale(gradients: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    are_finite = torch.stack([gradient.isfinite().all() for gradient in gradients])
    found_inf.masked_fill_(~are_finite.all(), 1)
    for gradient in gradients:
        gradient.mul_(inverse_scale.item())


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    """The scale shrinks after an infinity, and grows after `interval` steps without one."""
    has_failed, is_due = found_inf.reshape(()) != 0, streak + 1 == interval
    grown, shrunk = ((scale.double() * factor).to(scale.dtype) for factor in (growth, backoff))
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale.copy_(
        torch.where(has_failed, shrunk, grown.where(is_due & grown.isfinite(), scale))
    )


RESTATED: dict[str, Callable[..., object]] = {
    "_fused_adam_": partial(_adam, False),
    "_fused_adamw_": partial(_adam, True),
    "_fused_sgd_": _sgd,
    "_fused_adagrad_": _adagrad,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_amp_update_scale_": _update_scale,
}

# Above the dispatcher, whose schemas would ask for the value of a learning rate that varies.
for _name, _function in RESTATED.items():
    replaces(function_of(_name))(_function)
