"""Tells whether the model would catch an error that is raised now."""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from refimpl.tracing.origin import is_library

_RUN_TIME_ERRORS = (RuntimeError, IndexError, ValueError, ArithmeticError)
_ANY_ERROR = ("BaseException",)

Name = tuple[str, ...]


def is_handled(outermost: FrameType | None, must_go_on: bool) -> bool:
    """Whether one of the model's frames below `outermost` is in a `try` that may catch it.

    With `must_go_on`, a clause that only raises again doesn't count.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        code = frame.f_code
        if code.co_exceptiontable and not is_library(code.co_filename):
            kinds = (_look_up(name, frame) for name in _caught_at(code, frame.f_lasti, must_go_on))
            if any(map(_may_be_raised_at_run_time, kinds)):
                return True
        frame = frame.f_back
    return False


def _look_up(name: Name, frame: FrameType) -> object:
    found = frame.f_globals.get(name[0], frame.f_builtins.get(name[0]))
    for attribute in name[1:]:
        found = getattr(found, attribute, None)
    return found


def _may_be_raised_at_run_time(kind: object) -> bool:
    """True of what isn't a class, such as a local's tuple of them, since there is no telling."""
    if not isinstance(kind, type):
        return True
    return any(issubclass(kind, each) or issubclass(each, kind) for each in _RUN_TIME_ERRORS)


@lru_cache(maxsize=4096)
def _caught_at(code: CodeType, offset: int, must_go_on: bool) -> tuple[Name, ...]:
    """What the `except` clauses around `offset` name."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    names: list[Name] = []
    seen = set()
    while entry := next((e for e in entries if e.start <= offset < e.end and e not in seen), None):
        seen.add(entry)
        offset = entry.target
        handler = [each for each in instructions if each.offset >= offset]
        if handler[0].opname != "PUSH_EXC_INFO":
            continue
        if handler[1].opname == "WITH_EXCEPT_START":
            names += [_ANY_ERROR] * ("suppress" in code.co_names)
        else:
            names += _clauses(handler[1:], must_go_on)
    return tuple(names)


def _clauses(handler: list[dis.Instruction], must_go_on: bool) -> list[Name]:
    if handler[0].opname == "POP_TOP":
        return [_ANY_ERROR] if not must_go_on or _goes_on(handler) else []
    names: list[Name] = []
    for at, step in enumerate(handler):
        if step.opname == "CHECK_EXC_MATCH":
            others = [each for each in handler if each.offset >= handler[at + 1].argval]
            counts = not must_go_on or _goes_on(handler[at + 2 :])
            return (names if counts else []) + _clauses(others, must_go_on)
        if step.opname == "LOAD_ATTR" and names:
            names[-1] += (step.argval,)
        elif step.opname.startswith("LOAD_"):
            names.append((str(step.argval),))
        elif step.opname != "BUILD_TUPLE":
            break
    return []


def _goes_on(body: list[dis.Instruction]) -> bool:
    ends = ("RAISE_VARARGS", "POP_EXCEPT")
    first = next((x.opname for x in body if x.opname in ends or "JUMP" in x.opname), "")
    return first != "RAISE_VARARGS"
