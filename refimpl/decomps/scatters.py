"""Writes by index. `index_put` and the core scatters stay in the graph; the others become them."""

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.indexing import (
    Indices,
    check_index_dtype,
    check_index_fits,
    clamp_index,
    indexed_shape,
)
from refimpl.decomps.operands import (
    Number,
    along,
    check_same_shape,
    extend,
    merge,
    with_size,
    wrap_dim,
)
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten


@shape_rule(aten.index_put.default)
def index_put_shape(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False
) -> Tensor:
    """A mask's count is no size in the graph, so a backend checks it against the values."""
    shape = indexed_shape(x, indices)
    check(values.dtype == x.dtype, f"index_put: {values.dtype} values for a {x.dtype} tensor")
    if shape is not None:
        values.expand([*[1] * (values.ndim - len(shape)), *shape])
    return NotImplemented


@transcribes(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    check(mask.dtype == torch.bool, f"masked_fill: the mask is {mask.dtype}")
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    check(value.ndim == 0, "masked_fill: the value must be a scalar")
    return torch.where(mask, value, x).contiguous()


@shape_rule(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two)
def scatter_shape(
    x: Tensor, dim: int, index: Tensor, source: Tensor | Number, *args: object, **kwargs: object
) -> Tensor:
    check_index_fits("scatter", index, x, wrap_dim(dim, x.ndim))
    if isinstance(source, Tensor):
        check(source.dtype == x.dtype, f"scatter: a {source.dtype} source for a {x.dtype} tensor")
        check_index_fits("scatter", index, source)
    return x.new_empty(x.shape)


@transcribes(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with_reduction(
    x: Tensor, dim: int, index: Tensor, source: Tensor | Number, *, reduce: str
) -> Tensor:
    check(reduce in ("add", "multiply"), "scatter: reduce must be 'add' or 'multiply'")
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


def _slices(
    name: str, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> tuple[Tensor, int, Tensor, Tensor]:
    """The operands of an op that writes one slice for each index, with scalars made vectors."""
    check_index_dtype(name, index)
    check(index.ndim <= 1, f"{name}: the index must be a vector")
    check(source.dtype == x.dtype, f"{name}: a {source.dtype} source for a {x.dtype} tensor")
    x, index, source = torch.atleast_1d(x, index, source)
    dim = wrap_dim(dim, x.ndim)
    expected = with_size(x.shape, dim, index.shape[0])
    check_same_shape(source.shape, expected, f"{name}: the source needs one slice for each index")
    return x, dim, index, source


def _put_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    # `index_put` would wrap a negative index, which these ops refuse.
    index = torch.where(index < 0, x.shape[dim], index)
    return aten.index_put(x, [None] * dim + [index], source, accumulate)


@transcribes(aten.index_add)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    source = source if alpha == 1 else (source * alpha).to(source.dtype)
    return _put_slices(*_slices("index_add", x, dim, index, source), True).reshape(x.shape)


@transcribes(aten.index_copy)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _put_slices(*_slices("index_copy", x, dim, index, source), False).reshape(x.shape)


@transcribes(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    rows, dim, index, source = _slices("index_reduce", x, dim, index, source)
    index = along(index.long(), dim, rows.ndim).expand(source.shape)
    result = rows.scatter_reduce(dim, index, source, reduce, include_self=include_self)
    return result.reshape(x.shape)


@transcribes(aten.index_fill)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    check(index.ndim <= 1, "index_fill: the index must be a vector")
    rows, dim = torch.atleast_1d(x), wrap_dim(dim, x.ndim)
    if not isinstance(value, Tensor):
        indices = [None] * dim + [merge(index)]
        return aten.index_put(rows, indices, x.new_full((), value)).reshape(x.shape)
    check(value.ndim == 0, "index_fill: the value must be a scalar")
    # By a mask, since an index that repeats counts once in the value's gradient.
    chosen = index_fill(x.new_zeros(rows.shape[dim], dtype=torch.bool), 0, index, True)
    return torch.where(along(chosen, dim, rows.ndim), value.to(x.dtype), rows).reshape(x.shape)


@transcribes(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    check(index.numel() == source.numel(), "put: expected one value for each index")
    return aten.index_put(merge(x), [merge(index)], merge(source), accumulate).reshape(x.shape)


@transcribes(aten._unsafe_masked_index_put_accumulate)
def masked_index_add(x: Tensor, mask: Tensor, indices: Indices, values: Tensor) -> Tensor:
    """One more element in each indexed dimension gives a masked index somewhere to point."""
    safe: list[Tensor | None] = []
    result = x
    for dim, index in enumerate(indices):
        safe.append(None if index is None else clamp_index(index, x.shape[dim]))
        result = result if index is None else extend(result, dim, 0, after=1)
    result = aten.index_put(result, safe, values.masked_fill(~mask, 0), True)
    for dim in range(len(indices)):
        result = result.narrow(dim, 0, x.shape[dim])
    return result
