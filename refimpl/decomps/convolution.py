"""Convolutions. Every spelling becomes `aten.convolution`, which stays in the graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import Size, empty_image, is_channels_last, per_dimension
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten


@shape_rule(aten.convolution.default)
def convolution_shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[Size],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Never asks which backend would run, a choice that depends on every size."""
    check(x.ndim == weight.ndim >= 3, "convolution: the input and the weight differ in rank")
    check(x.dtype == weight.dtype, f"convolution: a {x.dtype} input has a {weight.dtype} weight")
    check(groups > 0, "convolution: groups must be positive")
    check(weight.shape[0] >= groups, "convolution: there are fewer filters than groups")
    check(weight.shape[0] % groups == 0, "convolution: groups must divide the number of filters")
    channels = (weight.shape[1] * groups, weight.shape[0])
    in_channels, out_channels = reversed(channels) if transposed else channels
    check(x.shape[1] == in_channels, "convolution: the input's channels don't match the weight")
    if bias is not None:
        check(bias.dtype == x.dtype, f"convolution: a {x.dtype} input has a {bias.dtype} bias")
        check(bias.numel() == out_channels, "convolution: the bias needs one value a channel")

    # From no channels, eager makes none.
    shape = [
        x.shape[0],
        out_channels * (1 if known(x.shape[1] >= 1) else torch.sym_min(x.shape[1], 1)),
    ]
    settings = [per_dimension(s, x.ndim - 2) for s in (stride, padding, dilation, output_padding)]
    for size, kernel, step, pad, gap, extra in zip(
        x.shape[2:], weight.shape[2:], *settings, strict=True
    ):
        check(step > 0 and gap > 0, "convolution: the stride and the dilation must be positive")
        check(pad >= 0, "convolution: the padding can't be negative")
        check(kernel >= 1, "convolution: the kernel is empty")
        check(
            (size >= 1) | (x.shape[0] * x.shape[1] == 0),
            "convolution: only the batch and the channels may be empty",
        )
        span = gap * (kernel - 1) + 1
        if transposed:
            length = (size - 1) * step - 2 * pad + span + extra
            check(length >= 1, "convolution: the output would be empty")
        else:
            check(size + 2 * pad >= span, "convolution: the kernel is larger than the padded input")
            length = (size + 2 * pad - span) // step + 1
        shape.append(length)
    return empty_image(x, shape, is_channels_last(x) or is_channels_last(weight))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Adds a batch dimension where there is none, and splits complex operands into real ones."""
    if x.ndim == weight.ndim - 1:
        return _convolve(x.unsqueeze(0), weight, bias, *settings).squeeze(0)
    if x.is_complex():
        real, imag = (None, None) if bias is None else (bias.real, bias.imag)
        return torch.complex(
            _convolve(x.real, weight.real, real, *settings)
            - _convolve(x.imag, weight.imag, None, *settings),
            _convolve(x.real, weight.imag, imag, *settings)
            + _convolve(x.imag, weight.real, None, *settings),
        )
    stride, padding, dilation, transposed, output_padding, groups = settings
    stride, padding, dilation, output_padding = (
        per_dimension(each, weight.ndim - 2) for each in (stride, padding, dilation, output_padding)
    )
    return aten.convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups
    )


@transcribes(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution_mode.default)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[Size] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Works out "same" padding from the kernel alone, where eager also reads the input's size."""
    if padding == "valid":
        padding = [0]
    elif isinstance(padding, str):
        check(padding == "same", f"convolution: padding must be 'same' or 'valid', not {padding!r}")
        check(set(stride) == {1}, "convolution: padding='same' needs a stride of 1")
        gaps = per_dimension(dilation, weight.ndim - 2)
        totals = [gap * (kernel - 1) for gap, kernel in zip(gaps, weight.shape[2:], strict=True)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            x = aten.constant_pad_nd(x, [n for total in reversed(totals) for n in (0, total % 2)])
    return _convolve(x, weight, bias, stride, padding, dilation, False, [0], groups)


@transcribes(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[Size] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Tensor:
    return _convolve(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@transcribes(aten._convolution.default, aten._convolution.deprecated)
def convolution_with_backend_flags(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return _convolve(x, weight, *arguments[:7])
