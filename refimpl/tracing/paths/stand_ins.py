"""Python's builtins for run-time numbers: each keeps a number symbolic, or asks for its value."""

import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.overrides import TorchFunctionMode

from refimpl._torch_compat import FakeTensor, HigherOrderOperator
from refimpl.decomps.checks import check
from refimpl.decomps.recurrent import sequences_in
from refimpl.tracing.paths import loops
from refimpl.tracing.paths.bytecode import position_of
from refimpl.tracing.paths.frames import is_users, unwatched, users_frame
from refimpl.tracing.paths.lists import SomeOf
from refimpl.tracing.scope import swapped

if TYPE_CHECKING:
    from refimpl.tracing.paths.chooser import Chooser

UNKNOWN_TEXT = "<a run-time value>"

_PLAIN_TYPES: dict[type, type] = {SymInt: int, SymFloat: float, SymBool: bool, SomeOf: list}
_MATH = ("exp", "log", "log10", "log1p", "log2", "isnan", "isinf", "isfinite")


class StandIns(TorchFunctionMode):
    """`used` tells whether the model got a stand-in where eager would have had a plain value."""

    def __init__(self, chooser: "Chooser", symbolic: bool) -> None:
        super().__init__()
        self._chooser, self.symbolic = chooser, symbolic
        self.used = False
        self.builtins: dict[str, Callable[..., Any]] = {
            "isinstance": _isinstance,
            "type": _type,
            "range": self._range,
            "sum": _sum,
        }
        if symbolic:
            self.builtins |= {"len": self._len, "int": self._int, "float": self._float}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in _MATH:
                stack.enter_context(swapped(math, name, partial(_on_tensor, name)))
            stack.enter_context(swapped(SymFloat, "__bool__", lambda _, x: bool(x != 0)))
            stack.enter_context(swapped(SymFloat, "__ne__", _differs))
            stack.enter_context(swapped(FakeTensor, "tolist", self._tolist))
            for kind in (SymInt, SymFloat, SymBool):
                for name in ("__format__", "__str__", "__repr__", "__hash__"):
                    stack.enter_context(mock.patch.object(kind, name, self._method(kind, name)))
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The body of a `cond` is the model's Python, and all else from here on is a library's.
        with nullcontext() if isinstance(func, HigherOrderOperator) else unwatched():
            if func is Tensor.__bool__:
                with self._chooser.recorder.calling("bool"):
                    truth = _truth(args[0])
                return bool(truth)
            if func is Tensor.__format__ and args[0].ndim == 0:
                return self._text(users_frame(), args[0].item(), "__format__", args[1])
            if func in (Tensor.__format__, Tensor.__repr__) and (text := self._quote(args[0])):
                return text
            if func is Tensor.unbind and (rows := self._unbind(args[0])):
                return rows
            if func is Tensor.__getitem__ and type(args[1]) is int and args[1] == 0:
                # The recurrent layers read their batch size from a packed sequence in this way.
                count = sequences_in(args[0])
                if count is not None:
                    return torch.full((), count)
            joins = func in (torch.cat, torch.stack) and kwargs.keys() <= {"dim"}
            if joins and type(args[0]) is SomeOf:
                return args[0].joined(func, *args[1:], **kwargs)
            for argument in (*args, *kwargs.values()):
                if type(argument) is SomeOf:
                    argument.settled()
            return func(*args, **kwargs)

    def _quote(self, x: Tensor) -> str | None:
        listing, at = position_of(users_frame())
        if not listing.leads_to_raise(at) or (values := self._chooser.quoted(x)) is None:
            return None
        with ThreadPoolExecutor(1) as thread_without_modes:
            return thread_without_modes.submit(repr, values).result()

    def _unbind(self, x: Tensor) -> loops.Loop | None:
        """The rows of `x`, if the model is iterating over it and their number isn't known."""
        frame, caller = users_frame(), sys._getframe(2)
        iterates = caller.f_code is Tensor.__iter__.__code__ and caller.f_back is frame
        if not (iterates and _is_unknown(x.shape[0])):
            return None
        return loops.Loop(self._chooser, frame, partial(loops.rows_of, self._chooser, x), x.unbind)

    def _tolist(self, original: Callable[[Tensor], Any], x: Tensor) -> Any:
        frame = users_frame()
        listing, at = position_of(frame)
        is_direct = frame is sys._getframe(2) and listing.only_iterates_result(at)
        if not (is_direct and x.ndim == 1 and _is_unknown(x.shape[0])):
            return original(x)
        x = x.clone()  # A list doesn't follow later writes to the tensor.
        steps = partial(loops.numbers_of, self._chooser, x)
        return loops.Loop(self._chooser, frame, steps, partial(original, x))

    def _range(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        if len(args) == 1 and isinstance(args[0], SymInt | Tensor):
            listing, at = position_of(frame)
            count: Any = args[0].item() if isinstance(args[0], Tensor) else args[0]
            if _is_unknown(count) and listing.only_iterates_result(at):
                steps = partial(loops.counting, count, int)
                return loops.Loop(self._chooser, frame, steps, partial(range, count))
        return range(*args)

    def _len(self, x: Any, /) -> Any:
        if type(x) is SomeOf:
            return self._noted(x.length())
        return self._noted(x.shape[0]) if isinstance(x, Tensor) and x.ndim else len(x)

    def _int(self, *args: Any, **kwargs: Any) -> Any:
        number = _number(args, kwargs)
        if isinstance(number, SymBool):
            return self._noted(torch.sym_ite(number, 1, 0))
        return int(*args, **kwargs) if number is None else self._noted(torch.sym_int(number))

    def _float(self, *args: Any, **kwargs: Any) -> Any:
        number = _number(args, kwargs)
        if isinstance(number, SymBool):
            number = torch.sym_ite(number, 1, 0)
        return float(*args, **kwargs) if number is None else self._noted(torch.sym_float(number))

    def _noted(self, number: Any) -> Any:
        self.used |= type(number) in _PLAIN_TYPES
        return number

    def _method(self, kind: type, name: str) -> Callable[..., Any]:
        """Text or a hash of a symbol itself would be quietly wrong in the model's hands."""
        original = getattr(kind, name)

        def method(number: Any, *args: Any) -> Any:
            frame = sys._getframe(1)
            ours = getattr(number.node, "shape_env", None) is self._chooser
            if not (ours and is_users(frame.f_code.co_filename)):
                return original(number, *args)
            if name == "__hash__":
                return hash(_PLAIN_TYPES[kind](number))
            return self._text(frame, number, name, *args)

        return method

    def _text(self, frame: FrameType, number: Any, method: str, *args: Any) -> str:
        """A message that is built in case of need, or only logged, isn't worth a path."""
        if type(number) in _PLAIN_TYPES:
            listing, at = position_of(frame)
            if listing.leads_to_raise(at):
                is_aside = not self._chooser.has_inputs
            else:
                is_aside = self.symbolic and listing.only_feeds_a_statement(at)
            if is_aside:
                self.used = True
                return UNKNOWN_TEXT
            number = _PLAIN_TYPES[type(number)](number)
        return getattr(number, method)(*args)


def _is_unknown(size: Any) -> bool:
    return isinstance(size, SymInt) and size.node.hint is None


def _truth(x: Tensor) -> Any:
    check(x.numel() == 1, "the Boolean value of a tensor with other than one element is ambiguous")
    return (x if x.dtype is torch.bool else x != 0).item()


def _number(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one argument of `int` or `float`, if it is a tensor's or a trace's number."""
    if len(args) != 1 or kwargs:
        return None
    if isinstance(args[0], Tensor) and not args[0].is_complex():
        number = args[0].item()
        return int(number) if isinstance(number, bool) else number
    return args[0] if isinstance(args[0], SymInt | SymFloat | SymBool) else None


def _isinstance(x: Any, kinds: Any, /) -> bool:
    return isinstance(x, kinds) or (type(x) in _PLAIN_TYPES and isinstance(_type(x)(), kinds))


def _type(*args: Any, **kwargs: Any) -> type:
    kind = type(*args, **kwargs)
    return _PLAIN_TYPES.get(kind, kind)


def _sum(items: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_some = type(items) is SomeOf and not args and not kwargs
    return items.total() if is_some else sum(items, *args, **kwargs)


def _differs(original: Callable[..., Any], x: SymFloat, other: Any) -> Any:
    """`x != x` tests for NaN, which sympy doesn't have."""
    return math.isnan(x) if x is other else original(x, other)


def _on_tensor(name: str, original: Callable[..., Any], x: Any, *args: Any) -> Any:
    """`math.log(n)` and the like have no symbolic form, but a tensor op does the same."""
    if args or not isinstance(x, SymInt | SymFloat):
        return original(x, *args)
    if name.startswith("log") and x <= (-1 if name == "log1p" else 0):
        raise ValueError("math domain error")
    number = torch.scalar_tensor(x, dtype=torch.float64)  # type: ignore[arg-type]
    return getattr(torch, name)(number).item()
