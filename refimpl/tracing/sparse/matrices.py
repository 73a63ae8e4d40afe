"""What a trace has in place of a sparse matrix, and the ways from one layout to another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import (
    Args,
    DisableTorchFunction,
    FakeTensor,
    Kwargs,
    without_dispatch_modes,
)
from refimpl.decomps.checks import check, known
from refimpl.decomps.sparse_indices import compressed, expanded
from refimpl.errors import TraceError

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_TRANSPOSED = {COO: COO, CSR: CSC, CSC: CSR}


@dataclass(eq=False)
class Matrix:
    """`indices` are those of its layout: one tensor of two rows, or a compressed and a plain one.

    Some of eager's products give a gradient to the entries that aren't stored too. If that can
    reach anything, `zeros` is a dense matrix that leads it there.
    """

    layout: torch.layout
    shape: tuple[Any, Any]
    indices: tuple[Tensor, ...]
    values: Tensor
    is_coalesced: bool = True
    zeros: Tensor | None = None

    def taken_apart(self) -> tuple[list[object], "Rebuild"]:
        return [*self.shape, self.values, *self.indices], Rebuild(self.layout, self.is_coalesced)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry."""
        if self.layout is COO:
            return self.indices[0][0], self.indices[0][1]
        offsets, plain = self.indices
        pair = expanded(offsets, plain.shape[0]), plain.long()
        return pair if self.layout is CSR else pair[::-1]

    def transposed(self) -> "Matrix":
        is_coo = self.layout is COO
        indices = (self.indices[0].flip(0),) if is_coo else self.indices
        zeros = None if self.zeros is None else self.zeros.t()
        layout, shape = _TRANSPOSED[self.layout], self.shape[::-1]
        return Matrix(layout, shape, indices, self.values, not is_coo, zeros)

    def coalesced(self) -> "Matrix":
        """Sorts twice, since one key of `row * width + column` may not fit in 32 bits."""
        if self.is_coalesced:
            return self
        (indices,) = self.indices
        order = indices[1].argsort(stable=True)
        order = order[indices[0][order].argsort(stable=True)]
        indices = indices[:, order]
        is_first = (indices != indices.roll(1, 1)).any(0) | (_positions(order) == 0)
        indices = indices[:, is_first]
        sums = self.values.new_zeros(indices.shape[1])
        values = sums.index_add(0, is_first.cumsum(0) - 1, self.values[order])
        return replace(self, indices=(indices,), values=values, is_coalesced=True)

    def in_layout(self, layout: torch.layout) -> "Matrix":
        if layout is self.layout:
            return self
        if layout is CSC:
            return self.transposed().in_layout(CSR).transposed()
        if self.layout is not COO:
            indices, is_sorted = (torch.stack(self.coordinates()),), self.layout is CSR
            coo = replace(self, layout=COO, indices=indices, is_coalesced=is_sorted)
            return coo.in_layout(layout)
        coo = self.coalesced()
        rows, columns = coo.coordinates()
        return replace(coo, layout=CSR, indices=(compressed(rows, self.shape[0]), columns))


def of_members(
    layout: torch.layout, indices: Sequence[Tensor], values: Tensor, shape: Any, is_coalesced: bool
) -> Matrix:
    count = values.shape[0]
    check(indices[-1].shape[-1] == count, "a sparse matrix needs one value for each index")
    if layout is COO:
        check(indices[0].shape[0] == 2, "a sparse matrix needs two rows of indices")
    else:
        length = shape[layout is CSC] + 1
        check(indices[0].shape[0] == length, "the compressed indices don't fit the matrix's size")
    return Matrix(layout, tuple(shape), tuple(indices), values, is_coalesced or known(count < 2))


def of_dense(x: Tensor, has_gradient: bool) -> Matrix:
    indices = x.nonzero().t()
    zeros = x - x.detach() if has_gradient else None
    return Matrix(COO, (x.shape[0], x.shape[1]), (indices,), x[indices[0], indices[1]], True, zeros)


def _positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], device=x.device)


class SparseStandIn(Tensor):
    """The model holds this. It has no data, as the function mode answers every call on it."""

    matrix: Matrix

    @classmethod
    def of(cls, matrix: Matrix) -> "SparseStandIn":
        with DisableTorchFunction(), without_dispatch_modes():
            stand_in = torch.empty(0).as_subclass(cls)
        stand_in.matrix = matrix
        return stand_in

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        raise TraceError("a sparse matrix that a trace made is used outside it")


def is_ragged(value: object) -> bool:
    """Whether it is a tensor that no node can stand for."""
    if type(value) is FakeTensor or not isinstance(value, Tensor):
        return False
    with DisableTorchFunction():
        return type(value) is SparseStandIn or value.is_nested or value.layout is not torch.strided


@dataclass(frozen=True)
class Rebuild:
    """Makes a real sparse matrix of its shape, its values and its indices."""

    layout: torch.layout
    is_coalesced: bool

    def __call__(self, members: Sequence[Any]) -> Tensor:
        height, width, values, *indices = members
        shape = height, width
        if self.layout is COO:
            return torch.sparse_coo_tensor(
                indices[0], values, shape, is_coalesced=self.is_coalesced, check_invariants=False
            )
        return torch.sparse_compressed_tensor(
            indices[0], indices[1], values, shape, layout=self.layout, check_invariants=False
        )
