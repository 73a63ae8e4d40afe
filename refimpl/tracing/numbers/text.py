"""Tells a message, which needs no run-time value in it, from text that the model goes on to use."""

import dis
import re
import sys
from itertools import accumulate
from types import FrameType

from refimpl.tracing.code.bytecode import Listing, listing_of, position_of

UNKNOWN_TEXT = "<a run-time value>"

_REPORTS = re.compile(
    r"(.*\.)?(p?print|debug|info|warn(ing)?(_once)?|error|critical|exception|log|set_description)"
    r"|.*(stdout|stderr|tqdm)\.write"
)
_CHECKS = re.compile(r"check|assert")
_KEEPS = re.compile(
    r"(.*\.)?(append(left)?|add|extend|insert|update|setdefault|put(_nowait)?|write(lines)?|remove|discard"
    r"|pop|\w*push|insort|send|dump|setattr|delattr|exec|__\w+__|register_\w+|add_module)"
)
_TAKES_OPERAND = ("LOAD_ATTR", "LOAD_METHOD", "CALL", "PRECALL", "BINARY_")
_BUILDS_TEXT = ("FORMAT_", "CONVERT_VALUE", "BUILD_STRING", "BINARY_OP")
_CARRIES = (*_BUILDS_TEXT, "LOAD_", "PUSH_NULL", "KW_NAMES", "BUILD_", "NOP")


def words_an_error(users: FrameType) -> bool:
    """Whether the model's frame, or a library's that it called, is on its way to a `raise`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not users.f_back:
        listing, at = position_of(frame)
        if listing.leads_to_raise(at):
            return True
        frame = frame.f_back
    return False


def is_only_reported(listing: Listing, at: int, depth: int = 2) -> bool:
    """Whether the text that `at` leaves on the stack goes to a report, and nowhere else.

    A call whose result is dropped is one, unless it is a container's. If it runs the model's own
    Python, `keeps_text` then judges that.
    """
    height, is_inspected = 1, False
    while not _is_dropped_call(listing, at):
        if not listing.falls_through(at):
            return False
        at += 1
        step = listing.instructions[at]
        if step.opname == "STORE_FAST" and height == 1:
            return not is_inspected and depth > 0 and _only_reports(listing, step.argval, depth - 1)
        height += _effect(step)
        if height <= 1 and not _is_dropped_call(listing, at):
            if not step.opname.startswith((*_CARRIES, "CALL", "PRECALL")):
                return False
            is_inspected |= not step.opname.startswith((*_BUILDS_TEXT, "BUILD_TUPLE"))
            height = 1
    callee = _callee(listing, at + (listing.name(at) == "PRECALL"))
    if _REPORTS.fullmatch(callee):
        return True
    return not (is_inspected or _KEEPS.fullmatch(callee))


def keeps_text(frame: FrameType) -> bool:
    """Whether a function that has just been given a placeholder may do more than report it."""
    code = frame.f_code
    if _CHECKS.search(code.co_name):
        return False
    given = [name for name, value in frame.f_locals.items() if _holds_placeholder(value)]
    listing = listing_of(code)
    return any(name in code.co_cellvars or not _only_reports(listing, name, 2) for name in given)


def _holds_placeholder(value: object) -> bool:
    if type(value) is tuple or type(value) is dict:
        items = value.values() if type(value) is dict else value
        return any(type(item) is str and UNKNOWN_TEXT in item for item in items)
    return type(value) is str and UNKNOWN_TEXT in value


def _only_reports(listing: Listing, local: str, depth: int) -> bool:
    reads = (at for at in range(len(listing.instructions)) if local in listing.reads(at))
    return all(listing.leads_to_raise(at) or is_only_reported(listing, at, depth) for at in reads)


def _is_dropped_call(listing: Listing, at: int) -> bool:
    at += listing.name(at) == "PRECALL"
    return listing.name(at).startswith("CALL") and listing.name(at + 1) == "POP_TOP"


def _callee(listing: Listing, call: int) -> str:
    """The names in the expression that is called at `call`, joined by dots."""
    steps, start, height = listing.instructions, call + 1, 0
    while (height < 1 or listing.name(start).startswith(_TAKES_OPERAND)) and start > 0:
        start -= 1
        height += _effect(steps[start])
    # The callable takes two places on the stack, and each argument lies above them.
    steps = steps[start:call]
    return ".".join(
        str(step.argval)
        for step, height in zip(steps, accumulate(map(_effect, steps)), strict=True)
        if step.opname.startswith("LOAD_") and "CONST" not in step.opname and height <= 2
    )


def _effect(step: dis.Instruction) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=False)
