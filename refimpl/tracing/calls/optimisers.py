"""Lets torch's optimisers, clipping and `zero_grad` run as they do in eager, on one path.

A skipped expert's weight has a gradient in some calls only. That code gets one all the same, and
what it then did to the weight and its state is taken back where there was none.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import SymBool, Tensor

from refimpl._torch_compat import optimisers, patches
from refimpl.tracing.recording.held_gradients import HeldGradients

_MODES = ("refimpl.", "torch.overrides", "torch.utils._device")


@contextmanager
def as_in_eager(held: HeldGradients) -> Iterator[None]:
    swaps: list[patches.Swap] = [
        *((place, partial(_update, held)) for place in optimisers.UPDATES),
        (optimisers.ADD_QUOTIENTS, _with_scalars_stacked),
        (optimisers.TOTAL_NORM, partial(_total_norm, held)),
        *((place, _as_float64) for place in optimisers.NUMBER_READERS),
    ]
    with ExitStack() as stack:
        for swap in swaps:
            stack.enter_context(patches.swapped(*swap))
        yield


def must_know(leaf: Tensor) -> bool:
    """Whether the code that is reading `leaf.grad` has to be told if it is None."""
    frame = _reader()
    if (found := optimisers.gathering(frame)) is None:
        return not optimisers.clips_or_clears(frame)
    optimiser, group = found
    is_stateless = isinstance(optimiser, torch.optim.SGD) and not group["momentum"]
    # The first step makes a parameter's state, which no select can take back.
    return not (is_stateless or optimiser.state.get(leaf))


def as_tensor(flag: bool | SymBool) -> Tensor:
    return torch.scalar_tensor(torch.sym_ite(flag, 1, 0), dtype=torch.bool)


def _reader() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_code.co_name == "__torch_function__"
        or frame.f_globals.get("__name__", "").startswith(_MODES)
    ):
        frame = frame.f_back
    return frame


def _as_float64(
    original: Callable[[Callable[..., object]], Callable[..., object]], number: object
) -> object:
    """Eager has a Python float here. Adam's `1 - 0.999**step` would keep four digits in float32."""
    return number.double() if isinstance(number, Tensor) else number


def _with_scalars_stacked(
    original: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """Adamax passes a list of those tensors, where the op takes one tensor or a list of floats."""
    if len(args) == 4 and isinstance(args[3], list) and all(map(torch.is_tensor, args[3])):
        args = (*args[:3], torch.stack(args[3]))
    return original(*args, **kwargs)


def _update(
    held: HeldGradients, original: Callable[..., None], *args: Any, **kwargs: object
) -> None:
    flags, (parameters, gradients, *others) = held.uncertain(), args
    lists = [x for x in (parameters, *others, *kwargs.values()) if isinstance(x, list) and x]
    before = [
        (flags[id(gradient)], [(x[i], x[i].clone()) for x in lists if isinstance(x[i], Tensor)])
        for i, gradient in enumerate(gradients)
        if id(gradient) in flags
    ]
    original(*args, **kwargs)
    for flag, pairs in before:
        is_there = as_tensor(flag)
        for tensor, old in pairs:
            tensor.copy_(torch.where(is_there, tensor, old))


def _total_norm(
    held: HeldGradients,
    original: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Zeros add nothing to a norm, unless its order is negative."""
    flags, tensors = held.uncertain(), [tensors] if isinstance(tensors, Tensor) else tensors
    if float(norm_type) < 0:
        counted = [x for x in tensors if flags.get(id(x), True)]
    else:
        counted = [x.where(as_tensor(flags[id(x)]), 0) if id(x) in flags else x for x in tensors]
    return original(counted, norm_type, *args, **kwargs)
