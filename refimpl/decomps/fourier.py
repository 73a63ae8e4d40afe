"""Fourier transforms, from the three primitives `_fft_r2c`, `_fft_c2r` and `_fft_c2c`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import (
    Size,
    check_nonempty,
    extend,
    positions,
    to_float,
    with_size,
    wrap_dims,
)
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten
UNSCALED, BY_ROOT, BY_LENGTH = range(3)


def _spectrum(x: Tensor, dims: Sequence[int], last: Size, dtype: torch.dtype) -> Tensor:
    """Eager lays a result out with the transformed dimensions innermost."""
    check_nonempty(x.shape, "fft: the input is empty")
    shape = with_size(x.shape, dims[-1], last)
    batch = [dim for dim in range(x.ndim) if dim not in dims]
    return torch.empty_permuted(shape, [*batch, *dims], dtype=dtype, device=x.device)


@shape_rule(aten._fft_r2c.default)
def real_to_complex_shape(x: Tensor, dims: Sequence[int], scaling: int, onesided: bool) -> Tensor:
    size = x.shape[dims[-1]]
    return _spectrum(x, dims, size // 2 + 1 if onesided else size, x.dtype.to_complex())


@shape_rule(aten._fft_c2r.default)
def complex_to_real_shape(x: Tensor, dims: Sequence[int], scaling: int, length: Size) -> Tensor:
    return _spectrum(x, dims, length, x.dtype.to_real())


@shape_rule(aten._fft_c2c.default)
def complex_to_complex_shape(x: Tensor, dims: Sequence[int], scaling: int, forward: bool) -> Tensor:
    return _spectrum(x, dims, x.shape[dims[-1]], x.dtype)


def _fit(x: Tensor, dims: Sequence[int], lengths: Sequence[Size]) -> Tensor:
    """Pads or crops in one op, so it never asks which is needed."""
    for dim, length in zip(dims, lengths, strict=True):
        check(length >= 1, "fft: a transform needs at least one point")
        if not known(length == x.shape[dim]):
            x = extend(x, dim, 0, after=length - x.shape[dim])
    return x


def _from_real(x: Tensor, dims: list[int], scaling: int, forward: bool, onesided: bool) -> Tensor:
    check(not x.is_complex(), "fft: this transform takes real numbers")
    if not forward:
        # Reversing a real signal in time conjugates its spectrum, which makes the inverse of it.
        for dim in dims:
            x = x.index_select(dim, -positions(x.shape[dim], x) % x.shape[dim])
    return aten._fft_r2c(x, dims, scaling, onesided)


def _whole(x: Tensor, dims: list[int], lengths: list[Size], scaling: int, forward: bool) -> Tensor:
    x = _fit(x, dims, lengths)
    if x.is_complex():
        return aten._fft_c2c(x, dims, scaling, forward)
    return _from_real(x, dims, scaling, forward, onesided=False)


def _to_half(
    x: Tensor, dims: list[int], lengths: list[Size], scaling: int, forward: bool
) -> Tensor:
    return _from_real(_fit(x, dims, lengths), dims, scaling, forward, onesided=True)


def _from_half(
    x: Tensor, dims: list[int], lengths: list[Size], scaling: int, forward: bool
) -> Tensor:
    check(lengths[-1] >= 1, "fft: a transform needs at least one point")
    x = _fit(x, dims, [*lengths[:-1], lengths[-1] // 2 + 1])
    if forward and x.is_complex():
        x = x.conj_physical()
    return aten._fft_c2r(x.to(x.dtype.to_complex()), dims, scaling, lengths[-1])


def _register(name: str, transform: Callable[..., Tensor], forward: bool) -> None:
    """Registers the one-, two- and n-dimensional spellings of a transform."""
    scalings = {"ortho": BY_ROOT, "forward" if forward else "backward": BY_LENGTH}

    @transcribes(getattr(aten, f"fft_{name}n"))
    def several(
        x: Tensor,
        s: Sequence[int] | None = None,
        dim: Sequence[int] | None = None,
        norm: str | None = None,
    ) -> Tensor:
        check(norm in (None, "forward", "backward", "ortho"), f"fft: there is no norm {norm!r}")
        if dim is None and s is not None:
            dim = range(-len(s), 0)
        dims = wrap_dims(dim, x.ndim)
        check(len(dims) > 0, "fft: there is no dimension to transform")
        check(s is None or len(s) == len(dims), "fft: s and dim differ in length")
        lengths = [x.shape[d] for d in dims]
        if transform is _from_half:
            lengths[-1] = 2 * (lengths[-1] - 1)
        for position, given in enumerate(s or ()):
            if not known(given == -1):
                lengths[position] = given
        scaling = scalings.get(norm or "backward", UNSCALED)
        return transform(to_float(x), dims, lengths, scaling, forward)

    @transcribes(getattr(aten, f"fft_{name}2"))
    def two(
        x: Tensor,
        s: Sequence[int] | None = None,
        dim: Sequence[int] | None = (-2, -1),
        norm: str | None = None,
    ) -> Tensor:
        return several(x, s, dim, norm)

    @transcribes(getattr(aten, f"fft_{name}"))
    def one(x: Tensor, n: Size | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return several(x, None if n is None else [n], [dim], norm)


_register("fft", _whole, forward=True)
_register("ifft", _whole, forward=False)
_register("rfft", _to_half, forward=True)
_register("ihfft", _to_half, forward=False)
_register("hfft", _from_half, forward=True)
_register("irfft", _from_half, forward=False)


@transcribes(aten.stft.default)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Gathers the frames, where eager strides over the signal's storage."""
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    check(x.ndim in (1, 2), "stft: expected a signal or a batch of them")
    check(hop > 0 and 0 < width <= n_fft, "stft: hop_length or win_length is out of range")
    check(x.shape[-1] >= n_fft, "stft: the signal is shorter than n_fft")
    window = x.new_ones(width) if window is None else window
    check(window.ndim == 1 and window.shape[0] == width, "stft: the window's length is wrong")
    is_complex = x.is_complex() or window.is_complex()
    check(return_complex is not None or is_complex, "stft: a real input needs return_complex")
    left = (n_fft - width) // 2
    if align_to_window:
        x = extend(x, -1, 0, left, left)
    span = width if align_to_window else n_fft
    count = (x.shape[-1] - 2 * left * bool(align_to_window) - span) // hop + 1
    index = positions(count, x).unsqueeze(1) * hop + positions(n_fft, x)
    frames = aten.index(x, [None] * (x.ndim - 1) + [index.clamp(max=x.shape[-1] - 1)])
    frames = frames * extend(window, 0, 0, left, n_fft - width - left)
    transform = (
        torch.fft.rfft if (not is_complex if onesided is None else onesided) else torch.fft.fft
    )
    result = transform(frames, norm="ortho" if normalized else None).transpose(-2, -1)
    return torch.view_as_real(result) if return_complex is False else result
