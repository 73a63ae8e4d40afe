"""Ops that build a tensor from copies of others. `cat` and `repeat` stay in the graph."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import (
    Size,
    along,
    check_same_shape,
    empty_image,
    extend,
    is_channels_last,
    merge,
    positions,
    with_size,
    wrap_dim,
)
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten


@shape_rule(aten.cat.default)
def cat_shape(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Eager skips empty vectors among tensors of any rank. Here the rank says which those are."""
    check(len(tensors) > 0, "cat: there are no tensors")
    check(all(x.ndim > 0 for x in tensors), "cat: a scalar has no dimension to join along")
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    first = max(tensors, key=lambda x: x.ndim)
    if all(x.ndim == 1 and known(x.shape[0] == 0) for x in tensors):
        return first.new_empty(0, dtype=dtype)
    dim, length = wrap_dim(dim, first.ndim), 0
    for x in tensors:
        if x.ndim == 1 < first.ndim:
            check(x.shape[0] == 0, "cat: the tensors differ in rank")
            continue
        check(x.ndim == first.ndim, "cat: the tensors differ in rank")
        expected = with_size(first.shape, dim, x.shape[dim])
        check_same_shape(expected, x.shape, "cat: the tensors differ in another dimension")
        length += x.shape[dim]
    channels_last = all(is_channels_last(x) for x in tensors)
    return empty_image(first, with_size(first.shape, dim, length), channels_last, dtype)


@transcribes(aten.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    check(len(tensors) > 0, "stack: there are no tensors")
    for x in tensors:
        check_same_shape(tensors[0].shape, x.shape, "stack: the tensors differ in shape")
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@shape_rule(aten.repeat.default)
def repeat_shape(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    check(len(repeats) >= x.ndim, "repeat: expected a count for each dimension")
    for count in repeats:
        check(count >= 0, "repeat: a count is negative")
    shape = [*[1] * (len(repeats) - x.ndim), *x.shape]
    return x.new_empty([size * count for size, count in zip(shape, repeats, strict=True)])


@transcribes(aten.block_diag)
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    check(all(x.ndim <= 2 for x in tensors), "block_diag: expected at most 2 dimensions")
    blocks = [torch.atleast_2d(x) for x in tensors]
    starts = [0, *itertools.accumulate(block.shape[1] for block in blocks)]
    spans = zip(blocks, itertools.pairwise(starts), strict=True)
    return torch.cat([extend(x, 1, 0, start, starts[-1] - stop) for x, (start, stop) in spans])


@transcribes(aten.pad_sequence)
def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """The longest length is an expression, so it never asks which sequence has it."""
    check(padding_side in ("left", "right"), "pad_sequence: the side must be 'left' or 'right'")
    check(len(sequences) > 0, "pad_sequence: there are no sequences")
    longest = functools.reduce(torch.sym_max, (x.shape[0] for x in sequences))
    side = "after" if padding_side == "right" else "before"
    padded = [extend(x, 0, padding_value, **{side: longest - x.shape[0]}) for x in sequences]
    return torch.stack(padded, 0 if batch_first else 1).to(sequences[0].dtype)


@transcribes(aten.cartesian_prod)
def cartesian_prod(tensors: Sequence[Tensor]) -> Tensor:
    check(all(x.ndim == 1 for x in tensors), "cartesian_prod: expected vectors")
    if len(tensors) == 1:
        return tensors[0]
    return torch.stack([merge(grid) for grid in torch.meshgrid(*tensors, indexing="ij")], 1)


@transcribes(aten.combinations)
def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """Finds the ascending tuples with a mask, and tells the graph how many there are."""
    check(x.ndim == 1 and r >= 0, "combinations: expected a vector, and r not negative")
    if r == 0:
        return x.new_zeros(0)
    size = x.shape[0]
    ascending = x.new_ones([size] * r, dtype=torch.bool)
    for low, high in itertools.pairwise(along(positions(size, x), dim, r) for dim in range(r)):
        ascending = ascending & (low <= high if with_replacement else low < high)
    factors = [size + i if with_replacement else torch.sym_max(size - i, 0) for i in range(r)]
    count = math.prod(factors) // math.factorial(r)
    return aten.index(x, [aten.nonzero_static(ascending, size=count)])


@transcribes(aten.kron)
def kron(first: Tensor, second: Tensor) -> Tensor:
    ndim = max(first.ndim, second.ndim)
    outer, inner = ([*[1] * (ndim - x.ndim), *x.shape] for x in (first, second))
    first = first.reshape([n for size in outer for n in (size, 1)])
    second = second.reshape([n for size in inner for n in (1, size)])
    return (first * second).reshape([a * b for a, b in zip(outer, inner, strict=True)])
