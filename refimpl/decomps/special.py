"""Bessel functions, `log_ndtr` and Chebyshev polynomials, from integrals and closed forms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Op
from refimpl.decomps.operands import Number, positions, to_float, widen
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten
Function = Callable[[Tensor], Tensor]


def _integral(integrand: Function, end: Tensor) -> Tensor:
    """The midpoint rule from zero. It converges exponentially for even, decaying integrands."""
    nodes = 128 if end.dtype == torch.float64 else 48
    width = end.detach() / nodes
    return (integrand((positions(nodes, end) + 0.5) * width) * width).sum(-1)


def _reach(x: Tensor) -> Tensor:
    """The s at which exp(-2 x s^2) is lost in rounding."""
    return (-0.75 * math.log(torch.finfo(x.dtype).eps) / x).sqrt()


def _scaled_i(order: int, x: Tensor) -> Tensor:
    """exp(-|x|) I(x): the mean of exp(|x| (cos t - 1)) (x sin(t)^2)^order over half a turn."""
    x = x.unsqueeze(-1)

    def integrand(t: Tensor) -> Tensor:
        decay = (-2 * x.abs() * (t / 2).sin() ** 2).exp()
        return decay * x * t.sin() ** 2 if order else decay

    mean = _integral(integrand, 2 * _reach(x.abs()).clamp(max=1).asin()) / math.pi
    return torch.where(x.squeeze(-1).isinf(), 0, mean)


def _scaled_k(order: int, x: Tensor) -> Tensor:
    """exp(x) K(x): the integral of exp(x (1 - cosh t)) cosh(order t) over positive t."""

    def integrand(t: Tensor) -> Tensor:
        return (-2 * x.unsqueeze(-1) * (t / 2).sinh() ** 2).exp() * (order * t).cosh()

    value = _integral(integrand, 2 * _reach(x.unsqueeze(-1)).asinh())
    return torch.where(x == 0, math.inf, torch.where(x == math.inf, 0, value))


def _register(function: Function, *ops: Op) -> None:
    @transcribes(*ops)
    def in_float32_or_wider(x: Tensor) -> Tensor:
        return function(widen(to_float(x))).to(to_float(x).dtype)


_register(lambda x: _scaled_i(0, x), aten.special_i0e)
_register(lambda x: _scaled_i(1, x), aten.special_i1e)
_register(lambda x: _scaled_k(0, x), aten.special_scaled_modified_bessel_k0)
_register(lambda x: _scaled_k(1, x), aten.special_scaled_modified_bessel_k1)
_register(lambda x: aten.special_i0e(x) * x.abs().exp(), aten.i0, aten.special_modified_bessel_i0)
_register(
    lambda x: aten.special_i1e(x) * x.abs().exp(), aten.special_i1, aten.special_modified_bessel_i1
)
_register(lambda x: _scaled_k(0, x) * (-x).exp(), aten.special_modified_bessel_k0)
_register(lambda x: _scaled_k(1, x) * (-x).exp(), aten.special_modified_bessel_k1)


def _log_ndtr(x: Tensor) -> Tensor:
    """Each side gets only its own arguments: an overflow on the other would make a NaN gradient."""
    is_left = x < 0
    left, right = (torch.where(side, x, 0) * math.sqrt(0.5) for side in (is_left, ~is_left))
    tail = (torch.special.erfcx(-left) / 2).log() - left.square()
    return torch.where(is_left, tail, (right.erfc() / -2).log1p())


_register(_log_ndtr, aten.special_log_ndtr)


# Each kind is f((n + shift) t) / f(shift t) at cos(t), where f is a cosine or a sine. Beyond 1 the
# functions are hyperbolic. Below 0 it is the kind that it mirrors, with the sign of (-1)^n.
#              f is a sine, shift, mirror
_CHEBYSHEV = {
    "t": (False, 0.0, "t"),
    "u": (True, 1.0, "u"),
    "v": (False, 0.5, "w"),
    "w": (True, 0.5, "v"),
}


def _chebyshev_of_positive(kind: str, x: Tensor, n: Tensor) -> Tensor:
    is_sine, shift, _ = _CHEBYSHEV[kind]
    inner, outer = x.clamp(max=1).acos(), x.clamp(min=1).acosh()
    circular, hyperbolic = (torch.sin, torch.sinh) if is_sine else (torch.cos, torch.cosh)
    value = torch.where(
        x < 1,
        circular((n + shift) * inner) / circular(shift * inner),
        hyperbolic((n + shift) * outer) / hyperbolic(shift * outer),
    )
    return torch.where(x == 1, (n + shift) / shift, value) if is_sine else value


def _register_chebyshev(kind: str, shifted: bool) -> None:
    @transcribes(getattr(aten, f"special_{'shifted_' * shifted}chebyshev_polynomial_{kind}"))
    def polynomial(x: Any, n: Tensor | Number) -> Tensor:
        """Has no loop over the degree, which is data."""
        like = to_float(x + n)
        x, n = (each + torch.zeros_like(widen(like)) for each in (x, n))
        x, n = (2 * x - 1 if shifted else x).detach(), n.detach().trunc()
        mirrored = (1 - 2 * (n % 2)) * _chebyshev_of_positive(_CHEBYSHEV[kind][2], -x, n)
        value = torch.where(x < 0, mirrored, _chebyshev_of_positive(kind, x, n))
        return torch.where(n <= 0, n == 0, value).to(like.dtype)


for _kind in _CHEBYSHEV:
    _register_chebyshev(_kind, shifted=False)
    _register_chebyshev(_kind, shifted=True)
