"""Elementwise ops whose usual formula has the right values, and a wrong slope at some point.

Such points are common in training: a new layer gives zeros, and a clipped one its limits.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.checks import check
from refimpl.decomps.operands import to_float, widen
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


def _gate(x: Tensor) -> Tensor:
    """Unlike `clamp`, `hardtanh` is flat on its limits."""
    return aten.hardtanh(widen(x) + 3, 0, 6)


@transcribes(aten.hardsigmoid)
def hardsigmoid(x: Tensor) -> Tensor:
    return (_gate(x) / 6).to(x.dtype)


@transcribes(aten.hardswish)
def hardswish(x: Tensor) -> Tensor:
    return (widen(x) * _gate(x) / 6).to(x.dtype)


@transcribes(aten.celu)
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    check(alpha != 0, "celu: alpha can't be zero")
    return aten.elu(x, alpha, 1, 1 / alpha)


@transcribes(aten.log_sigmoid_forward)
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """At 0 it takes one side whole, where `abs` would lose the curvature."""
    wide = widen(x)
    decay = torch.where(wide < 0, wide, -wide).exp()
    value = torch.where(wide < 0, wide, 0) - decay.log1p()
    return value.to(x.dtype), decay.detach().to(x.dtype)


@transcribes(aten.sinc)
def sinc(x: Tensor) -> Tensor:
    angle = math.pi * widen(to_float(x))
    safe = torch.where(angle == 0, 1, angle)
    return torch.where(angle == 0, 1 - angle * angle / 6, safe.sin() / safe).to(to_float(x).dtype)


def _register_times_log(op: Op, logarithm: Callable[[Tensor], Tensor], pole: int) -> None:
    @transcribes(op)
    def times_log(x: Any, y: Any) -> Tensor:
        """Zero times any logarithm is zero, but its slope by `x` is still that logarithm."""
        dtype, device = torch.result_type(x, y), (x if isinstance(x, Tensor) else y).device
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        wide = torch.promote_types(dtype, torch.float32)
        x, y = (
            each.to(wide)
            if isinstance(each, Tensor)
            else torch.full((), each, dtype=wide, device=device)
            for each in (x, y)
        )
        vanishes = (x == 0) & ((y <= pole) | y.isinf())
        return (x * logarithm(torch.where(vanishes, pole + 1, y))).to(dtype)


_register_times_log(aten.xlogy, torch.log, pole=0)
_register_times_log(aten.special_xlog1py, torch.log1p, pole=-1)
