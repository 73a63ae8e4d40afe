"""Embedding tables and bags, and reductions over segments."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.indexing import check_index_dtype, check_something_to_index
from refimpl.decomps.operands import (
    Size,
    check_same_shape,
    check_values,
    extend,
    merge,
    positions,
    with_size,
    wrap_dim,
)
from refimpl.decomps.registry import replaces, shape_rule, transcribes

aten = torch.ops.aten
SUM, MEAN, MAX = range(3)


@shape_rule(aten.embedding.default)
def embedding_shape(weight: Tensor, indices: Tensor, *options: object) -> Tensor:
    check(weight.ndim == 2, "embedding: the weight must be a matrix")
    check_index_dtype("embedding", indices)
    check_something_to_index("embedding", weight.shape[0], indices)
    return weight.new_empty([*indices.shape, weight.shape[1]])


@transcribes(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Writes a repeated row twice, where eager first finds the distinct ones."""
    rows = aten.index(weight, [merge(indices)])
    return aten.index_put(weight, [merge(indices)], _at_most(rows, max_norm, norm_type))


def _at_most(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    length = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return rows * torch.where(length > max_norm, max_norm / (length + 1e-7), 1)


def _segment_numbers(starts: Tensor, length: Size) -> Tensor:
    """How many of `starts`, which run along the last dimension, are at or before each position."""
    marks = starts.new_zeros([*starts.shape[:-1], length + 1])
    marks = marks.scatter_add(-1, starts.clamp(max=length), torch.ones_like(starts))
    return marks.cumsum(-1).narrow(-1, 0, length)


@transcribes(aten.embedding_bag)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Scatters rows into their bags. One more bag takes the padding, and is dropped.

    The results after the first serve eager's backward pass, and here hold only the bags' make-up.
    """
    indices, offsets = merge(indices), offsets.long()
    count, bags = indices.shape[0], offsets.shape[0] - include_last_offset
    check(bags >= 0, "embedding_bag: include_last_offset needs an offset")
    valid = (offsets <= count) & ((positions(offsets.shape[0], offsets) > 0) | (offsets == 0))
    check_values(valid, "embedding_bag: offsets must start at 0 and stay within the input")
    bag = (_segment_numbers(offsets, count) - 1).clamp(min=0)
    left_out = -1
    if padding_idx is not None:
        padding = padding_idx + (weight.shape[0] if padding_idx < 0 else 0)
        bag = torch.where(indices == padding, bags, bag)
        left_out = padding if sparse else -1
    rows = aten.embedding(weight, indices, left_out, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        check(
            per_sample_weights.numel() == count, "embedding_bag: expected a weight for each index"
        )
        rows = rows * merge(per_sample_weights).unsqueeze(1)
    sizes = bag.new_zeros(bags + 1).scatter_add(0, bag, torch.ones_like(bag))
    result = rows.new_zeros([bags + 1, rows.shape[1]])
    if mode == MAX:
        index = bag.unsqueeze(1).expand(rows.shape)
        result = result.scatter_reduce(0, index, rows, "amax", include_self=False)
    else:
        result = aten.index_put(result, [bag], rows, True)
        result = result / sizes.clamp(min=1).unsqueeze(1) if mode == MEAN else result
    sizes = sizes.narrow(0, 0, bags)
    return result.narrow(0, 0, bags), bag, sizes, sizes.clone()


@replaces(F.embedding_bag)
def check_sample_weights(
    input: Tensor, *args: object, per_sample_weights: Tensor | None = None, **kwargs: object
) -> Tensor:
    """Checks the shapes that PyTorch's function compares, so that it can then run as it is."""
    if per_sample_weights is not None:
        message = "embedding_bag: expected a weight for each index"
        check_same_shape(per_sample_weights.shape, input.shape, message)
    return NotImplemented


@transcribes(aten.segment_reduce)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """Scatters into the segments, and into one more at each end for what lies outside them."""
    identities = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}
    check(reduce in identities, f"segment_reduce: there is no reduction {reduce!r}")
    axis = wrap_dim(axis, data.ndim)
    if offsets is None:
        if lengths is None:
            raise RuntimeError("segment_reduce: give lengths or offsets")
        if not unsafe:
            check(lengths.numel() >= 1, "segment_reduce: there are no lengths")
            check_values(lengths >= 0, "segment_reduce: a length is negative")
            total = lengths.sum(-1)
            check_values(
                total == data.shape[axis], "segment_reduce: lengths must add up to the size"
            )
        offsets = extend(lengths.cumsum(-1), -1, 0, before=1)
    check_same_shape(offsets.shape[:-1], data.shape[:axis], "segment_reduce: the batches differ")
    check_values(offsets <= data.shape[axis], "segment_reduce: a segment ends past the data")
    segments, trailing = offsets.shape[-1] - 1, [1] * (data.ndim - 1 - axis)
    number = _segment_numbers(offsets.long(), data.shape[axis])
    start = identities[reduce] if initial is None else initial
    result = data.new_full(with_size(data.shape, axis, segments + 2), start).scatter_reduce(
        axis,
        number.reshape([*number.shape, *trailing]).expand(data.shape),
        data,
        {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce),
    )
    result = result.narrow(axis, 1, segments)
    if reduce != "mean":
        return result
    sizes = offsets.diff().reshape([*offsets.shape[:-1], segments, *trailing])
    return result / (sizes if initial is None else sizes.clamp(min=1))
