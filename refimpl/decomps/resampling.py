"""`F.interpolate`, as gathers along one dimension at a time.

Where eager branches on the sizes, to copy when they are equal or to avoid dividing by zero, these
compute with the sizes as tensors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import HAS_LANCZOS, OpOverloadPacket
from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import (
    Size,
    along,
    as_tensor,
    check_nonempty,
    is_channels_last,
    positions,
    widen,
)
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


@dataclass(frozen=True)
class Axis:
    """One dimension of `x`, to be resampled to `length`."""

    x: Tensor
    dim: int
    length: Size
    factor: float | None
    align_corners: bool

    @property
    def size(self) -> Size:
        return self.x.shape[self.dim]

    def number(self, value: Size | float) -> Tensor:
        return as_tensor(value, self.x, torch.promote_types(self.x.dtype, torch.float32))

    def step(self) -> Tensor:
        """How far apart two outputs lie in the input."""
        if self.align_corners:
            gaps = self.number(self.length - 1)
            return torch.where(gaps > 0, self.number(self.size - 1) / gaps, 0)
        if self.factor:
            return self.number(1 / self.factor)
        return self.number(self.size) / self.number(self.length)

    def sources(self, step: Tensor) -> Tensor:
        """Where the centre of each output lies in the input."""
        output = positions(self.length, self.x).to(step.dtype)
        return output * step if self.align_corners else (output + 0.5) * step - 0.5

    def take(self, index: Tensor) -> Tensor:
        return self.x.index_select(self.dim, index.int().clamp(0, self.size - 1))

    def weigh(self, index: Tensor, weight: Tensor) -> Tensor:
        return self.take(index) * along(weight, self.dim, self.x.ndim)


def nearest(axis: Axis, offset: float, snaps: Any) -> Tensor:
    """Where `snaps` holds, a length that is once or twice the size overrides the given factor."""
    step = axis.step()
    if axis.factor and axis.factor % 1 and snaps is not False:
        ratio = axis.number(axis.length) / axis.number(axis.size)
        step = torch.where(((ratio == 1) | (ratio == 2)) & snaps, 1 / ratio, step)
    return axis.take((positions(axis.length, axis.x).to(step.dtype) + offset) * step)


def linear(axis: Axis) -> Tensor:
    step = axis.step()
    if axis.factor:
        step = torch.where(axis.number(axis.size) == axis.length, 1, step)
    source = axis.sources(step).clamp(min=0)
    left = source.floor()
    return axis.weigh(left, 1 - (source - left)) + axis.weigh(left + 1, source - left)


def keys_cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """The weight of a sample at `distance` in Keys' cubic convolution."""
    d = distance.abs()
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return torch.where(d < 1, near, torch.where(d < 2, far, 0))


def cubic(axis: Axis) -> Tensor:
    source = axis.sources(axis.step())
    taps = [source.floor() + offset for offset in (-1, 0, 1, 2)]
    first, *rest = (axis.weigh(tap, keys_cubic(source - tap)) for tap in taps)
    return sum(rest, first)


def tent(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def lanczos(distance: Tensor) -> Tensor:
    return torch.where(distance.abs() < 3, distance.sinc() * (distance / 3).sinc(), 0)


def antialiased(axis: Axis, kernel: Callable[[Tensor], Tensor], radius: int) -> Tensor:
    """Stretches `kernel` over the inputs that an output covers, and normalises its weights."""
    if axis.factor and not axis.align_corners:
        most_stretch = math.ceil(1 / axis.factor)
    else:
        most_stretch = axis.size // torch.sym_max(axis.length - axis.align_corners, 1) + 1
    step = axis.step()
    stretch = step.clamp(min=1)
    centre = ((positions(axis.length, axis.x).to(step.dtype) + 0.5) * step).unsqueeze(1)
    first = (centre - radius * stretch + 0.5).trunc().clamp(min=0)
    taps = first + positions(2 * radius * most_stretch + 1, axis.x)
    inside = taps < (centre + radius * stretch + 0.5).trunc().clamp(max=axis.size)
    weights = torch.where(inside, kernel((taps - centre + 0.5) / stretch), 0)
    weights = weights / weights.sum(1, keepdim=True)
    index = torch.where(inside, taps, first).int()
    windows = aten.index(axis.x.movedim(axis.dim, -1), [None] * (axis.x.ndim - 1) + [index])
    return (windows * weights).sum(-1).movedim(-1, axis.dim).contiguous()


def _scaled(size: Size, factor: float) -> Size:
    """floor(size * factor), in integers where that is exact, so that it can be reasoned about."""
    numerator, denominator = float(factor).as_integer_ratio()
    if denominator <= 1024:
        return size * numerator // denominator
    return torch.sym_int(size * factor)


def _scaled_sizes(x: Tensor, factors: Any) -> list[Size]:
    return [_scaled(size, factor) for size, factor in zip(x.shape[2:], factors, strict=True)]


def _snaps(x: Tensor, lengths: Sequence[Size]) -> Tensor | bool:
    """Whether eager would run its vectorised kernel, which rounds differently from the other."""
    if is_channels_last(x) and known(x.shape[1] > 3):
        return True
    return x.ndim == 4 and as_tensor(sum(lengths), x, torch.int64) <= 128


def _resample(
    method: Callable[[Axis], Tensor],
    x: Tensor,
    lengths: Sequence[Size] | None,
    align_corners: bool,
    factors: Sequence[float | None] | None,
) -> Tensor:
    lengths = lengths or _scaled_sizes(x, factors)
    check(x.ndim == len(lengths) + 2, "interpolate: expected a size for each spatial dimension")
    check_nonempty(x.shape[1:], "interpolate: only the batch dimension may be empty")
    check_nonempty(lengths, "interpolate: the output would be empty")
    factors = [*(factors or ()), *[None] * len(lengths)]
    for dim in reversed(range(len(lengths))):
        x = method(Axis(x, dim + 2, lengths[dim], factors[dim], align_corners))
    return x


def _register_nearest(offset: float, *ops: OpOverloadPacket) -> None:
    @transcribes(*(op.vec for op in ops))
    def from_lists(x: Tensor, lengths: Sequence[Size] | None, factors: Any) -> Tensor:
        lengths = lengths or _scaled_sizes(x, factors)
        method = partial(nearest, offset=offset, snaps=not offset and _snaps(x, lengths))
        return _resample(method, x, lengths, False, factors)

    @transcribes(*(op.default for op in ops))
    def from_numbers(x: Tensor, lengths: Sequence[Size] | None, *factors: float | None) -> Tensor:
        return from_lists(x, lengths, factors)


def _register_weighted(method: Callable[[Axis], Tensor], *ops: OpOverloadPacket) -> None:
    @transcribes(*(op.vec for op in ops))
    def from_lists(
        x: Tensor, lengths: Sequence[Size] | None, align_corners: bool, factors: Any
    ) -> Tensor:
        if not x.is_floating_point():
            return NotImplemented  # Eager resamples bytes in fixed point.
        return _resample(method, widen(x), lengths, align_corners, factors).to(x.dtype)

    @transcribes(*(op.default for op in ops))
    def from_numbers(
        x: Tensor, lengths: Sequence[Size] | None, align_corners: bool, *factors: float | None
    ) -> Tensor:
        return from_lists(x, lengths, align_corners, factors)


_register_nearest(0.0, aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_register_nearest(
    0.5,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
)
_register_weighted(
    linear, aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d
)
_register_weighted(cubic, aten.upsample_bicubic2d)
_register_weighted(partial(antialiased, kernel=tent, radius=1), aten._upsample_bilinear2d_aa)
_register_weighted(
    partial(antialiased, kernel=partial(keys_cubic, a=-0.5), radius=2), aten._upsample_bicubic2d_aa
)
if HAS_LANCZOS:
    _register_weighted(partial(antialiased, kernel=lanczos, radius=3), aten._upsample_lanczos2d_aa)
