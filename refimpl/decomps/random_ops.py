"""Random ops and dropout, from `rand` and `randn`. They follow eager's laws, not its stream."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.checks import check
from refimpl.decomps.operands import Size, check_values, widen
from refimpl.decomps.registry import shape_rule, transcribes

aten = torch.ops.aten


def _unit(like: Tensor, shape: Sequence[Size] | None = None) -> Tensor:
    """Uniform on [0, 1), in at least float32."""
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return torch.rand(like.shape if shape is None else shape, dtype=dtype, device=like.device)


def _normal(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device)


def _exponential(like: Tensor) -> Tensor:
    draw = -(-_unit(like)).log1p()
    return draw.clamp(min=torch.finfo(draw.dtype).tiny)


def _fills(op: Op, draw: Callable[..., Tensor]) -> None:
    """Registers an op that fills a tensor like its first argument from the global generator."""

    @transcribes(op)
    def fill(x: Tensor, *parameters: object, generator: torch.Generator | None = None) -> Tensor:
        return draw(x, *parameters).to(x.dtype) if generator is None else NotImplemented


_fills(aten.uniform.default, lambda x, low=0.0, high=1.0: low + (high - low) * _unit(x))
_fills(aten.normal_functional.default, lambda x, mean=0.0, std=1.0: mean + std * _normal(x))
_fills(aten.log_normal.default, lambda x, mean=1.0, std=2.0: (mean + std * _normal(x)).exp())
_fills(aten.exponential.default, lambda x, rate=1.0: _exponential(x) / rate)
_fills(aten.geometric.default, lambda x, p: (_exponential(x) / -math.log1p(-p)).ceil())
_fills(
    aten.cauchy.default,
    lambda x, median=0.0, sigma=1.0: median + sigma * (math.pi * (_unit(x) - 0.5)).tan(),
)
for _op in (aten.bernoulli.p, aten.bernoulli.Tensor):
    _fills(_op, lambda x, p=0.5: _unit(x) < p)


def _register_like(op: Op, build: Callable[..., Tensor]) -> None:
    @transcribes(op)
    def like(
        x: Tensor,
        *bounds: Size,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        **_: object,
    ) -> Tensor:
        return build(*bounds, x.shape, dtype=dtype or x.dtype, device=device or x.device)


_register_like(aten.rand_like.default, torch.rand)
_register_like(aten.randn_like.default, torch.randn)
_register_like(aten.randint_like.default, torch.randint)
_register_like(aten.randint_like.low_dtype, torch.randint)


@transcribes(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(
    mean: Any, std: Tensor | float = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    if generator is not None:
        return NotImplemented
    if isinstance(std, Tensor):
        check_values(std >= 0, "normal: a standard deviation is negative")
    else:
        check(std >= 0, "normal: the standard deviation is negative")
    # Eager's gradient with respect to both is zero.
    return (mean + std * _normal(mean + std)).detach()


@transcribes(aten.multinomial)
def multinomial(
    weights: Tensor,
    count: Size,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Races exponential clocks, or with replacement inverts the cumulative weights."""
    if generator is not None:
        return NotImplemented
    check(weights.ndim in (1, 2), "multinomial: expected a vector or a matrix")
    check(count >= 1, "multinomial: expected at least one sample")
    check(weights.shape[-1] >= 1, "multinomial: there is nothing to choose from")
    weights = widen(weights.detach())
    check_values(
        (weights >= 0) & weights.isfinite(), "multinomial: a weight is negative or not finite"
    )
    check_values(weights.sum(-1) > 0, "multinomial: the weights add up to zero")
    if not replacement:
        check(count <= weights.shape[-1], "multinomial: more samples than choices")
        return (weights / _exponential(weights)).topk(count).indices
    cumulative = weights.cumsum(-1)
    draws = (1 - _unit(weights, [*weights.shape[:-1], count])) * cumulative.amax(-1, True)
    return torch.searchsorted(cumulative, draws)


@shape_rule(aten.binomial.default)
def binomial_shape(
    count: Tensor, probability: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    return count.new_empty(torch.broadcast_tensors(count, probability)[0].shape)


@shape_rule(aten._sample_dirichlet.default)
def dirichlet_shape(concentration: Tensor, generator: torch.Generator | None = None) -> Tensor:
    return concentration.new_empty(concentration.shape)


@transcribes(aten.rrelu_with_noise_functional)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slope = torch.where(x <= 0, lower + (upper - lower) * _unit(x), 1).to(x.dtype)
    return x * slope, slope


def _is_inactive(p: float, train: bool) -> bool:
    check(0 <= p <= 1, f"dropout: the probability must be between 0 and 1, got {p}")
    return p == 0 or not train


@transcribes(aten.dropout)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Has no shortcut for an empty input."""
    return x if _is_inactive(p, train) else aten.native_dropout(x, p, True)[0]


def _register_dropout(op: Op, whole_channels: bool, keeps_moments: bool) -> None:
    @transcribes(op)
    def variant(x: Tensor, p: float, train: bool) -> Tensor:
        if _is_inactive(p, train):
            return x
        if p == 1:
            return x * 0
        check(x.ndim >= 2 or not whole_channels, "dropout of channels needs 2 dimensions")
        shape = [*x.shape[:2], *[1] * (x.ndim - 2)] if whole_channels else x.shape
        kept = (_unit(x, shape) >= p).to(x.dtype)
        if not keeps_moments:
            return x * (kept / (1 - p))
        saturation = 1.7580993408473766  # Where SELU tends for very negative inputs, negated.
        scale = ((saturation**2 * p + 1) * (1 - p)) ** -0.5
        return (x * kept + saturation * (kept - 1 + p)) * scale


_register_dropout(aten.feature_dropout, whole_channels=True, keeps_moments=False)
_register_dropout(aten.alpha_dropout, whole_channels=False, keeps_moments=True)
_register_dropout(aten.feature_alpha_dropout, whole_channels=True, keeps_moments=True)
