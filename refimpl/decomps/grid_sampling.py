"""`F.grid_sample` in two or three dimensions, as a gather for each corner, and `F.affine_grid`."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import Size, along, as_tensor, check_nonempty, positions, widen
from refimpl.decomps.registry import transcribes
from refimpl.decomps.resampling import keys_cubic

aten = torch.ops.aten
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _bring_inside(at: Tensor, size: Size, padding: int, align_corners: bool) -> Tensor:
    if padding == ZEROS:
        return at
    if padding == REFLECTION:
        edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
        span = torch.sym_max(span, 1)
        # Both steps are exact, so a point lands just where eager's does.
        distance = (at - edge).abs() % (2 * span)
        at = torch.where(distance < span, distance, 2 * span - distance) + edge
    # On the border itself, eager gives the point no gradient.
    return torch.where((at > 0) & (at < size - 1), at, at.detach().clamp(0, size - 1))


def _taps(
    grid: Tensor, size: Size, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The positions that each point reads along one dimension, and their weights."""
    at = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if mode == CUBIC:
        taps = [at.floor() + offset for offset in (-1, 0, 1, 2)]
        return [(_bring_inside(t, size, padding, align_corners), keys_cubic(at - t)) for t in taps]
    at = _bring_inside(at, size, padding, align_corners)
    if mode == NEAREST:
        return [(at.round(), torch.ones_like(at))]
    left = at.floor()
    return [(left, left + 1 - at), (left + 1, at - left)]


@transcribes(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    image = x.shape[2:]
    check(x.ndim == grid.ndim and x.ndim in (4, 5), "grid_sample: expected 4 or 5 dimensions")
    check(grid.shape[-1] == len(image), "grid_sample: a point needs a coordinate a dimension")
    check(x.shape[0] == grid.shape[0], "grid_sample: the input and the grid differ in batch size")
    check(mode != CUBIC or x.ndim == 4, "grid_sample: bicubic needs 4 dimensions")
    check_nonempty(image, "grid_sample: the image is empty")
    pixels = widen(x).movedim(1, -1)
    batch = along(positions(x.shape[0], x), 0, x.ndim - 1)
    taps = [
        _taps(widen(grid).select(-1, -1 - dim), size, mode, padding, align_corners)
        for dim, size in enumerate(image)
    ]
    terms = []
    for corner in itertools.product(*taps):
        wanted = [at for at, _ in corner]
        index = [at.int().clamp(0, size - 1) for at, size in zip(wanted, image, strict=True)]
        inside = torch.stack([i == at for i, at in zip(index, wanted, strict=True)], -1)
        values = torch.where(inside.all(-1, True), aten.index(pixels, [batch, *index]), 0)
        terms.append(values * math.prod(weight.unsqueeze(-1) for _, weight in corner))
    return sum(terms[1:], terms[0]).movedim(-1, 1).to(x.dtype).contiguous()


@transcribes(aten.affine_grid_generator)
def affine_grid(theta: Tensor, size: Sequence[Size], align_corners: bool) -> Tensor:
    """Has no shortcut for a dimension of one pixel."""
    check(theta.shape[0] == size[0], "affine_grid: theta and the size differ in batch size")
    image = size[2:]
    matrix = theta.reshape(theta.shape[0], *[1] * len(image), *theta.shape[1:])
    grid = matrix.select(-1, -1)
    for dim, length in enumerate(image):
        span = as_tensor(length - 1 if align_corners else length, theta).clamp(min=1)
        coordinate = (2 * positions(length, theta) - (length - 1)) / span
        grid = grid + along(coordinate, dim + 1, len(size)) * matrix.select(-1, -2 - dim)
    return grid
