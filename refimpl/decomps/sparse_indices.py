"""Between the sorted row of each entry of a sparse matrix, and the offset where each row starts."""

import torch
from torch import SymInt, Tensor

from refimpl._torch_compat import COO_TO_CSR
from refimpl.decomps.registry import replaces, transcribes

aten = torch.ops.aten


def compressed(rows: Tensor, height: int | SymInt) -> Tensor:
    counts = rows.new_zeros(height + 1).index_add(0, rows + 1, torch.ones_like(rows))
    return counts.cumsum(0)


def expanded(offsets: Tensor, count: int | SymInt) -> Tensor:
    """Counts the rows that end at or before each entry, so it makes no size of its own."""
    ends = offsets[1:].long()
    return ends.new_zeros(count + 1).index_add(0, ends, torch.ones_like(ends)).cumsum(0)[:count]


@replaces(COO_TO_CSR)
@transcribes(aten._convert_indices_from_coo_to_csr.default)
def coo_to_csr(rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    return compressed(rows, size).to(torch.int32 if out_int32 else torch.int64)


@transcribes(aten._convert_indices_from_csr_to_coo.default)
def csr_to_coo(
    offsets: Tensor, columns: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Tensor:
    if offsets.ndim != 1:
        return NotImplemented
    pair = [expanded(offsets, columns.shape[0]), columns.long()]
    return torch.stack(pair[::-1] if transpose else pair).to(
        torch.int32 if out_int32 else torch.int64
    )
