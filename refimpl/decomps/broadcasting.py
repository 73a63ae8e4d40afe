"""Broadcasting. A run-time size is assumed to match its partner, and the graph checks that."""

from collections.abc import Sequence

import torch
from torch import SymInt, Tensor

from refimpl.decomps.checks import assume, check, known
from refimpl.decomps.operands import Size
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten

_STRETCH = "a run-time size of 1 broadcasts, which takes another graph"


def broadcast_shapes(*shapes: Sequence[Size] | Size, to_expand: bool = False) -> torch.Size:
    """Asks whether a size is 1 only where it meets one that it isn't known to equal.

    Pass `to_expand` if each operand is then expanded, which spares a size of 0 or 1 the question.
    """
    lists = [[shape] if isinstance(shape, int | torch.SymInt) else list(shape) for shape in shapes]
    result: list[Size] = [1] * max(map(len, lists), default=0)
    for shape in lists:
        for dim in range(-len(shape), 0):
            result[dim] = _common(result[dim], shape[dim], len(result) + dim, to_expand)
    return torch.Size(result)


def _common(a: Size, b: Size, dim: int, to_expand: bool) -> Size:
    if known(a == 1):
        return b
    if known(b == 1) or known(a == b):
        return a
    check(
        (a == b) | (a == 1) | (b == 1),
        f"The size of tensor a ({a}) must match the size of tensor b ({b}) "
        f"at non-singleton dimension {dim}",
    )
    for small, other in ((a, b), (b, a)):
        if _is_zero_or_one(small, other) and (to_expand or assume(small == 1, _STRETCH)):
            return other
    if assume(a == b, _STRETCH):
        return b if isinstance(b, int) else a
    if assume(b == 1, _STRETCH):
        return a
    check(a == 1, _STRETCH)
    return b


def _is_zero_or_one(size: Size, other: Size) -> bool:
    """As the rows of `v[:1]` are, beside a size that may be larger."""
    capped = isinstance(size, SymInt) and "Min" in str(size)
    return capped and known(size <= 1) and not known(other <= 1)


def stretched(x: Tensor, shapes: Sequence[Sequence[Size]]) -> Tensor:
    """Repeats by a gather each dimension of size 0 or 1 that has a larger partner in `shapes`."""
    for shape in shapes:
        for dim in range(-min(x.ndim, len(shape)), 0):
            if _is_zero_or_one(x.shape[dim], shape[dim]):
                _stretches(x.shape[dim], shape[dim], x.ndim + dim)
                x = x.index_select(dim, x.new_zeros(shape[dim], dtype=torch.int64))
    return x


@shape_rule(aten.expand.default)
def expand(x: Tensor, shape: Sequence[Size], *, implicit: bool = False) -> Tensor:
    """A stretched dimension gets stride 0, without asking whether its new size is 1 too."""
    added = len(shape) - x.ndim
    check(added >= 0, f"expand: {list(shape)} has fewer dimensions than {list(x.shape)}")
    sizes, strides = list(shape), [0] * len(shape)
    for dim, new in enumerate(shape):
        old = x.shape[dim - added] if dim >= added else 1
        if dim >= added and known(new == -1):
            sizes[dim] = new = old
        check(new >= 0, f"expand: a size of {new} isn't allowed at dimension {dim}")
        if dim >= added and not _stretches(old, new, dim):
            strides[dim] = x.stride(dim - added)
    return x.as_strided(sizes, strides)


def _stretches(old: Size, new: Size, dim: int) -> bool:
    if known(old == new):
        return False
    if known(old == 1):
        return True
    message = (
        f"The expanded size of the tensor ({new}) must match the existing size ({old}) "
        f"at non-singleton dimension {dim}"
    )
    check((old == new) | (old == 1), message)
    if _is_zero_or_one(old, new):
        return True
    if assume(old == new, _STRETCH):
        return False
    check(old == 1, message)
    return True


@transcribes(aten.expand_as.default)
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return x.expand(other.shape)


@transcribes(aten.broadcast_tensors.default)
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = broadcast_shapes(*(x.shape for x in tensors), to_expand=True)
    return [x.expand(shape) for x in tensors]


@transcribes(aten.meshgrid.default, aten.meshgrid.indexing)
def meshgrid(tensors: Sequence[Tensor], *, indexing: str = "ij") -> Sequence[Tensor]:
    if indexing not in ("ij", "xy") or any(x.ndim > 1 for x in tensors):
        return NotImplemented
    check(len({x.dtype for x in tensors}) == 1, "meshgrid expects tensors of one dtype")
    axes = list(range(len(tensors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = [tensors[axis].numel() for axis in axes]
    return [
        x.view([size if dim == axis else 1 for dim, size in enumerate(shape)]).expand(shape)
        for x, axis in zip(tensors, axes, strict=True)
    ]


@shape_rule(aten.copy.default)
def _copy_shape(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not any(isinstance(size, SymInt) for size in (*x.shape, *source.shape)):
        return NotImplemented
    expand(source, x.shape)
    return x.new_empty_strided(x.shape, x.stride())
