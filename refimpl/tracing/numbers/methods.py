"""Gives torch's symbols the methods and the type of Python's numbers, in the model's hands only."""

import math
import operator
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from numbers import Number
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import SymBool, SymFloat, SymInt
from torch.fx.experimental.sym_node import SymNode

from refimpl._torch_compat import SymNumber, patches
from refimpl.tracing.numbers import arithmetic
from refimpl.tracing.numbers.arithmetic import PLAIN_TYPES, is_number, plain
from refimpl.tracing.recording.sizes import Sizes

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_OWN_ALGEBRA = ("torch", "refimpl", "sympy")
_SCHEDULES = ("torch.optim.lr_scheduler", "torch.optim.swa_utils")
_OPERATORS: dict[np.ufunc, arithmetic.Operator] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
_get_attribute = object.__getattribute__


@contextmanager
def as_pythons(sizes: Sizes) -> Iterator[None]:
    with ExitStack() as stack:
        for place, method in _methods(sizes):
            stack.enter_context(patches.replaced(place, method))
        yield


def _methods(sizes: Sizes) -> Iterator[tuple[patches.Place, object]]:
    for kind in PLAIN_TYPES:
        methods: dict[str, Any] = {
            "__getattribute__": _attributes(sizes),
            "__init__": _constructor(kind),
        }
        for name, method in (arithmetic.BINARY_METHODS | arithmetic.UNARY_METHODS).items():
            if hasattr(PLAIN_TYPES[kind], name):
                methods[name] = _switch(sizes, kind, name, method)
        # NumPy would make an array of objects.
        methods |= {"__array__": _as_array, "__array_ufunc__": _ufunc}
        if kind is SymFloat:
            methods["__bool__"] = _switch(sizes, kind, "__bool__", arithmetic.truth)
            methods["__int__"] = _switch(sizes, kind, "__int__", _whole)
        if kind is SymBool:
            methods["__index__"] = _switch(sizes, kind, "__index__", lambda x: int(plain(x)))
        if kind is not SymFloat:
            methods["__float__"] = _switch(sizes, kind, "__float__", lambda x: float(plain(x)))
        yield from (((kind, name), method) for name, method in methods.items())


def function(original: Callable[..., Any], x: Any, *others: Any) -> Any:
    """Stands in for one of `math`'s functions."""
    operands = x, *others
    if PLAIN_TYPES.keys().isdisjoint(map(type, operands)) or not all(map(is_number, operands)):
        return original(*operands)
    name, is_models = original.__name__, is_model(sys._getframe(2))
    if name in ("pow", "sqrt") and not is_models:
        return torch.sym_float(x) ** others[0] if others else torch.sym_sqrt(x)
    compute = arithmetic.float_power if name == "pow" else partial(arithmetic.function, original)
    return arithmetic.sizes_of(*operands).guide.computed(partial(compute, *operands))


def extreme(original: Callable[..., object], *args: Any, **kwargs: object) -> object:
    """Stands in for `max` or `min`."""
    if kwargs.keys() <= {"default"} and args:
        values = list(args[0]) if len(args) == 1 else args
        types = set(map(type, values))
        if types & {SymInt, SymFloat} and types <= {int, float, SymInt, SymFloat}:
            is_max = original.__name__ == "max"
            caller = sys._getframe(2)
            if caller.f_code is extreme_for_the_model.__code__ or is_model(caller):
                return reduce(partial(arithmetic.extreme, is_max), values)
            return reduce(torch.sym_max if is_max else torch.sym_min, values)
        args = (values,) if len(args) == 1 else args
    return original(*args, **kwargs)


def extreme_for_the_model(
    swapped: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """Calls `max` or `min` from a stand-in, as if the model had."""
    return swapped(*args, **kwargs)


def is_model(frame: FrameType | None) -> bool:
    """Whether `frame` expects Python's numbers. The standard library acts for its caller."""
    while frame is not None and _is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return False
    is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")
    module = frame.f_globals.get("__name__", "")
    return is_generated or module in _SCHEDULES or module.partition(".")[0] not in _OWN_ALGEBRA


@cache
def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


def is_symbol_of(sizes: Sizes, number: object) -> bool:
    return getattr(vars(number).get("node"), "shape_env", None) is sizes


def _constructor(kind: Any) -> Callable[[Any, Any], None]:
    """`type(n)(value)`, as in `statistics.mean`, would wrap a number where a symbol belongs."""
    original = kind.__init__

    def construct(number: SymNumber, node: object) -> None:
        if type(node) is not SymNode and isinstance(node, Number):
            raise TypeError(f"a {kind.__name__} can't be made from a number")
        original(number, node)

    return construct


def _as_array(number: SymNumber, dtype: Any = None, copy: object = None) -> np.ndarray:
    return np.array(plain(number), dtype)


def _ufunc(
    number: SymNumber, ufunc: np.ufunc, method: str, *operands: Any, **options: object
) -> object:
    """NumPy gets Python's numbers, which unlike arrays leave the other operand's dtype as it is."""
    if (
        ufunc in _OPERATORS
        and method == "__call__"
        and not options
        and any(map(_is_wide, operands))
    ):
        a, b = (x.item() if _is_wide(x) else x for x in operands)
        compute = partial(arithmetic.binary, _OPERATORS[ufunc], a, b)
        return arithmetic.sizes_of(number).guide.computed(compute)
    return getattr(ufunc, method)(*map(plain, operands), **options)


def _is_wide(x: Any) -> bool:
    """Whether it is a scalar of NumPy's that computes as Python's numbers do."""
    is_scalar = isinstance(x, np.ndarray | np.generic) and not x.ndim
    return is_scalar and x.dtype in (np.int64, np.float64)


def _whole(x: SymFloat) -> int:
    return plain(arithmetic.to_int(math.trunc, x))


def _switch(
    sizes: Sizes, kind: type, name: str, ours: Callable[..., object]
) -> Callable[..., object]:
    original = getattr(kind, name, None)
    is_binary = name in arithmetic.BINARY_METHODS

    def method(number: SymNumber, *others: Any) -> object:
        if is_binary and _is_wide(others[0]):
            others = (others[0].item(), *others[1:])
        if is_binary and isinstance(others[0], np.ndarray | np.generic):
            return NotImplemented
        if (original is None or is_model(sys._getframe(1))) and is_symbol_of(sizes, number):
            if is_binary and (len(others) > 1 or isinstance(others[0], complex)):
                return getattr(plain(number), name)(*map(plain, others))
            if not is_binary or is_number(others[0]):
                return sizes.guide.computed(partial(ours, number, *others))
        return NotImplemented if original is None else original(number, *others)

    return method


def _attributes(sizes: Sizes) -> Callable[[Any, str], Any]:
    """`isinstance` and `match` fall back on `__class__`, wherever they are called from."""

    def get_attribute(number: SymNumber, name: str) -> object:
        if name in ("node", "__dict__"):
            return _get_attribute(number, name)
        kind = type(number)
        is_lacking = hasattr(PLAIN_TYPES.get(kind), name) and not hasattr(kind, name)
        is_special = name in ("__class__", "__deepcopy__", "__reduce_ex__")
        if (
            (is_lacking or is_special)
            and is_model(sys._getframe(1))
            and is_symbol_of(sizes, number)
        ):
            if name == "__deepcopy__":
                return lambda memo: number
            if name == "__class__":
                return PLAIN_TYPES[kind]
            if name == "__reduce_ex__":
                return lambda protocol: (PLAIN_TYPES[kind], (plain(number),))
            return getattr(plain(number), name)
        return _get_attribute(number, name)

    return get_attribute
