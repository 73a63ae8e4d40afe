"""Tensors whose length may be a run-time size: ranges, frequencies and windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.checks import check
from refimpl.decomps.operands import Number, Size
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    exact = not (dtype.is_floating_point or dtype.is_complex)
    return torch.float64 if exact else torch.promote_types(dtype, torch.float32)


def _evenly_spaced(
    start: Tensor | Number,
    end: Tensor | Number,
    steps: Size,
    dtype: torch.dtype | None,
    device: torch.device | None,
) -> tuple[Tensor, Any]:
    """Counts from the nearer end, as eager does, with no special case for one step or none."""
    check(steps >= 0, "linspace: the number of steps is negative")
    if dtype is None:
        dtype = torch.get_default_dtype()
        if any(
            x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)
            for x in (start, end)
        ):
            dtype = dtype.to_complex()
    working = _working_dtype(dtype)
    start, end = (
        x.detach().to(working)
        if isinstance(x, Tensor)
        else torch.full((), x, dtype=working, device=device)
        for x in (start, end)
    )
    index = torch.arange(steps, device=start.device)
    step = (end - start) / torch.sym_max(steps - 1, 1)
    from_start = index < torch.sym_max(steps // 2, 1)
    return torch.where(from_start, start + step * index, end - step * (steps - 1 - index)), dtype


@transcribes(aten.linspace)
def linspace(
    start: Tensor | float,
    end: Tensor | float,
    steps: Size,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        start, end = (x.to(dtype) if isinstance(x, Tensor) else math.trunc(x) for x in (start, end))
    values, dtype = _evenly_spaced(start, end, steps, dtype, device)
    return values.to(dtype)


@transcribes(aten.logspace)
def logspace(
    start: Tensor | float,
    end: Tensor | float,
    steps: Size,
    base: float = 10.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        start, end = (x.to(dtype) if isinstance(x, Tensor) else math.trunc(x) for x in (start, end))
    exponents, dtype = _evenly_spaced(start, end, steps, dtype, device)
    return (base**exponents).to(dtype)


def _register_window(op: Op, profile: Callable[..., Tensor]) -> None:
    """`profile` takes a phase that runs from 0 to 1 across the window."""

    @transcribes(op)
    def window(
        length: Size,
        periodic: bool = True,
        *parameters: float,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        **options: object,
    ) -> Tensor:
        check(length >= 0, "a window's length can't be negative")
        index = torch.arange(length, dtype=dtype or torch.get_default_dtype(), device=device)
        named = {name: options[name] for name in ("alpha", "beta") if name in options}
        values = profile(index / torch.sym_max(length - (not periodic), 1), *parameters, **named)
        return torch.where(torch.full((), length, device=device) == 1, 1, values)


def _cosine(phase: Tensor, harmonic: int = 1) -> Tensor:
    return (2 * math.pi * harmonic * phase).cos()


def _kaiser(phase: Tensor, beta: float = 12.0) -> Tensor:
    radius = (1 - (2 * phase - 1) ** 2).abs().sqrt()
    return (beta * radius).i0() / phase.new_full((), beta).i0()


_register_window(aten.hann_window, lambda t: 0.5 - 0.5 * _cosine(t))
_register_window(aten.hamming_window, lambda t, alpha=0.54, beta=0.46: alpha - beta * _cosine(t))
_register_window(aten.blackman_window, lambda t: 0.42 - 0.5 * _cosine(t) + 0.08 * _cosine(t, 2))
_register_window(aten.bartlett_window, lambda t: 1 - (2 * t - 1).abs())
_register_window(aten.kaiser_window, _kaiser)


@transcribes(aten.fft_fftfreq)
def fftfreq(
    n: Size,
    d: float = 1.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    index = torch.arange(n, dtype=dtype or torch.get_default_dtype(), device=device)
    return torch.where(index < (n + 1) // 2, index, index - n) / n / d


@transcribes(aten.fft_rfftfreq)
def rfftfreq(
    n: Size,
    d: float = 1.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    return torch.arange(n // 2 + 1, dtype=dtype or torch.get_default_dtype(), device=device) / n / d


@transcribes(aten.zero.default)
def zero(x: Tensor) -> Tensor:
    """Unlike new zeros, the result of `zero_` stays in the autograd graph."""
    return aten.fill(x, 0)


@transcribes(aten.empty_permuted)
def empty_permuted(shape: Sequence[Size], order: Sequence[int], **options: Any) -> Tensor:
    physical = torch.empty([shape[dim] for dim in order], **options)
    return physical.permute([list(order).index(dim) for dim in range(len(shape))])


@transcribes(aten.new_empty_strided)
def new_empty_strided(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], **options: Any
) -> Tensor:
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
