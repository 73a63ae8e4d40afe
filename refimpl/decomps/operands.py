"""Helpers for the operands of a transcription: dimensions, shapes, layouts and dtypes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known

aten = torch.ops.aten

# A SymInt where the size is symbolic. Torch's stubs call that an int too, as in `x.shape[0]`.
Size = int
# ATen's `Scalar`. It may be symbolic too.
Number = bool | int | float | complex
Dims = int | Sequence[int] | None
_Item = TypeVar("_Item")


def wrap_dim(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A scalar has one dimension for this purpose."""
    ndim = max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise IndexError(f"dimension {dim} is out of range for a tensor of {ndim} dimensions")
    return dim % ndim


def wrap_dims(dims: Dims, ndim: int) -> list[int]:
    """The dimensions that a reduction runs over, where none at all means every one."""
    if isinstance(dims, int):
        dims = [dims]
    wrapped = [wrap_dim(dim, ndim) for dim in dims or range(ndim)]
    check(len(set(wrapped)) == len(wrapped), f"a dimension appears twice in {dims}")
    return wrapped if ndim else []


def size_at(x: Tensor, dim: int) -> Size:
    return x.shape[dim] if x.ndim else 1


def with_size(shape: Sequence[Size], dim: int, size: Size) -> list[Size]:
    resized = list(shape)
    resized[dim] = size
    return resized


def per_dimension(values: Size | Sequence[_Item], count: int) -> list[Size | _Item]:
    """A stride, padding or kernel size for each of `count` dimensions, where one stands for all."""
    each: list[Size | _Item] = list(values) if isinstance(values, Sequence) else [values]
    check(len(each) in (1, count), f"expected 1 or {count} values, got {each}")
    return each * count if len(each) == 1 else each


def merge(x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
    """Makes one dimension of `start:stop`, even of none. A -1 is ambiguous if `x` is empty."""
    stop = x.ndim if stop is None else stop
    return x.reshape([*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]])


def positions(size: Size, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    """Lays a vector along `dim`, to broadcast against a tensor of `ndim` dimensions."""
    return vector.reshape(with_size([1] * ndim, dim, vector.shape[0]))


def as_tensor(value: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A number or a size as a tensor, so that `where` can answer what an `if` would guard on."""
    return torch.full((), value, dtype=dtype or like.dtype, device=like.device)


def extend(x: Tensor, dim: int, fill: float, before: Size = 0, after: Size = 0) -> Tensor:
    later = x.ndim - 1 - wrap_dim(dim, x.ndim)
    return aten.constant_pad_nd(x, [0, 0] * later + [before, after], fill)


def widen(x: Tensor) -> Tensor:
    """Eager computes 16-bit floats in float32, and rounds once."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def to_float(x: Tensor) -> Tensor:
    return x if is_inexact(x) else x.to(torch.get_default_dtype())


def is_channels_last(x: Tensor) -> bool:
    return x.ndim in (4, 5) and known(x.stride(1) == 1) and not known(x.stride(-1) == 1)


def empty_image(
    x: Tensor, shape: Sequence[Size], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """An empty result in the layout that eager would give it, which later views depend on."""
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.empty(
        shape,
        dtype=dtype or x.dtype,
        device=x.device,
        memory_format=layout if channels_last else torch.contiguous_format,
    )


def check_same_shape(first: Sequence[Size], second: Sequence[Size], message: str) -> None:
    check(len(first) == len(second), message)
    for one, other in zip(first, second, strict=True):
        check(one == other, message)


def check_nonempty(sizes: Iterable[Size], message: str) -> None:
    for size in sizes:
        check(size >= 1, message)


def check_values(condition: Tensor, message: str) -> None:
    """Eager raises unless every element of `condition` is true. Checked when the graph runs."""
    aten._assert_async.msg(condition.all(), message)
