"""Ops that copy a view out of a tensor, or into one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.checks import check
from refimpl.decomps.operands import check_same_shape, extend, merge, positions, wrap_dim
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _register_copy(op: Op, view: Op) -> None:
    @transcribes(op)
    def copy_of_view(*args: object, **kwargs: object) -> Tensor | list[Tensor]:
        result = view(*args, **kwargs)
        return _copy(result) if isinstance(result, Tensor) else [_copy(each) for each in result]


_register_copy(aten.view_copy.default, aten.reshape.default)
_register_copy(aten.narrow_copy.default, aten.narrow.default)
_register_copy(aten.permute_copy.default, aten.permute.default)
_register_copy(aten.select_copy.int, aten.select.int)
_register_copy(aten.slice_copy.Tensor, aten.slice.Tensor)
_register_copy(aten.split_copy.Tensor, aten.split.Tensor)
_register_copy(aten.unbind_copy.int, aten.unbind.int)
_register_copy(aten.detach_copy.default, aten.detach.default)
_register_copy(aten.as_strided_copy.default, aten.as_strided.default)


@transcribes(aten.diagonal_scatter.default)
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    expected = x.diagonal(offset, dim1, dim2).shape
    check_same_shape(source.shape, expected, "diagonal_scatter: the source has the wrong shape")
    step = positions(expected[-1], x)
    indices = [None] * (x.ndim - 2) + [step + max(-offset, 0), step + max(offset, 0)]
    matrices = aten.index_put(x.movedim([dim1, dim2], [-2, -1]), indices, source.to(x.dtype))
    return matrices.movedim([-2, -1], [dim1, dim2])


@transcribes(aten._chunk_cat.default)
def chunk_cat(tensors: Sequence[Tensor], dim: int, count: int) -> Tensor:
    """Always pads to a multiple of `count`, without asking whether that adds anything."""
    check(count >= 1 and len(tensors) > 0, "_chunk_cat: expected tensors and at least one chunk")
    dim, rows = wrap_dim(dim, tensors[0].ndim), []
    for x in tensors:
        check(x.numel() >= 1, "_chunk_cat: a tensor is empty")
        length = (x.shape[dim] + count - 1) // count
        padded = extend(x, dim, 0, after=length * count - x.shape[dim])
        rows.append(merge(padded.unflatten(dim, [count, length]), dim + 1))
    return torch.cat(rows, dim + 1)
