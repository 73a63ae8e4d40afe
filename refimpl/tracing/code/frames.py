"""Follows the model's own Python frames, instruction by instruction, while it is traced."""

import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol

from refimpl._torch_compat import HigherOrderOperator
from refimpl.tracing.code.bytecode import listing_of, position_of
from refimpl.tracing.origin import is_library


def users_frame() -> FrameType:
    """The innermost frame of the model's code, or the outermost frame if there is none."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


class Line(NamedTuple):
    file: str
    number: int

    @classmethod
    def of(cls, frame: FrameType) -> "Line":
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{Path(self.file).name}:{self.number}  {code}"


class Listener(Protocol):
    def called(self, frame: FrameType) -> None: ...

    def stepped(self, frame: FrameType, event: str, value: object) -> None: ...


class FrameWatcher:
    """Tells a listener what the model's frames do, and gives them stand-ins for builtins.

    `len(v)` and `int(t)` force a plain number whatever `v` and `t` do, and replacing `int` in
    `builtins` would break `type(n) is int`. So a stand-in is put in the frame's globals for the
    one instruction that loads the builtin in order to call it.
    """

    def __init__(self, listener: Listener, stand_ins: Mapping[str, Callable[..., object]]) -> None:
        self._listener = listener
        self._stand_ins = stand_ins
        self._lent: tuple[dict[str, object], str] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        # Python 3.12 sends instruction events only if a frame asked before tracing began.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            self._take_back()

    def follow(self, frame: FrameType) -> None:
        frame.f_trace = self._on_step
        frame.f_trace_lines = False
        frame.f_trace_opcodes = True

    def _on_call(self, frame: FrameType, event: str, value: object) -> Any:
        if is_library(frame.f_code.co_filename):
            return None
        self._listener.called(frame)
        if self._stand_ins.keys().isdisjoint(frame.f_code.co_names):
            return None
        self.follow(frame)
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, value: object) -> object:
        self._take_back()
        self._listener.stepped(frame, event, value)
        if event == "opcode":
            name = listing_of(frame.f_code).called_globals.get(position_of(frame)[1], "")
            if name in self._stand_ins and name not in frame.f_globals:
                frame.f_globals[name] = self._stand_ins[name]
                self._lent = frame.f_globals, name
        return self._on_step

    def _take_back(self) -> None:
        if self._lent is not None:
            namespace, name = self._lent
            del namespace[name]
            self._lent = None


@contextmanager
def unwatched() -> Iterator[None]:
    """Runs library code at full speed: a trace function slows every frame down."""
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(watcher)


def unwatched_inside(function: object) -> AbstractContextManager[None]:
    """The body of a `cond` is the model's Python, and all else that torch runs is a library's."""
    return nullcontext() if isinstance(function, HigherOrderOperator) else unwatched()
