"""Fake quantisation, whose gradient goes straight through the rounding.

Each op adds to its rounded value some terms that are zero, and whose slopes are eager's.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import SymFloat, Tensor

from refimpl._torch_compat import learnable_fake_quantisers
from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import along, as_tensor, check_values, extend, widen, wrap_dim
from refimpl.decomps.registry import replaces, transcribes

aten = torch.ops.aten

# The fused observer's smallest scale, which is just above float16's subnormal numbers.
_LEAST_SCALE = 6.1e-5


def _slope_of_one(x: Tensor) -> Tensor:
    return x - x.detach()


def _clamped(level: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The nearest level in the range, and whether it was there already. NaN takes the lowest."""
    check(low <= high, "fake quantisation: quant_min must not exceed quant_max")
    clamped = torch.where(level >= low, level, low).clamp(max=high)
    return clamped, clamped == level


def _quantised(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, *, adds_first: bool = False
) -> tuple[Tensor, Tensor]:
    """`adds_first` says whether the zero point is added before the rounding, which moves a tie."""
    check(x.is_floating_point(), f"fake quantisation needs floats, and got {x.dtype}")
    wide, scale, zero_point = widen(x), scale.detach().float(), zero_point.detach().float()
    # A quotient can differ from this in its last bit, and then round to the other level.
    steps = wide.detach() * scale.reciprocal()
    level = (steps + zero_point).round() if adds_first else steps.round() + zero_point
    level, inside = _clamped(level, low, high)
    value = (level - zero_point) * scale + torch.where(inside, _slope_of_one(wide), 0)
    return value.to(x.dtype), inside


def _single(x: Tensor) -> Tensor:
    check(x.numel() == 1, "fake quantisation per tensor takes one scale, zero point and switch")
    return x.reshape(())


def _for_each_channel(values: Tensor, x: Tensor, axis: int) -> Tensor:
    check(0 <= axis < x.ndim, f"fake quantisation: the input has no axis {axis}")
    message = "fake quantisation needs a scale and a zero point for each channel"
    check(values.ndim == 1, message)
    check(values.shape[0] == x.shape[axis], message)
    return along(values, axis, x.ndim)


def _switched(on: Tensor, x: Tensor, value: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(on, value, x), inside | ~on


@transcribes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(
    x: Tensor, scale: float, zero_point: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    check(low <= zero_point <= high, "fake quantisation: the zero point is outside the range")
    numbers = (as_tensor(each, x, torch.float32) for each in (scale, zero_point))
    return _quantised(x, next(numbers), next(numbers), low, high)


@transcribes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if(
    x: Tensor, scale: Tensor, zero_point: Tensor, on: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    results = _quantised(x, _single(scale), _single(zero_point).int(), low, high)
    return _switched(_single(on) != 0, x, *results)


@transcribes(aten.fake_quantize_per_tensor_affine.tensor_qparams)
def per_tensor_by_tensors(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int
) -> Tensor:
    return _quantised(x, _single(scale), _single(zero_point).int(), low, high)[0]


@transcribes(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    check(scale.dtype in (torch.float32, torch.bfloat16), f"the scale can't be {scale.dtype}")
    is_float = zero_point.dtype in (torch.float32, torch.float16)
    check(is_float or zero_point.dtype == torch.int32, f"a zero point can't be {zero_point.dtype}")
    if not is_float:
        check(zero_point.numel() >= 1, "fake quantisation: there is no channel")
        in_range = (zero_point >= low) & (zero_point <= high)
        check_values(in_range, "fake quantisation: a zero point is outside the range")
    scale, zero_point = (_for_each_channel(each, x, axis) for each in (scale, zero_point))
    return _quantised(x, scale, zero_point, low, high, adds_first=is_float)


def _learnt(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    seen_backward: Tensor,
    low: int,
    high: int,
    factor: float,
) -> Tensor:
    """Eager's backward pass rounds in a way of its own, with the zero point `seen_backward`."""
    value, _ = _quantised(x.detach(), scale, zero_point.round().clamp(low, high), low, high)
    plain, step, origin = (widen(each.detach()) for each in (x, scale, seen_backward))
    level, inside = _clamped((origin + plain * step.reciprocal()).round(), low, high)
    error = ((level - origin) * step - plain) * step.reciprocal()
    by_scale = torch.where(inside, error, level - origin) * _slope_of_one(scale)
    by_zero_point = torch.where(inside, 0, -step) * _slope_of_one(zero_point)
    slopes = torch.where(inside, _slope_of_one(x), 0) + (by_scale + by_zero_point) * factor
    return value + slopes.to(x.dtype)


@transcribes(aten._fake_quantize_learnable_per_tensor_affine.default)
def learnt_per_tensor(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, grad_factor: float = 1.0
) -> Tensor:
    scale, zero_point = scale[0], zero_point[0]
    seen_backward = (zero_point + 0.5).clamp(low, high).trunc()
    return _learnt(x, scale, zero_point, seen_backward, low, high, grad_factor)


@transcribes(aten._fake_quantize_learnable_per_channel_affine.default)
def learnt_per_channel(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    low: int,
    high: int,
    grad_factor: float = 1.0,
) -> Tensor:
    scale, zero_point = (_for_each_channel(each, x, axis) for each in (scale, zero_point))
    seen_backward = zero_point.round().clamp(low, high)
    return _learnt(x, scale, zero_point, seen_backward, low, high, grad_factor)


def _with_run_time_factor(
    function: Callable[..., Tensor], transcription: Callable[..., Tensor]
) -> None:
    """The usual factor depends on the number of elements, and the schema has a plain float."""

    @replaces(function)
    def call(*args: object, **kwargs: object) -> Any:
        factor = kwargs.get("grad_factor", args[-1] if args else None)
        if kwargs.keys() - {"grad_factor"} or not isinstance(factor, SymFloat):
            return NotImplemented
        return transcription(*args, **kwargs)


_with_run_time_factor(learnable_fake_quantisers[0], learnt_per_tensor)
_with_run_time_factor(learnable_fake_quantisers[1], learnt_per_channel)


def extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """The least and the greatest, of each channel or of all. Of nothing they are inf and -inf."""
    kept = None if axis is None else wrap_dim(axis, x.ndim)
    dims = [dim for dim in range(x.ndim) if dim != kept]
    least = greatest = x.detach()
    if filled := [dim for dim in dims if known(x.shape[dim] >= 1)]:
        least, greatest = least.amin(filled, keepdim=True), greatest.amax(filled, keepdim=True)
    for dim in (dim for dim in dims if dim not in filled):
        least = extend(least, dim, math.inf, after=1).amin(dim, keepdim=True)
        greatest = extend(greatest, dim, -math.inf, after=1).amax(dim, keepdim=True)
    shape = [] if kept is None else [x.shape[kept]]
    return least.reshape(shape), greatest.reshape(shape)


def has_elements(x: Tensor) -> Tensor:
    return as_tensor(x.numel(), x, torch.int64) > 0


def _nearest_level(start: int, distance: Tensor, scale: Tensor) -> Tensor:
    """`start + distance / scale`, rounded as in float64, which an accelerator may lack.

    For a range such as [-1, 1] the quotient is a hair from a tie. The remainder is exact.
    """
    rest = torch.fmod(distance, scale)
    whole = start + ((distance - rest) / scale).round()
    twice = 2 * rest.abs()
    return whole + rest.sign() * ((twice > scale) | ((twice == scale) & (whole % 2 == 1)))


def _fitted(
    least: Tensor, greatest: Tensor, low: int, high: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """The scale and zero point of the fused op, which are not those of the Python observers."""
    steps, centred = high - low, (least < 0) & (greatest > 0) & symmetric
    if symmetric:
        below, above = -(steps // 2 + 1), steps // 2
        widest = torch.maximum(least / below, greatest / above)
        least = torch.where(centred, widest * below, least)
        greatest = torch.where(centred, widest * above, greatest)
    least, greatest = least.clamp(max=0), greatest.clamp(min=0)
    natural = (greatest - least) / steps
    natural = torch.where(natural.reciprocal().isinf(), 0.1, natural)
    scale = natural.clamp(min=_LEAST_SCALE)
    least, greatest = least * (scale / natural), greatest * (scale / natural)
    from_least = abs(low) - least / scale < abs(high) + greatest / scale
    zero_point = torch.where(
        from_least, _nearest_level(low, -least, scale), _nearest_level(high, -greatest, scale)
    )
    zero_point = torch.where(centred, round((low + high) / 2), zero_point)
    return scale, _clamped(zero_point, low, high)[0]


@transcribes(aten._fused_moving_avg_obs_fq_helper_functional.default)
def observed_and_quantised(
    x: Tensor,
    observes: Tensor,
    quantises: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    per_row: bool = False,
    symmetric: bool = False,
) -> tuple[Tensor, ...]:
    """Selects by its two switches, so it never asks for their values."""
    check(axis < x.ndim, f"fused fake quantisation: the input has no axis {axis}")
    check(axis == 0 or not per_row, "fused fake quantisation per channel takes only axis 0")
    observes, quantises = _single(observes) != 0, _single(quantises) != 0
    check_values(has_elements(x) | ~observes, "fused fake quantisation: nothing to observe")

    def averaged(running: Tensor, new: Tensor) -> Tensor:
        new = new.to(running.dtype)
        moved = torch.where(running.isinf(), new, running + rate * (new - running))
        return torch.where(observes, moved, running)

    least, greatest = extremes(x, axis if per_row else None)
    running_min, running_max = averaged(running_min, least), averaged(running_max, greatest)
    fitted = _fitted(running_min, running_max, low, high, symmetric)
    scale, zero_point = (
        torch.where(quantises, new.to(old.dtype), old)
        for new, old in zip(fitted, (scale, zero_point), strict=True)
    )
    step, origin = (_for_each_channel(each, x, 0) if per_row else _single(each) for each in fitted)
    results = _switched(quantises, x, *_quantised(x, step, origin, low, high))
    return *results, running_min, running_max, scale, zero_point


@transcribes(aten.fused_moving_avg_obs_fake_quant.default)
def fused(x: Tensor, observes: Tensor, quantises: Tensor, *state_and_options: Any) -> Tensor:
    """An empty input changes nothing. It turns both switches off, where eager asks."""
    switches = (each * has_elements(x) for each in (observes, quantises))
    running_min, running_max, scale, zero_point, _, _, _, axis, *flags = state_and_options
    if flags and flags[0] and running_min.numel() == 0:
        if known(x.numel() == 0):
            return x.clone()
        running_min.resize_(x.shape[axis]).fill_(math.inf)
        running_max.resize_(x.shape[axis]).fill_(-math.inf)
        scale.resize_(x.shape[axis])
        zero_point.resize_(x.shape[axis])
    return aten._fused_moving_avg_obs_fq_helper(x, *switches, *state_and_options)[0]
