"""The optimisers' ops over lists of tensors, restated one tensor at a time.

Each parameter's steps then wait together, and XLA fuses them as those ops would have.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import OpOverload, arguments_of

Tensors = Sequence[Tensor]

_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max"}


@cache
def restated(op: OpOverload) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    if name in _FUSED:
        return _FUSED[name]
    single = name.removeprefix("_foreach_")
    stem, in_place = single.rstrip("_"), "_" * single.endswith("_")
    # Not `torch.ops`, which prints, and so downloads, the arguments of each overload that it tries.
    function = getattr(Tensor if in_place else torch, _RENAMED.get(stem, stem) + in_place, None)
    if stem == "norm":
        function = _norm
    if single == name or function is None or any(x.name == "out" for x in arguments_of(op)):
        return None
    return partial(_each, function, [x.name for x in arguments_of(op)], bool(in_place))


def _norm(tensor: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, order, dtype=dtype)


def _each(function: Any, names: list[str], in_place: bool, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(names, args, strict=False))
    if "tensor2" in given and (value := given.pop("scalars", given.pop("value", None))) is not None:
        kwargs["value"] = value.tolist() if isinstance(value, Tensor) else value
    counts = {len(x) for x in (*given.values(), *kwargs.values()) if isinstance(x, list)}
    if len(counts) != 1 or 0 in counts:
        raise RuntimeError(f"the lists must be of one length, not empty, but have {counts} items")

    def one(place: int) -> Tensor:
        def item(argument: Any) -> Any:
            return argument[place] if isinstance(argument, list) else argument

        return function(*map(item, given.values()), **{name: item(x) for name, x in kwargs.items()})

    results = list(map(one, range(counts.pop())))
    if in_place:
        # The kernels of these ops count the write themselves, below autograd.
        torch.autograd.graph.increment_version(args[0])
    return None if in_place else results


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
    lr: Any,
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
        if weight_decay and is_decoupled:
            weight = weight * (1 - float(lr) * weight_decay)
        elif weight_decay:
            gradient = gradient.add(weight, alpha=weight_decay)
        mean = _wide(means[i]).lerp(gradient, 1 - beta1)
        square = (_wide(squares[i]) * beta2).addcmul(gradient, gradient, value=1 - beta2)
        means[i].copy_(mean)
        squares[i].copy_(square)
        if amsgrad:
            peaks[i].copy_(square := torch.maximum(_wide(peaks[i]), square))
        spread = square.sqrt() / (1 - beta2**step) ** 0.5 + eps
        parameters[i].copy_(weight.addcdiv(mean, spread, value=-float(lr) / (1 - beta1**step)))


def _sgd(
    parameters: Tensors,
    gradients: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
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
        if weight_decay:
            gradient = gradient.add(weight, alpha=weight_decay)
        if momentum:
            velocity = gradient
            if not is_first_step:
                velocity = (_wide(velocities[i]) * momentum).add(gradient, alpha=1 - dampening)
            velocities[i].copy_(velocity)
            gradient = gradient.add(velocity, alpha=momentum) if nesterov else velocity
        parameters[i].copy_(weight.add(gradient, alpha=-float(lr)))


def _adagrad(
    parameters: Tensors,
    gradients: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: Any,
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
        weight, rate = _wide(parameters[i]), float(lr) / (1 + (steps[i].item() - 1) * lr_decay)
        if weight_decay:
            gradient = gradient.add(weight, alpha=weight_decay)
        sums[i].copy_(total := _wide(sums[i]).addcmul(gradient, gradient))
        parameters[i].copy_(weight.addcdiv(gradient, total.sqrt() + eps, value=-rate))


def _unscale(gradients: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler`'s op."""
    if not all(gradient.isfinite().all() for gradient in gradients):
        found_inf.fill_(1)
    for gradient in gradients:
        gradient.mul_(inverse_scale.item())


_FUSED: dict[str, Callable[..., None]] = {
    "_fused_adam_": partial(_adam, False),
    "_fused_adamw_": partial(_adam, True),
    "_fused_sgd_": _sgd,
    "_fused_adagrad_": _adagrad,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
