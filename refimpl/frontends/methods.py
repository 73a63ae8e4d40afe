"""A call that one of a stand-in's own methods makes runs eagerly if it must be refused.

The methods aren't wrapped, since frameworks compare them with their base class's. The stack tells
who is calling instead.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.fx import GraphModule

from refimpl.errors import BoundError, TraceError, UnsupportedError
from refimpl.tracing.recording.opaque import opaque_gradients

_OF_EVERY_MODULE = frozenset(dir(nn.Module))
_MOST_REFUSALS = 256

# A backward pass can't go back to eager, so such a call must be refused before it runs.
_NEEDS_GRADIENTS: ContextVar[bool] = ContextVar("needs gradients", default=False)
# The model that is running eagerly. It may be a stand-in too.
_EAGER: ContextVar[Any] = ContextVar("eager", default=None)
_OPAQUE: WeakKeyDictionary[GraphModule, list[str]] = WeakKeyDictionary()


class Methods:
    """Remembers what was refused, or a loop in `generate` would trace again for each token."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = frozenset(dir(model.__class__)) - _OF_EVERY_MODULE
        self._refused: set[Any] = set()
        self._has_warned = False

    def call(
        self, stand_in: nn.Module, compiled: Callable[..., Any], eager: Any, args: Any, kwargs: Any
    ) -> Any:
        if _EAGER.get() is stand_in:
            return self._eagerly(eager, args, kwargs)
        frames = self._frames(stand_in) if self._names else []
        if not frames:
            return compiled(*args, **kwargs)
        method = frames[-1].f_code.co_name
        kind = method, stand_in.training, torch.is_grad_enabled(), _outline(args, kwargs)
        if kind not in self._refused:
            token = _NEEDS_GRADIENTS.set(True)
            try:
                if torch.is_grad_enabled():
                    _reject_second_derivatives(frames)
                return compiled(*args, **kwargs)
            except (TraceError, UnsupportedError, BoundError) as error:
                self._warn(method, error, len(frames))
                # A bound is a matter of this call's data, and costs no trace to meet again.
                if not isinstance(error, BoundError) and len(self._refused) < _MOST_REFUSALS:
                    self._refused.add(kind)
            finally:
                _NEEDS_GRADIENTS.reset(token)
        return self._eagerly(eager, args, kwargs)

    def _frames(self, stand_in: nn.Module) -> list[FrameType]:
        """Those from the caller of `forward` out to the outermost of the stand-in's methods."""
        frames, count, names = [], 0, self._names
        frame: FrameType | None = sys._getframe(3)
        while frame is not None:
            frames.append(frame)
            if frame.f_code.co_name in names and is_method_of(frame, stand_in):
                count = len(frames)
            frame = frame.f_back
        return frames[:count]

    def _eagerly(self, eager: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        token = _EAGER.set(self._model)
        try:
            return eager(*args, **kwargs)
        finally:
            _EAGER.reset(token)

    def _warn(self, method: str, error: Exception, depth: int) -> None:
        if not self._has_warned:
            warnings.warn(
                f"{self._model.__class__.__name__}.{method} runs the model eagerly, because "
                f"refimpl.compile refuses its call. {type(error).__name__}: {error}",
                stacklevel=depth + 4,
            )
            self._has_warned = True


def is_method_of(frame: FrameType, module: nn.Module) -> bool:
    code = frame.f_code
    return code.co_argcount > 0 and frame.f_locals.get(code.co_varnames[0]) is module


def reject_opaque_gradients(graph: GraphModule) -> None:
    """For a program that is about to be recorded for autograd."""
    if _NEEDS_GRADIENTS.get():
        if graph not in _OPAQUE:
            _OPAQUE[graph] = opaque_gradients(graph)
        if names := _OPAQUE[graph]:
            raise UnsupportedError(
                f"the gradient of {names[0]} is Python code that the trace doesn't hold"
            )


def _reject_second_derivatives(frames: list[FrameType]) -> None:
    """Only the callers' code can show in time that they will ask for one."""
    for frame in frames:
        if "create_graph" in _keywords(frame):
            raise UnsupportedError(
                f"{frame.f_code.co_name} passes create_graph, and a compiled model has first "
                "derivatives only"
            )


def _keywords(frame: FrameType) -> Iterator[Any]:
    return (name for each in frame.f_code.co_consts if type(each) is tuple for name in each)


def _outline(args: Any, kwargs: Any) -> tuple[Any, ...]:
    """What tells calls apart, but for their sizes and their data."""
    given = (*enumerate(args), *kwargs.items())
    return tuple([(key, x if type(x) in (bool, str) else type(x)) for key, x in given])
