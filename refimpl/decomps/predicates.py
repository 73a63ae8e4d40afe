"""Ops that give Python a `bool`. Each becomes one boolean read from the graph, then a branch."""

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.registry import transcribes

aten = torch.ops.aten


@transcribes(aten.is_nonzero.default)
def is_nonzero(x: Tensor) -> bool:
    check(x.numel() == 1, "Boolean value of a Tensor without exactly one value is ambiguous")
    return bool((x if x.dtype == torch.bool else x != 0).item())


@transcribes(aten.item.default)
def item(x: Tensor) -> object:
    check(x.numel() == 1, f"a Tensor with {x.numel()} elements cannot be converted to Scalar")
    return aten._local_scalar_dense(x)


@transcribes(aten.equal.default)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and is_nonzero((a == b).all())


@transcribes(aten.allclose.default)
def allclose(a: Tensor, b: Tensor, *tolerances: float) -> bool:
    return is_nonzero(aten.isclose(a, b, *tolerances).all())
