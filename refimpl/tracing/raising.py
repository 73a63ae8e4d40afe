"""Recognises torch's own `if condition: raise ...`, which is a check and not a branch."""

import dis
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import torch

_TORCH = str(Path(torch.__file__).parent)
_PLUMBING = (
    str(Path(__file__).parent),
    torch.__file__,
    str(Path(_TORCH, "fx", "experimental")),
)
_CONTROL_FLOW = str(Path(_TORCH, "_higher_order_ops"))
# `map` and the scans validate with `if any(... for ...): raise`.
_VALIDATORS = ("_validate_input", "map")


def side_that_does_not_raise() -> bool | None:
    """The only answer with which the Python that is asking goes on, if that Python is torch's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    if frame is None or not frame.f_code.co_filename.startswith(_TORCH):
        return None
    caller = (frame.f_back or frame).f_code
    if caller.co_filename.startswith(_CONTROL_FLOW) and caller.co_name in _VALIDATORS:
        return False
    return _surviving_side(frame.f_code, frame.f_lasti)


@cache
def _surviving_side(code: CodeType, offset: int) -> bool | None:
    instructions = list(dis.get_instructions(code))
    ignored = ("TO_BOOL", "EXTENDED_ARG")
    jump = next(i for i in instructions if i.offset >= offset and i.opname not in ignored)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_on = jump.opname.endswith("TRUE")
    for start, side in ((jump.offset + 1, not jumps_on), (jump.argval, jumps_on)):
        for instruction in (i for i in instructions if i.offset >= start):
            if instruction.opname == "RAISE_VARARGS":
                return not side
            if any(word in instruction.opname for word in ("JUMP", "RETURN", "FOR_ITER", "YIELD")):
                break
    return None
