"""A call that one of a stand-in's own methods makes runs eagerly if it must be refused.

The methods aren't wrapped, since frameworks compare them with their base class's. The stack tells
who is calling instead.
"""

import sys
import warnings
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn
from torch.fx import GraphModule

from refimpl._torch_compat import Args, Kwargs, active_observer
from refimpl.errors import BoundError, TraceError, UnsupportedError
from refimpl.tracing.recording.opaque import opaque_gradients

_OF_EVERY_MODULE = frozenset(dir(nn.Module))
_MOST_REFUSALS = 256

# A backward pass can't go back to eager, so such a call must be refused before it runs.
_NEEDS_GRADIENTS: ContextVar[bool] = ContextVar("needs gradients", default=False)
# The `__dict__` of the model that is running eagerly, which any stand-in for it shares.
_EAGER: ContextVar[object] = ContextVar("eager", default=None)
_OPAQUE: WeakKeyDictionary[GraphModule, list[str]] = WeakKeyDictionary()


class Methods:
    """Those of a stand-in, and of the stand-ins for its parts.

    It remembers what was refused, or a loop in `generate` would trace again for each token.
    """

    def __init__(self) -> None:
        self._stand_ins: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._names: set[str] = set()
        self._refused: set[Hashable] = set()
        self._has_warned = False

    def add(self, stand_in: nn.Module) -> None:
        self._stand_ins[id(stand_in)] = stand_in
        self._names |= set(dir(stand_in.__class__)) - _OF_EVERY_MODULE

    def are_running(self) -> bool:
        return bool(self._frames())

    def hands_on_to(self, part: nn.Module) -> bool:
        """Whether a method is running that may call its namesake in `part`, as an adapter's do."""
        codes = [frame.f_code for frame in self._frames() if self._is_own(frame)]
        # Whoever calls a getter wants the part itself.
        if codes and codes[-1].co_name.startswith("get_"):
            return False
        return any(x.co_name in x.co_names and hasattr(part, x.co_name) for x in codes)

    def call(
        self,
        stand_in: nn.Module,
        compiled: Callable[..., object],
        eager: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        if _EAGER.get() is vars(stand_in):
            return eager(*args, **kwargs)
        frames = self._frames()
        if not frames:
            return compiled(*args, **kwargs)
        modes = stand_in.training, torch.is_grad_enabled()
        kind = frames[-1].f_code.co_name, id(compiled), modes, _outline(args, kwargs)
        if what := active_observer():
            self._warn(frames, UnsupportedError(f"{what} doesn't pass through a compiled call"))
        elif kind not in self._refused:
            token = _NEEDS_GRADIENTS.set(True)
            try:
                return compiled(*args, **kwargs)
            except (TraceError, UnsupportedError, BoundError) as error:
                self._warn(frames, error)
                # A bound is a matter of this call's data, and costs no trace to meet again.
                if not isinstance(error, BoundError) and len(self._refused) < _MOST_REFUSALS:
                    self._refused.add(kind)
            finally:
                _NEEDS_GRADIENTS.reset(token)
        running = _EAGER.set(vars(stand_in))
        try:
            return eager(*args, **kwargs)
        finally:
            _EAGER.reset(running)

    def _frames(self) -> list[FrameType]:
        """Those from the stand-in's caller out to the outermost of its methods."""
        frames, count, names = [], 0, self._names
        frame = sys._getframe(2).f_back if names else None
        while frame is not None:
            frames.append(frame)
            if frame.f_code.co_name in names and self._is_own(frame):
                count = len(frames)
            frame = frame.f_back
        return frames[:count]

    def _is_own(self, frame: FrameType) -> bool:
        return frame.f_code.co_name in self._names and id(self_of(frame)) in self._stand_ins

    def _warn(self, frames: list[FrameType], error: Exception) -> None:
        if not self._has_warned:
            own = [frame for frame in frames if self._is_own(frame)]
            method = next((x for x in own if not x.f_code.co_name.startswith("_")), own[-1])
            warnings.warn(
                f"{method.f_code.co_qualname} runs the model eagerly, because "
                f"refimpl.compile refuses its call. {type(error).__name__}: {error}",
                stacklevel=frames.index(method) + 4,
            )
            self._has_warned = True


def self_of(frame: FrameType) -> object:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def reject_opaque_gradients(graph: GraphModule) -> None:
    """For a program that is about to be recorded for autograd."""
    if _NEEDS_GRADIENTS.get():
        if graph not in _OPAQUE:
            _OPAQUE[graph] = opaque_gradients(graph)
        if names := _OPAQUE[graph]:
            raise UnsupportedError(
                f"the gradient of {names[0]} is Python code that the trace doesn't hold"
            )


def _outline(args: Args, kwargs: Kwargs) -> tuple[Hashable, ...]:
    """What tells calls apart, but for their sizes and their data."""
    given = (*enumerate(args), *kwargs.items())
    return tuple([(key, x if type(x) in (bool, str) else type(x)) for key, x in given])
