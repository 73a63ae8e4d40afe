"""Ops that give a tensor a new shape or order of dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.checks import Condition, assume, check, known, may_alias
from refimpl.decomps.operands import Size
from refimpl.decomps.registry import shape_rule, transcribes
from refimpl.decomps.strides import is_dense, view_strides

aten = torch.ops.aten


def wrap_dim(dim: int, ndim: int) -> int:
    ndim = max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], "
            f"but got {dim})"
        )
    return dim % ndim


def resolved(shape: Sequence[Size], count: Size) -> list[Size]:
    """`shape` with its -1 worked out, checked to hold `count` elements."""
    message = f"shape {list(shape)} is invalid for an input of size {count}"
    open_dims = [dim for dim, size in enumerate(shape) if known(size == -1)]
    given = [size for dim, size in enumerate(shape) if dim not in open_dims]
    check(len(open_dims) <= 1, "only one dimension can be inferred")
    for size in given:
        check(size >= 0, message)
    product: Any = math.prod(given)
    if not open_dims:
        check(product == count, message)
        return given
    check(product != 0, f"cannot reshape 0 elements into {list(shape)}: the -1 could be any size")
    check(count % product == 0, message)
    given.insert(open_dims[0], count // product)
    return given


@transcribes(aten.reshape.default)
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Copies unless a view is right at every size, so it never asks whether `x` is contiguous."""
    shape = resolved(shape, x.numel())
    if view_strides(x, shape) is not None:
        return x.view(shape)
    copy = x.clone(memory_format=torch.contiguous_format)
    may_alias(copy, x, lambda: view_strides(x, shape, _happens_to_hold) is not None)
    return copy.view(shape)


@transcribes(aten.view.default)
def view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Spells out a -1, and copies where only the run-time size would allow the view."""
    explicit = resolved(shape, x.numel())
    if view_strides(x, explicit) is None:
        return x.clone(memory_format=torch.contiguous_format).view(explicit)
    return x.view(explicit) if any(known(size == -1) for size in shape) else NotImplemented


@shape_rule(aten.view.default)
def _view_shape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = resolved(shape, x.numel())
    strides = view_strides(x, shape)
    return NotImplemented if strides is None else x.as_strided(shape, strides)


@transcribes(aten._unsafe_view.default)
def _unsafe_view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x.view(shape)


@transcribes(aten._reshape_alias.default)
def _reshape_alias(x: Tensor, shape: Sequence[Size], strides: Sequence[Size]) -> Tensor:
    return x.view(shape)


@transcribes(aten.reshape_as.default)
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@transcribes(aten.view_as.default)
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return x.view(other.shape)


@transcribes(aten.contiguous.default)
def contiguous(
    x: Tensor, *, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """Copies unless `x` is contiguous at every size."""
    order = list(range(x.ndim))
    if memory_format != torch.contiguous_format:
        if x.ndim != {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format):
            return NotImplemented
        order.append(order.pop(1))
    if is_dense(x, order):
        return x
    copy = x.clone(memory_format=memory_format)
    may_alias(copy, x, lambda: is_dense(x, order, _happens_to_hold))
    return copy


def _happens_to_hold(condition: Condition) -> bool:
    message = "a write reaches a tensor that is a copy at most sizes, but a view at some"
    return not assume(torch.sym_not(condition), message)


@transcribes(aten.flatten.using_ints)
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end = wrap_dim(start_dim, x.ndim), wrap_dim(end_dim, x.ndim)
    check(start <= end, "flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end and x.ndim:
        return x
    return x.reshape([*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]])


@transcribes(aten.ravel.default)
def ravel(x: Tensor) -> Tensor:
    return x.contiguous().view([x.numel()])


@transcribes(aten.unflatten.int)
def unflatten(x: Tensor, dim: int, sizes: Sequence[Size]) -> Tensor:
    dim = wrap_dim(dim, x.ndim)
    check(len(sizes) > 0, "unflatten: sizes must be non-empty")
    return x.view([*x.shape[:dim], *resolved(sizes, x.shape[dim]), *x.shape[dim + 1 :]])


def _squeezed(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """The dimensions that go. The rank of the result rests on each run-time size among them."""
    asked = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    wrapped = [wrap_dim(dim, x.ndim) for dim in asked]
    check(len(set(wrapped)) == len(wrapped), "squeeze: a dimension appears more than once")
    message = "squeeze drops a dimension only when its size is 1"
    return [dim for dim in wrapped if x.ndim and not assume(x.shape[dim] != 1, message)]


@transcribes(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """Names only dimensions that do go, so the node means the same at every size."""
    gone = _squeezed(x, dims)
    if not gone:
        return aten.alias(x)
    return NotImplemented if gone == dims else aten.squeeze.dims(x, gone)


@shape_rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze_shape(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    gone = _squeezed(x, dims)
    stay = [dim for dim in range(x.ndim) if dim not in gone]
    return x.as_strided([x.shape[dim] for dim in stay], [x.stride(dim) for dim in stay])


@transcribes(aten.transpose.int)
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    dim0, dim1 = wrap_dim(dim0, x.ndim), wrap_dim(dim1, x.ndim)
    return x.permute([{dim0: dim1, dim1: dim0}.get(dim, dim) for dim in range(x.ndim)])


@transcribes(aten.t.default)
def t(x: Tensor) -> Tensor:
    check(x.ndim <= 2, f"t() expects a tensor with <= 2 dimensions, but self is {x.ndim}D")
    return transpose(x, 0, -1)


@transcribes(aten._conj.default)
def _conj(x: Tensor) -> Tensor:
    """Eager sets a flag that later ops obey. A graph has values only."""
    return aten._conj_physical(x)


@transcribes(aten._neg_view.default)
def _neg_view(x: Tensor) -> Tensor:
    return x.neg()
