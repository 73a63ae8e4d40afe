"""Elementwise ops outside core ATen that a short formula gives to full precision."""

import math

import torch
from torch import Tensor

from refimpl.decomps.operands import to_float, widen
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


@transcribes(aten.fmax)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x >= y) | y.isnan(), x, y)


@transcribes(aten.fmin)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x <= y) | y.isnan(), x, y)


@transcribes(aten.exp2)
def exp2(x: Tensor) -> Tensor:
    return 2.0 ** to_float(x)


@transcribes(aten.ldexp)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """Scales in two steps, since a power of two can overflow where the product doesn't."""
    if exponent.is_floating_point() or exponent.is_complex() or not x.is_floating_point():
        return x * 2.0**exponent
    half, wide = exponent // 2, widen(x)
    return (wide * 2.0 ** half.to(wide.dtype) * 2.0 ** (exponent - half).to(wide.dtype)).to(x.dtype)


@transcribes(aten.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Scales by the larger side, so that no square overflows."""
    dtype = torch.result_type(x, y)
    x, y = widen(x), widen(y)
    larger = torch.maximum(x.abs(), y.abs()).detach()
    scale = torch.where(larger > 0, larger, 1)
    length = scale * ((x / scale) ** 2 + (y / scale) ** 2).sqrt()
    return torch.where(x.isinf() | y.isinf(), math.inf, length).to(dtype)


@transcribes(aten.round.decimals)
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    power, wide = 10.0 ** abs(decimals), widen(x)
    rounded = (wide * power).round() / power if decimals >= 0 else (wide / power).round() * power
    return rounded.to(x.dtype)


@transcribes(aten.angle)
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    x = to_float(x)
    return torch.where(x.isnan(), x, torch.where(x < 0, math.pi, torch.zeros_like(x)))


@transcribes(aten.polar)
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return length * (angle * 1j).exp()


@transcribes(aten.special_spherical_bessel_j0)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    x = to_float(x)
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))
