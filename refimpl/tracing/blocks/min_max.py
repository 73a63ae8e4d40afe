"""Python's `max` and `min` of two numbers, where a tensor is one of them and so decides which."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Args, Kwargs, pytree
from refimpl.tracing.code.frames import Line
from refimpl.tracing.numbers.methods import is_model

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OTHERS = ("neg", "pos", "abs", "invert", "index", "getitem", "setitem")
# Those that read their second operand's value alone. Torch's `/` is `div`, and `-` `sub`.
_TAKE_A_VALUE = {*_ARITHMETIC, *_COMPARISONS, "div", "rsub", "rdiv"}


def are_scalars(values: Sequence[object]) -> bool:
    tensors = [x for x in values if isinstance(x, Tensor) and x.ndim == 0 and not x.is_complex()]
    numbers = [x for x in values if type(x) in (int, float)]
    return bool(tensors) and len(tensors) + len(numbers) == len(values) == 2


class Extreme:
    """Stands for one of two objects. It serves as an index, and as an operand beside a tensor.

    Any other use asks which of them it is, and takes a path for each answer.
    """

    __slots__ = ("__weakref__", "_sides", "_takes_second", "line")

    def __init__(self, line: Line, is_max: bool, first: Any, second: Any) -> None:
        self._sides, self.line = (first, second), line
        self._takes_second = second > first if is_max else second < first

    def settled(self) -> Any:
        return self._sides[bool(self._takes_second)]

    def beside(self, other: Any) -> Any:
        """An operand that gives the same result with `other` as either side would."""
        if not isinstance(other, Tensor):
            return self.settled()
        dtype, *others = {torch.result_type(other, side) for side in self._sides}
        # A narrow dtype may not hold a number, whose own digits torch would use.
        return self.settled() if others or dtype.itemsize < 4 else self._value(dtype)

    def as_index(self) -> Any:
        is_integer = torch.result_type(*self._sides) in (torch.int32, torch.int64)
        return self._value(torch.int64) if is_integer else self.settled()

    def _value(self, dtype: torch.dtype) -> Tensor:
        first, second = (torch.as_tensor(side, dtype=dtype) for side in self._sides)
        return torch.where(self._takes_second, second, first)

    @classmethod
    def __torch_function__(cls, *args: object) -> object:
        """Gets it past torch's argument parser, to the mode that expects it."""
        return NotImplemented

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        caller = sys._getframe(1)
        is_asked = is_model(caller) or caller.f_code is torch.is_tensor.__code__
        return self.settled().__class__ if is_asked else Extreme

    def __getattr__(self, name: str) -> object:
        if not is_model(sys._getframe(1)):
            raise AttributeError(name)
        return getattr(self.settled(), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__slots__:
            return object.__setattr__(self, name, value)
        return setattr(self.settled(), name, value)


def without_extremes(func: Callable[..., object], args: Args, kwargs: Kwargs) -> tuple[Any, Any]:
    """The arguments of one of torch's functions."""
    name = getattr(func, "__name__", "").strip("_")
    if name in _TAKE_A_VALUE and len(args) == 2 and type(args[1]) is Extreme:
        args = args[0], args[1].beside(args[0])
    elif name in ("getitem", "setitem"):
        args = args[0], _as_key(args[1]), *args[2:]
    if Extreme not in map(type, pytree.tree_leaves((args, kwargs))):
        return args, kwargs
    return pytree.tree_map(lambda x: x.settled() if type(x) is Extreme else x, (args, kwargs))


def _as_key(key: object) -> object:
    if type(key) is tuple:
        return tuple(map(_as_key, key))
    if type(key) is slice:
        return slice(*map(_as_key, (key.start, key.stop, key.step)))
    return key.as_index() if type(key) is Extreme else key


def _with_operand(compute: Callable[..., object], is_reflected: bool) -> Callable[..., object]:
    def method(self: Extreme, other: object) -> object:
        own = self.beside(other)
        return compute(other, own) if is_reflected else compute(own, other)

    return method


def _settling(compute: Callable[..., object], is_reflected: bool = False) -> Callable[..., object]:
    def method(self: Extreme, *others: object) -> object:
        own = self.settled()
        return compute(*others, own) if is_reflected else compute(own, *others)

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Extreme, f"__{_name}__", _with_operand(getattr(operator, _name), False))
for _name in _ARITHMETIC:
    setattr(Extreme, f"__r{_name}__", _with_operand(getattr(operator, _name), True))
for _name in ("pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Extreme, f"__r{_name}__", _settling(getattr(operator, f"__{_name}__"), True))
    for _method in (f"__{_name}__", f"__i{_name}__"):
        setattr(Extreme, _method, _settling(getattr(operator, _method)))
for _name in (*_OTHERS, *(f"i{name}" for name in _ARITHMETIC)):
    setattr(Extreme, f"__{_name}__", _settling(getattr(operator, _name)))
for _builtin in (bool, int, float, round, hash, str, repr, format):
    setattr(Extreme, f"__{_builtin.__name__}__", _settling(_builtin))
