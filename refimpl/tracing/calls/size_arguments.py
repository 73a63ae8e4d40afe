"""Reads a 0-dim tensor given as a size, as in `torch.zeros(2, lengths.max())`, as a run-time int.

torch's argument parser would ask for its value.
"""

from functools import cache
from typing import Any

import torch

from refimpl._torch_compat import Args, FakeTensor, Kwargs, arguments_of

_INTS = {"int", "Optional[int]", "List[int]", "Optional[List[int]]"}


def is_integer_scalar(value: object) -> bool:
    integers = (torch.int32, torch.int64)
    return isinstance(value, FakeTensor) and value.ndim == 0 and value.dtype in integers


def with_symbolic_sizes(name: str, args: Args, kwargs: Kwargs) -> tuple[Any, Any]:
    parameters = _size_parameters(name)
    if not parameters:
        return args, kwargs
    positions = [each for each in parameters if isinstance(each, int)]
    # A trailing list of sizes may be spread out, as in `x.view(2, n, 4)`.
    spread = max(positions) if "*" in parameters else len(args)
    args = tuple(_read(x) if i in parameters or i > spread else x for i, x in enumerate(args))
    return args, {key: _read(x) if key in parameters else x for key, x in kwargs.items()}


def _read(value: Any) -> object:
    if type(value) in (list, tuple):
        return type(value)(map(_read, value))
    return value.item() if is_integer_scalar(value) else value


@cache
def _size_parameters(name: str) -> frozenset[int | str]:
    """The positions and keywords at which the op takes ints, and no overload takes a tensor."""
    packet = getattr(torch.ops.aten, name, None)
    ints: set[int | str] = set()
    tensors: set[int | str] = set()
    for overload in packet.overloads() if hasattr(packet, "overloads") else ():  # type: ignore[union-attr]
        arguments = arguments_of(getattr(packet, overload))
        positional = [each for each in arguments if not each.kwarg_only]
        for index, argument in enumerate(arguments):
            kind = str(argument.type)
            places = {argument.name} if argument.kwarg_only else {argument.name, index}
            if kind in _INTS:
                ints |= places
            elif "Tensor" in kind or "number" in kind:
                tensors |= places
        if positional and str(positional[-1].type) == "List[int]" and len(positional) <= 2:
            ints.add("*")
    sizes = ints - tensors
    return frozenset(sizes if any(isinstance(each, int) for each in sizes) else sizes - {"*"})
