"""Notices when the model applies `is` to a run-time bool, which no method can intercept."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType

from torch import SymBool

from refimpl.tracing.code.bytecode import listing_of, position_of
from refimpl.tracing.code.frames import Line


class Bools:
    """A frame's stack can't be read, but an instruction drops a reference to each operand."""

    def __init__(self, compared: Callable[[SymBool, Line], None]) -> None:
        self._compared = compared
        self._given: list[tuple[weakref.ref[SymBool], SymBool, Line]] = []
        self._before: list[int] | None = None

    def give(self, flag: SymBool, line: Line) -> SymBool:
        """A twin of `flag` that only the model holds."""
        twin = SymBool(flag.node)
        self._given.append((weakref.ref(twin), flag, line))
        return twin

    def may_be_tested_in(self, frame: FrameType) -> bool:
        return bool(listing_of(frame.f_code).identity_tests)

    def before_instruction(self, frame: FrameType) -> None:
        if self._given:
            listing, at = position_of(frame)
            if at in listing.identity_tests:
                self._given = [each for each in self._given if each[0]() is not None]
                self._before = self._references()

    def after_instruction(self) -> None:
        before, self._before = self._before, None
        if before is not None:
            for (_, flag, line), old, new in zip(
                self._given, before, self._references(), strict=True
            ):
                if new < old:
                    self._compared(flag, line)

    def _references(self) -> list[int]:
        return [sys.getrefcount(twin()) if twin() is not None else 0 for twin, _, _ in self._given]
