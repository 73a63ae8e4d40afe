"""The modules of quantisation-aware training, restated with selects for their branches.

Each asks whether it is switched on, has seen data, and is given any. A model has dozens of them, so
their answers would multiply its paths. Those that work by channel also resize their buffers.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from refimpl._torch_compat import (
    has_forward_hooks,
    learnable_fake_quantisers,
    patches,
    quantiser_places,
    without_dispatch_modes,
)
from refimpl.decomps.checks import assume
from refimpl.decomps.operands import check_values
from refimpl.decomps.quantisation import extremes, has_elements
from refimpl.tracing.recording.recorder import Recorder

Forward = Callable[..., Any]


class _Observing(NamedTuple):
    by_channel: bool
    averages: bool


_OBSERVERS = {
    "min_max": _Observing(by_channel=False, averages=False),
    "moving": _Observing(by_channel=False, averages=True),
    "channel_min_max": _Observing(by_channel=True, averages=False),
    "channel_moving": _Observing(by_channel=True, averages=True),
}
_UNOBSERVED = {"min_val": math.inf, "max_val": -math.inf}
_NEUTRAL = {"scale": 1, "zero_point": 0}


@contextmanager
def restated(recorder: Recorder, *, repeats_stores: bool) -> Iterator[None]:
    """`repeats_stores` says whether the caller will repeat what the trace assigns to modules."""
    places = quantiser_places()
    with ExitStack() as stack:
        quantisers = _Quantisers(recorder, places, None if repeats_stores else stack)
        for key, replacement in quantisers.replacements().items():
            if key in places:
                stack.enter_context(patches.swapped(places[key], replacement))
        yield


class _Quantisers:
    """`at_end` is given if the model must be left with the buffers that it has."""

    def __init__(
        self, recorder: Recorder, places: dict[str, patches.Place], at_end: ExitStack | None
    ) -> None:
        self._recorder, self._places, self._at_end = recorder, places, at_end

    def replacements(self) -> dict[str, Forward]:
        return {
            **{key: partial(self._observer, how) for key, how in _OBSERVERS.items()},
            "fake_quantize": self._fake_quantize,
            "fused": self._fused,
            "learnable": self._learnable,
            "histogram": self._histogram,
            "parameters": _parameters,
            "is_valid": lambda original, least, greatest: (
                _count(least) or original(least, greatest)
            ),
        }

    def _observer(
        self, how: _Observing, original: Forward, module: nn.Module, x_orig: Tensor
    ) -> Tensor:
        on = has_elements(x_orig)
        if not how.by_channel or self._has_ranges(module, x_orig, on):
            _observe(module, how, x_orig, on)
        return x_orig

    def _histogram(self, original: Forward, module: nn.Module, x_orig: Tensor) -> NoReturn:
        raise self._recorder.refusal(
            "HistogramObserver searches its bins in Python, which needs their values",
            "Calibrate the model eagerly, or train with MovingAverageMinMaxObserver.",
        )

    def _fake_quantize(self, original: Forward, module: Any, X: Tensor) -> Tensor:
        observes, observer = module.observer_enabled[0] == 1, module.activation_post_process
        if not self._observed(observer, X, observes):
            return original(module, X)
        scale, zero_point = module.calculate_qparams()
        if _count(module.scale) != _count(scale):
            self._resize(module, _NEUTRAL, _count(scale))
        module.scale.copy_(torch.where(observes, scale, module.scale))
        module.zero_point.copy_(torch.where(observes, zero_point, module.zero_point))

        quantises, limits = (
            module.fake_quant_enabled[0] == 1,
            (observer.quant_min, observer.quant_max),
        )
        zero_point = torch.where(quantises, module.zero_point, observer.quant_min)
        if module.is_per_channel:
            axis = module.ch_axis
            y = torch.fake_quantize_per_channel_affine(X, module.scale, zero_point, axis, *limits)
        else:
            y = torch.fake_quantize_per_tensor_affine(X, module.scale, zero_point, *limits)
        return self._either(quantises, y, X)

    def _fused(self, original: Forward, module: Any, X: Tensor) -> Tensor:
        observer = module.activation_post_process
        if module.is_per_channel and not _count(observer.min_val):
            if not self._has_ranges(observer, X, has_elements(X)):
                return X.clone()
            self._resize(module, _NEUTRAL, _count(observer.min_val))
        return original(module, X)

    def _learnable(self, original: Forward, module: Any, X: Tensor) -> Tensor:
        observes, observer = module.static_enabled[0] == 1, module.activation_post_process
        if not self._observed(observer, X, observes):
            return original(module, X)
        quantises = module.fake_quant_enabled[0] == 1
        scale, zero_point = observer.calculate_qparams()
        scale = torch.where(observes, scale, module.scale.data.clamp(min=module.eps))
        zero_point = torch.where(observes, zero_point, module.zero_point.data)
        if module.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric):
            zero_point = torch.where(quantises, 0, zero_point)
        module.scale.data.copy_(scale)
        module.zero_point.data.copy_(zero_point)

        factor = 1.0
        if module.use_grad_scaling:
            check_values(has_elements(X) | ~quantises, "use_grad_scaling divides by a count of 0")
            factor /= (torch.sym_max(X.numel(), 1) * module.quant_max) ** 0.5
        by_channel = module.qscheme in (torch.per_channel_symmetric, torch.per_channel_affine)
        options = *[module.ch_axis] * by_channel, module.quant_min, module.quant_max, factor
        y = learnable_fake_quantisers[by_channel](X, module.scale, module.zero_point, *options)
        return self._either(quantises, y, X)

    def _observed(self, observer: Any, x: Tensor, on: Tensor) -> bool:
        """Shows `x` to the observer where `on` holds. False if only its own Python can do that."""
        forward = getattr(observer.forward, "__func__", None)
        kinds = [key for key in (*_OBSERVERS, "fixed") if getattr(*self._places[key]) is forward]
        if has_forward_hooks(observer) or not kinds:
            return False
        if (how := _OBSERVERS.get(kinds[0])) is not None:
            on = on & has_elements(x)
            if how.by_channel and not self._has_ranges(observer, x, on):
                return False
            _observe(observer, how, x, on)
        return True

    def _has_ranges(self, observer: Any, x: Tensor, on: Tensor) -> bool:
        """Gives a new observer a range for each channel, unless this call leaves it new."""
        if not _count(observer.min_val):
            if self._at_end is None and not on:
                return False
            self._resize(observer, _UNOBSERVED, int(x.shape[observer.ch_axis]))
        return True

    def _resize(self, module: nn.Module, fills: dict[str, Any], size: int) -> None:
        """A pure function's state has one shape, so its graph takes buffers of the new one."""
        recorder = self._recorder
        for name, fill in fills.items():
            old = getattr(module, name)
            make = partial(torch.full, (size,), fill, dtype=old.dtype, device=old.device)
            if self._at_end is None or recorder.fakes.is_our_fake(old):
                setattr(module, name, make())
                continue
            with without_dispatch_modes():
                new = make()
            if not recorder.weights.substitute(old, new):
                raise recorder.refusal(
                    f"the model reads a quantiser's {name} before its first call resizes it",
                    "Call the model once before tracing it.",
                )
            self._at_end.callback(setattr, module, name, old)
            setattr(module, name, new)

    def _either(self, quantises: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """Switched off, the module returns `x` itself, which only a later write can tell."""
        result = torch.where(quantises, y, x)
        message = "a write reaches the input of a fake quantiser that is switched off"
        self._recorder.sizes.may_alias(result, x, lambda: not assume(quantises.item(), message))  # type: ignore[arg-type]
        return result


def _count(buffer: Tensor) -> int:
    """`compile` lets a size vary once it has changed. These change only once, so this fixes it."""
    return int(buffer.numel())


def _is_unobserved(least: Tensor, greatest: Tensor) -> Tensor:
    return (least == math.inf) & (greatest == -math.inf)


def _observe(observer: Any, how: _Observing, x: Tensor, on: Tensor) -> None:
    ranges = observer.min_val, observer.max_val
    seen = extremes(x.detach().to(ranges[0].dtype), observer.ch_axis if how.by_channel else None)
    is_first = _is_unobserved(*ranges)
    for running, new, widest in zip(ranges, seen, (torch.minimum, torch.maximum), strict=True):
        if how.averages:
            moved = running + observer.averaging_constant * (new - running)
            new = torch.where(is_first, new, moved)
        else:
            new = widest(new, running)
        running.copy_(torch.where(on, new, running))


def _parameters(original: Forward, observer: nn.Module, min_val: Tensor, max_val: Tensor) -> object:
    """Given vectors, torch's own formula asks for no value once the range counts as valid."""
    if not _count(min_val):
        return original(observer, min_val, max_val)
    least, greatest = torch.atleast_1d(min_val, max_val)
    is_new = _is_unobserved(least, greatest)
    check_values(is_new | ~(least > greatest), "an observer's minimum exceeds its maximum")
    scale, zero_point = original(observer, *(x.masked_fill(is_new, 0) for x in (least, greatest)))
    return scale.masked_fill(is_new, 1), zero_point.masked_fill(is_new, 0)
