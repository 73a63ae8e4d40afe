"""Python's builtins for run-time numbers: each keeps a number symbolic, or asks for its value."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.overrides import TorchFunctionMode

from refimpl._torch_compat import Args, HigherOrderOperator, Kwargs, SymNumber, patches
from refimpl.decomps.checks import check
from refimpl.decomps.recurrent import sequences_in
from refimpl.tracing.code.frames import unwatched_inside
from refimpl.tracing.numbers.arithmetic import PLAIN_TYPES, plain, to_int
from refimpl.tracing.numbers.keys import Keys
from refimpl.tracing.numbers.methods import is_model, is_symbol_of
from refimpl.tracing.paths.chooser import Chooser, Symbols


class StandIns(TorchFunctionMode):
    def __init__(self, chooser: Chooser) -> None:
        super().__init__()
        self.chooser, self._keys = chooser, Keys()
        self.builtins: dict[str, Callable[..., object]] = {}
        if chooser.symbols is Symbols.ALL:
            self.builtins = {"len": self._len, "int": self._int, "float": self._float}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._keys.make_plain)
            for kind in PLAIN_TYPES:
                stack.enter_context(patches.replaced((kind, "__hash__"), self._hash(kind)))
            stack.enter_context(self)
            yield

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Any = None,
    ) -> object:
        with unwatched_inside(func):
            return self._call(func, args, kwargs or {})

    def _call(self, func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs)
        if func is Tensor.__bool__:
            with self.chooser.recorder.calling("bool"):
                truth = _truth(args[0])
            return bool(truth)
        if func is Tensor.__getitem__ and type(args[1]) is int and args[1] == 0:
            # The recurrent layers read their batch size from a packed sequence in this way.
            count = sequences_in(args[0])
            if count is not None:
                return torch.full((), count)
        return self.chooser.attempt(func, args, kwargs)

    def _len(self, x: Any, /) -> object:
        return self._noted(x.shape[0]) if isinstance(x, Tensor) and x.ndim else len(x)

    def _int(self, *args: Any, **kwargs: Any) -> object:
        number = _number(args, kwargs)
        if isinstance(number, SymBool):
            return self._noted(torch.sym_ite(number, 1, 0))
        return (
            int(*args, **kwargs)
            if number is None
            else self._noted(self.chooser.computed(partial(to_int, math.trunc, number)))
        )

    def _float(self, *args: Any, **kwargs: object) -> object:
        number = _number(args, kwargs)
        if isinstance(number, SymBool):
            number = torch.sym_ite(number, 1, 0)
        return float(*args, **kwargs) if number is None else self._noted(torch.sym_float(number))

    def _noted(self, number: object) -> Any:
        self.chooser.gave_stand_in |= type(number) in PLAIN_TYPES
        return number

    def _hash(self, kind: type) -> Callable[[Any], int]:
        """A hash of the symbol itself would be quietly wrong in the model's hands."""
        original: Any = kind.__hash__

        def hashed(number: SymNumber) -> int:
            if not (is_symbol_of(self.chooser.sizes, number) and is_model(sys._getframe(1))):
                return original(number)
            self._keys.add(number, value := plain(number))
            return hash(value)

        return hashed


def _truth(x: Tensor) -> object:
    check(x.numel() == 1, "the Boolean value of a tensor with other than one element is ambiguous")
    return (x if x.dtype is torch.bool else x != 0).item()


def _number(args: tuple[object, ...], kwargs: Kwargs) -> Any:
    """The one argument of `int` or `float`, if it is a tensor's or a trace's number."""
    if len(args) != 1 or kwargs:
        return None
    if isinstance(args[0], Tensor) and not args[0].is_complex():
        number = args[0].item()
        return int(number) if isinstance(number, bool) else number
    return args[0] if isinstance(args[0], SymInt | SymFloat | SymBool) else None
