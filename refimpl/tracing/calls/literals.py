"""`torch.tensor` of data that holds run-time numbers, which torch's C++ would read as constants."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor

from refimpl._torch_compat import pytree
from refimpl.tracing.recording.fakes import SYMBOLIC


def tensor(
    data: object,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **ignored: object,
) -> Any:
    data = list(data) if isinstance(data, torch.Size) else data
    leaves = pytree.tree_leaves(data)
    if isinstance(data, Tensor) or not any(isinstance(x, (Tensor, *SYMBOLIC)) for x in leaves):
        return NotImplemented
    dtype = dtype or reduce(torch.promote_types, map(_dtype, leaves))

    def build(part: Any) -> Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([build(each) for each in part])
        if isinstance(part, Tensor):
            return part.detach().reshape(()).to(device, dtype)
        return torch.scalar_tensor(part, dtype=dtype, device=device)

    return build(data)


def new_tensor(
    x: Tensor,
    data: object,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **ignored: object,
) -> Tensor:
    return tensor(data, dtype or x.dtype, device or x.device)


def logical(op: Callable[[Tensor, Tensor], Tensor], x: Tensor, other: object) -> Tensor:
    """`going & (n < limit)`, where torch would ask for the value of the comparison."""
    if not isinstance(other, SymBool):
        return NotImplemented
    return op(x, tensor(torch.sym_ite(other, 1, 0), device=x.device) != 0)


def _dtype(leaf: object) -> torch.dtype:
    if isinstance(leaf, Tensor):
        return leaf.dtype
    if isinstance(leaf, bool | SymBool):
        return torch.bool
    return torch.int64 if isinstance(leaf, int | SymInt) else torch.get_default_dtype()
