"""Padding. A constant stays `constant_pad_nd`, and each other mode is a gather."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import Size, check_nonempty, empty_image, is_channels_last, positions
from refimpl.decomps.registry import shape_rule, transcribes
from refimpl.decomps.strides import is_dense

aten = torch.ops.aten


def _sides(x: Tensor, pad: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    """Each padded dimension, with the amounts before and after it."""
    check(len(pad) % 2 == 0, "pad: the padding must have an even length")
    check(len(pad) <= 2 * x.ndim, "pad: the padding names more dimensions than the input has")
    return [(x.ndim - 1 - i, pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)]


@shape_rule(aten.constant_pad_nd.default)
def constant_pad_shape(x: Tensor, pad: Sequence[Size], value: float = 0) -> Tensor:
    """Never asks for the sign of an amount, which decides between padding and cropping."""
    shape = list(x.shape)
    for dim, before, after in _sides(x, pad):
        for change in (before, after, before + after):
            check(shape[dim] + change >= 0, "pad: negative padding crops more than there is")
        shape[dim] += before + after
    return empty_image(x, shape, is_channels_last(x))


@transcribes(aten.constant_pad_nd.default)
def constant_pad(x: Tensor, pad: Sequence[Size], value: float = 0) -> Tensor:
    """Eager keeps the input's strides if nothing is added. In row order they are the same."""
    if (
        any(known(amount > 0) for amount in pad)
        or is_channels_last(x)
        or is_dense(x, range(x.ndim))
    ):
        return NotImplemented
    return aten.constant_pad_nd(x.clone(memory_format=torch.contiguous_format), pad, value)


def _gather_padding(
    x: Tensor, pad: Sequence[Size], source: Callable[[Tensor, Size], Tensor]
) -> Tensor:
    """`source` maps a position that may lie outside a dimension of some size to one inside it."""
    for dim, before, after in _sides(x, pad):
        size = x.shape[dim]
        x = x.index_select(dim, source(positions(size + before + after, x) - before, size))
    return x


def _check_image(x: Tensor, pad: Sequence[Size], mode: str) -> None:
    rank = len(pad) // 2
    check(x.ndim - rank in (1, 2), f"pad: {mode} pads all but the first one or two dimensions")
    check_nonempty(x.shape[-rank - 1 :], f"pad: with {mode}, only the batch may be empty")
    for dim, before, after in _sides(x, pad):
        check(x.shape[dim] + before + after >= 1, f"pad: with {mode}, the output can't be empty")


@transcribes(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    _check_image(x, pad, "mode='reflect'")
    for dim, *amounts in _sides(x, pad):
        for amount in amounts:
            check(amount < x.shape[dim], "pad: a reflection must be shorter than its dimension")
    return _gather_padding(x, pad, lambda at, size: (size - 1) - (at.abs() - (size - 1)).abs())


@transcribes(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    _check_image(x, pad, "mode='replicate'")
    return _gather_padding(x, pad, lambda at, size: at.clamp(0, size - 1))


@transcribes(aten._pad_circular)
def circular_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    """Crops first, as eager does, so that what wraps around is what is left."""
    check(x.ndim - len(pad) // 2 in (1, 2), "pad: mode='circular' leaves one or two dimensions")
    for dim, *amounts in _sides(x, pad):
        for amount in amounts:
            check(amount <= x.shape[dim], "pad: circular padding can't wrap more than once")
    x = aten.constant_pad_nd(x, [torch.sym_min(amount, 0) for amount in pad])
    growth = [torch.sym_max(amount, 0) for amount in pad]
    return _gather_padding(x, growth, lambda at, size: at % torch.sym_max(size, 1))


@transcribes(aten.pad)
def pad(
    x: Tensor, pad: Sequence[Size], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode == "constant":
        return aten.constant_pad_nd(x, pad, 0 if value is None else value)
    modes = {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}
    check(mode in modes, f"pad: there is no mode {mode!r}")
    check(not value, f"pad: mode={mode!r} takes no value")
    return modes[mode](x, pad)
