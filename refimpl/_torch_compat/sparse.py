"""The private methods of a sparse tensor, and the names of autograd's nodes for one."""

import torch
from torch import Tensor

SPARSE_INDICES, SPARSE_VALUES = Tensor._indices, Tensor._values
SPARSE_NNZ, SPARSE_SET_COALESCED = Tensor._nnz, Tensor._coalesced_
COO_TO_CSR = torch._convert_indices_from_coo_to_csr

_CONSTRUCTORS = ("SparseCooTensor", "SparseCompressedTensor")
_REARRANGEMENTS = ("Coalesce", "TBackward", "Transpose", "ToSparse", "ToCopy", "Clone")


def sparse_members(matrix: Tensor) -> list[Tensor]:
    """Its indices and then its values, over its own memory and with no link to it."""
    matrix = matrix.detach()
    if matrix.layout is torch.sparse_coo:
        members = [matrix._indices(), matrix._values()]
    elif matrix.layout is torch.sparse_csr:
        members = [matrix.crow_indices(), matrix.col_indices(), matrix.values()]
    else:
        members = [matrix.ccol_indices(), matrix.row_indices(), matrix.values()]
    return [x.detach() for x in members]


def is_built_from_values(matrix: Tensor) -> bool:
    """Whether its gradient goes to a constructor, which reads only that of the stored entries."""
    node = matrix.grad_fn
    while node is not None and node.name().startswith(_REARRANGEMENTS):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_CONSTRUCTORS)
