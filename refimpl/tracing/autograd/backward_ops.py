"""ATen's backward ops that are just the gradient of their forward op, which the graph then takes.

Those with a formula of their own are in `decomps/backward/`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import HAS_LANCZOS
from refimpl.decomps.operands import Size, check_same_shape
from refimpl.decomps.registry import transcribes
from refimpl.tracing.recording.derivative_ops import derivatives, tracked

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]


def _pulled(forward: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> list[Tensor]:
    """XLA drops the forward op wherever the gradient doesn't read its result."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        sources = [tracked(x) for x in inputs]
        result = forward(*sources)
    check_same_shape(grad.shape, result.shape, "the gradient must have the forward result's shape")
    return derivatives([result], sources, [grad], False, 0, create_graph)


def _masked(mask: Sequence[bool], gradients: Sequence[Tensor]) -> Gradients:
    return tuple(x if is_wanted else None for x, is_wanted in zip(gradients, mask, strict=True))


def _backward_of(name: str) -> object:
    return getattr(aten, f"{name}_backward")


@transcribes(aten.convolution_backward)
def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Sequence[int] | None, *settings: Any
) -> Gradients:
    found = _pulled(lambda *each: aten.convolution(*each, None, *settings[:-1]), grad, x, weight)
    return _masked(settings[-1], [*found, grad.sum([0, *range(2, grad.ndim)])])


def _register_of_input(name: str) -> None:
    """For a backward op whose arguments after the first are the forward op's."""

    @transcribes(_backward_of(name))
    def backward(grad: Tensor, x: Tensor, *settings: object) -> Tensor:
        return _pulled(lambda x: getattr(aten, name)(x, *settings), grad, x)[0]


def _register_adaptive(name: str, rank: int) -> None:
    @transcribes(_backward_of(name))
    def backward(grad: Tensor, x: Tensor) -> Tensor:
        return _pulled(lambda x: getattr(aten, name)(x, grad.shape[-rank:]), grad, x)[0]


def _register_resampling(name: str) -> None:
    @transcribes(_backward_of(name))
    def backward(
        grad: Tensor, lengths: Sequence[int], shape: Sequence[Size], *settings: object
    ) -> Tensor:
        forward = getattr(aten, name).default
        return _pulled(lambda x: forward(x, lengths, *settings), grad, grad.new_zeros(shape))[0]


def _register_grid_sampler(name: str) -> None:
    @transcribes(_backward_of(name))
    def backward(grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Gradients:
        found = _pulled(lambda *each: getattr(aten, name)(*each, *settings[:-1]), grad, x, grid)
        # Eager gives the grid's whatever the mask says.
        return _masked([settings[-1][0], True], found)


_register_of_input("multi_margin_loss")
for _rank in (1, 2, 3):
    _register_of_input(f"reflection_pad{_rank}d")
    _register_of_input(f"replication_pad{_rank}d")
    _register_resampling(f"upsample_nearest{_rank}d")
    _register_resampling(f"_upsample_nearest_exact{_rank}d")
for _rank in (2, 3):
    _register_of_input(f"avg_pool{_rank}d")
    _register_adaptive(f"_adaptive_avg_pool{_rank}d", _rank)
    _register_grid_sampler(f"grid_sampler_{_rank}d")
for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    _register_resampling(f"upsample_{_name}")
for _name in ("bilinear", "bicubic", *["lanczos"] * HAS_LANCZOS):
    _register_resampling(f"_upsample_{_name}2d_aa")


@transcribes(aten.unfold_backward)
def unfold_backward(grad: Tensor, shape: Sequence[Size], *window: int) -> Tensor:
    return _pulled(lambda x: aten.unfold(x, *window), grad, grad.new_zeros(shape))[0]


@transcribes(aten._cdist_backward)
def cdist_backward(grad: Tensor, x: Tensor, others: Tensor, p: float, distances: Tensor) -> Tensor:
    x = x.expand([*grad.shape[:-2], *x.shape[-2:]])
    mode = "donot_use_mm_for_euclid_dist"
    return _pulled(lambda x: torch.cdist(x, others, p, mode), grad, x)[0]


@transcribes(aten._pdist_backward)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    return _pulled(lambda x: aten.pdist(x, p), grad, x)[0]


@transcribes(aten._weight_norm_interface_backward)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> Gradients:
    def forward(*operands: Tensor) -> Tensor:
        return aten._weight_norm_interface(*operands, dim)[0]

    return tuple(_pulled(forward, grad, direction, length))
