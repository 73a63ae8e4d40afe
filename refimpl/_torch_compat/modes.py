"""What torch's modes lack in some release, or offer only privately."""

from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch

from refimpl._torch_compat.names import TorchDispatchMode
from refimpl._torch_compat.ops import Args, Kwargs


class DispatchMode(TorchDispatchMode):
    """A mode whose `__torch_dispatch__` torch leaves as it is, and so never imports Dynamo for."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _without_override_check(function: Callable[..., object]) -> Any:
    """A copy of a function of `torch.nn.functional` that runs its body though a mode is on."""
    if not isinstance(function, FunctionType):
        return function
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *operands: False)
    # `max_pool2d` and its like only choose between two closed-over functions, which do the check.
    cells = (_without_override_check(cell.cell_contents) for cell in function.__closure__ or ())
    closure = tuple(map(CellType, cells))
    twin = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _redispatch_by_copy(
    function: Callable[..., object], types: Sequence[type], args: Args, kwargs: Kwargs
) -> object:
    return _without_override_check(function)(*args, **kwargs)


redispatch_function = getattr(torch.overrides, "redispatch_function", _redispatch_by_copy)


def active_observer() -> str | None:
    """What is running on this thread that needs to see each op, if anything is."""
    if torch._C._is_tracing():
        return "torch.jit.trace"
    return "a dispatch mode" if torch._C._len_torch_dispatch_stack() else None
