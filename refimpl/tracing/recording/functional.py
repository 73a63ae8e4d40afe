"""Finds, from schemas alone, the op that returns what an in-place or `out=` op would write."""

from functools import cache
from typing import Any

import torch

from refimpl._torch_compat import Args, Kwargs, OpOverload, arguments_of, is_mutable

_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def writes(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def by_name(op: OpOverload, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    names = (argument.name for argument in arguments_of(op))
    return dict(zip(names, args, strict=False)) | kwargs


@cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        name = "__" + name.removeprefix("__i")
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    namespace = getattr(torch.ops, op.namespace)
    wanted = _signature(op)
    for packet in (getattr(namespace, each, None) for each in (f"{name}_functional", name)):
        for overload in packet.overloads() if packet else ():
            candidate = getattr(packet, overload)
            if not is_mutable(candidate) and _signature(candidate) == wanted:
                return candidate
    return None


def _signature(op: OpOverload) -> list[str]:
    return [
        str(argument.type)
        for argument in arguments_of(op)
        if not argument.is_out and not (argument.kwarg_only and argument.name in _FACTORY_OPTIONS)
    ]
