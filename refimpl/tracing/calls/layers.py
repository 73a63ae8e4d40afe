"""Torch's own Python, restated where it would ask for a run-time value that it doesn't need."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import SymFloat, Tensor

from refimpl.tracing.recording.fakes import is_symbolic


def count_as_float(count: Any) -> object:
    """What `float` means to `BatchNorm(momentum=None)`, which divides by its count of calls."""
    return torch.sym_float(count.item()) if isinstance(count, Tensor) else float(count)


def batch_norm(original: Callable[..., Tensor], *args: Any, **kwargs: object) -> Tensor:
    """The op takes only a constant momentum, and with 1 it leaves the batch's own statistics."""
    if kwargs or not any(isinstance(each, SymFloat) for each in args[6:7]):
        return original(*args, **kwargs)
    x, weight, bias, mean, variance, training, momentum, *rest = args
    if mean is None or not training:
        return original(x, weight, bias, mean, variance, training, 0.0, *rest)
    of_batch = mean.clone(), variance.clone()
    y = original(x, weight, bias, *of_batch, training, 1.0, *rest)
    for running, new in zip((mean, variance), of_batch, strict=True):
        running.copy_(new * momentum + running * (1 - momentum))
    return y


def validate_sample(
    original: Callable[..., None], distribution: torch.distributions.Distribution, value: object
) -> None:
    """It asks of each batch size whether it is 1. The ops that then broadcast check the same."""
    if is_symbolic((value, distribution.batch_shape)):
        distribution = copy.copy(distribution)
        torch.distributions.Distribution.__init__(
            distribution, event_shape=distribution.event_shape, validate_args=False
        )
    original(distribution, value)
