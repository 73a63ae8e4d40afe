"""Notices when the model applies `is` to a stand-in, which no method can intercept."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType

from refimpl.tracing.code.bytecode import listing_of, position_of


class Identities:
    """A frame's stack can't be read, but an instruction drops a reference to each operand."""

    def __init__(self) -> None:
        self._given: list[tuple[weakref.ref[object], Callable[[], None]]] = []
        self._before: list[int] | None = None

    def watch(self, stand_in: object, compared: Callable[[], None]) -> None:
        self._given.append((weakref.ref(stand_in), compared))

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
            for (_, compared), old, new in zip(
                self._given, before, self._references(), strict=True
            ):
                if new < old:
                    compared()

    def _references(self) -> list[int]:
        return [sys.getrefcount(ref()) if ref() is not None else 0 for ref, _ in self._given]
