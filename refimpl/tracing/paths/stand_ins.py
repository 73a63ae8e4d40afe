"""Python's builtins for run-time numbers: each keeps a number symbolic, or asks for its value."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.overrides import TorchFunctionMode

from refimpl._torch_compat import FakeTensor, HigherOrderOperator
from refimpl.decomps.checks import check
from refimpl.decomps.recurrent import sequences_in
from refimpl.tracing.number_methods import is_model
from refimpl.tracing.numbers import PLAIN_TYPES, plain, to_int
from refimpl.tracing.paths import loops
from refimpl.tracing.paths.bytecode import position_of
from refimpl.tracing.paths.frames import unwatched, users_frame
from refimpl.tracing.paths.lists import SomeOf
from refimpl.tracing.scope import swapped

if TYPE_CHECKING:
    from refimpl.tracing.paths.chooser import Chooser


class StandIns(TorchFunctionMode):
    """`used` tells whether the model got a stand-in where eager would have had a plain value."""

    def __init__(self, chooser: "Chooser", symbolic: bool) -> None:
        super().__init__()
        self._chooser = chooser
        self.used = False
        self.builtins: dict[str, Callable[..., Any]] = {
            "range": self._range,
            "sum": _sum,
        }
        if symbolic:
            self.builtins |= {"len": self._len, "int": self._int, "float": self._float}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(swapped(FakeTensor, "tolist", self._tolist))
            for kind in (SymInt, SymFloat, SymBool):
                stack.enter_context(mock.patch.object(kind, "__hash__", self._hash(kind)))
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
            if isinstance(func, HigherOrderOperator):
                return func(*args, **kwargs)
            return self._chooser.attempt(func, args, kwargs)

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
        return (
            int(*args, **kwargs)
            if number is None
            else self._noted(self._chooser.computed(partial(to_int, math.trunc, number)))
        )

    def _float(self, *args: Any, **kwargs: Any) -> Any:
        number = _number(args, kwargs)
        if isinstance(number, SymBool):
            number = torch.sym_ite(number, 1, 0)
        return float(*args, **kwargs) if number is None else self._noted(torch.sym_float(number))

    def _noted(self, number: Any) -> Any:
        self.used |= type(number) in PLAIN_TYPES
        return number

    def _hash(self, kind: type) -> Callable[[Any], int]:
        """A hash of the symbol itself would be quietly wrong in the model's hands."""
        original: Any = kind.__hash__

        def hashed(number: Any) -> int:
            ours = getattr(number.node, "shape_env", None) is self._chooser
            return hash(plain(number)) if ours and is_model(sys._getframe(1)) else original(number)

        return hashed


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


def _sum(items: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_some = type(items) is SomeOf and not args and not kwargs
    return items.total() if is_some else sum(items, *args, **kwargs)
