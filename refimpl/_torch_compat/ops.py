"""The schemas and kernels of torch's ops."""

from collections.abc import Sequence
from typing import Any

import torch

from refimpl._torch_compat.names import CustomOpDef, DispatchKey, OpOverload, OpOverloadPacket

# As it is written: `aten.add.Tensor`, or `aten.add` for all its overloads.
Op = OpOverload | OpOverloadPacket
# A call's arguments, whose types only the schema of the op tells.
Args = Sequence[Any]
Kwargs = dict[str, Any]


def run_composite(op: OpOverload, /, *args: object, **kwargs: object) -> object:
    """Eager's own kernel, where `op.decompose` would prefer a restatement in Python."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def arguments_of(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def results_of(op: OpOverload) -> list[Any]:
    return op._schema.returns


def overload_of(op: CustomOpDef) -> OpOverload:
    return op._opoverload


def foreach_ops() -> dict[str, OpOverloadPacket]:
    """By the name of the op on one tensor. Each release adds some."""
    names = (name for name in dir(torch) if name.startswith("_foreach_"))
    return {name.removeprefix("_foreach_"): getattr(torch.ops.aten, name) for name in names}
