"""Recognises an `assert`, and torch's own `if condition: raise`: checks, not branches."""

import dis
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import sympy
import torch

from refimpl._torch_compat import CONTROL_FLOW_FOLDER, CONTROL_FLOW_VALIDATORS
from refimpl.tracing.origin import is_library

_TORCH = str(Path(torch.__file__).parent)
_PLUMBING = (
    str(Path(__file__).parents[1]),
    torch.__file__,
    str(Path(_TORCH, "fx", "experimental")),
)
_DISTRIBUTIONS = str(Path(_TORCH, "distributions"))
_CONTROL_FLOW = str(Path(_TORCH, CONTROL_FLOW_FOLDER))


def side_that_does_not_raise(question: sympy.Basic) -> bool | None:
    """The only answer with which the Python that is asking goes on, if that Python is torch's."""
    callee = sys._getframe(1)
    while callee.f_back is not None and callee.f_back.f_code.co_filename.startswith(_PLUMBING):
        callee = callee.f_back
    frame = callee.f_back
    if frame is None or not frame.f_code.co_filename.startswith(_TORCH):
        return None
    code = frame.f_code
    if code.co_filename.startswith(_CONTROL_FLOW) and code.co_name in CONTROL_FLOW_VALIDATORS:
        return False
    return _surviving_side(code, frame.f_lasti, _may_be_of_items(question, callee))


def side_that_is_valid() -> bool | None:
    """The answer that passes, if `torch.distributions` is asking whether values are valid."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        if frame.f_code.co_filename.startswith(_DISTRIBUTIONS):
            return _surviving_side(frame.f_code, frame.f_lasti, False)
        frame = frame.f_back
    return None


def is_asserted(question: sympy.Basic) -> bool:
    """Whether the user's code is at `assert condition`, or at `assert a.shape == b.shape`."""
    callee = frame = sys._getframe(1)
    while frame.f_back is not None and is_library(frame.f_code.co_filename):
        callee, frame = frame, frame.f_back
    ahead = _after_test(frame.f_code, frame.f_lasti, _may_be_of_items(question, callee))
    if ahead[0].opname == "COMPARE_OP" and ahead[0].argval == "==":
        ahead = ahead[1:]
    jump, following = [*ahead, *ahead][:2]
    fails = following.opname == "LOAD_ASSERTION_ERROR" or following.argval is AssertionError
    return jump.opname.startswith("POP_JUMP") and jump.opname.endswith("TRUE") and fails


def _may_be_of_items(question: sympy.Basic, callee: FrameType) -> bool:
    """Any comparison of two tuples first asks whether their items are equal."""
    return isinstance(question, sympy.Eq) and callee.f_code.co_name == "__bool__"


def _after_test(code: CodeType, offset: int, may_be_of_items: bool) -> list[dis.Instruction]:
    """From Python 3.13 a comparison takes its own truth, ahead of the jump that depends on it."""
    test, *rest = _instructions_from(code, offset)
    takes_truth = test.opname == "COMPARE_OP" and test.argrepr.startswith("bool(")
    return rest if takes_truth and (test.argval == "==" or not may_be_of_items) else [test, *rest]


def _instructions_from(code: CodeType, offset: int) -> list[dis.Instruction]:
    ignored = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
    return [i for i in dis.get_instructions(code) if i.offset >= offset and i.opname not in ignored]


@cache
def _surviving_side(code: CodeType, offset: int, may_be_of_items: bool) -> bool | None:
    jump = _after_test(code, offset, may_be_of_items)[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_on = jump.opname.endswith("TRUE")
    for start, side in ((jump.offset + 1, not jumps_on), (jump.argval, jumps_on)):
        for instruction in _instructions_from(code, start):
            if instruction.opname == "RAISE_VARARGS":
                return not side
            if any(word in instruction.opname for word in ("JUMP", "RETURN", "FOR_ITER", "YIELD")):
                break
    return None
