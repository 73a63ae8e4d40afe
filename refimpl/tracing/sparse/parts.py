"""A real sparse matrix as the dense tensors that hold it. They are state like any other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from refimpl._torch_compat import (
    DisableTorchFunction,
    address_of,
    is_built_from_values,
    sparse_members,
    without_dispatch_modes,
)

LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_INDICES = {
    torch.sparse_coo: ("indices",),
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
}


class _Known(NamedTuple):
    signature: tuple[object, ...]
    parts: dict[str, Any]


# The walks of one call must find the same objects, and torch makes new ones each time it is asked.
_KNOWN = WeakIdKeyDictionary()


def is_sparse(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    with DisableTorchFunction():
        return not value.is_nested and value.layout is not torch.strided


def index_names(layout: torch.layout) -> tuple[str, ...]:
    return _INDICES[layout]


def parts_of(matrix: Tensor) -> dict[str, Any]:
    """Its indices and values, which share its memory; nothing if it is no matrix that we take.

    `height` and `width` have its two sizes, so that those can vary as any tensor's do. `zeros` has
    its shape and no memory, and takes the gradient where eager's is dense.
    """
    with DisableTorchFunction(), without_dispatch_modes(), torch.inference_mode(False):
        if matrix.layout not in LAYOUTS or matrix.ndim != 2 or matrix.dense_dim():
            return {}
        members = sparse_members(matrix)
        is_coalesced = matrix.layout is not torch.sparse_coo or matrix.is_coalesced()
        has_zeros = matrix.requires_grad and not is_built_from_values(matrix)
        places = [(address_of(x), x.shape, x.stride(), x.dtype) for x in members]
        signature = matrix.shape, matrix.requires_grad, has_zeros, is_coalesced, *places
        known = _KNOWN.get(matrix)
        if known is None or known.signature != signature:
            parts = _made(matrix, members, has_zeros) | {"is_coalesced": is_coalesced}
            known = _KNOWN[matrix] = _Known(signature, parts)
        return known.parts


def as_parameter(values: Tensor) -> nn.Parameter:
    with DisableTorchFunction(), without_dispatch_modes():
        return nn.Parameter(values, values.requires_grad)


def _made(matrix: Tensor, members: list[Tensor], has_zeros: bool) -> dict[str, Tensor]:
    *indices, values = members
    parts: dict[str, Tensor] = dict(zip(_INDICES[matrix.layout], indices, strict=True))
    parts["values"] = values.requires_grad_(matrix.requires_grad)
    for name, size in zip(("height", "width"), matrix.shape, strict=True):
        parts[name] = values.new_zeros((), dtype=torch.bool).expand(size)
    if has_zeros:
        parts["zeros"] = values.new_zeros(()).expand(matrix.shape).requires_grad_()
    return parts
