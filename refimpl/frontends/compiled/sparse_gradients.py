"""The sparse gradient of an embedding table, as a tensor."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from refimpl._torch_compat import is_batched
from refimpl.frontends import boundary
from refimpl.frontends.compiled.lookups import Lookup
from refimpl.frontends.device import views
from refimpl.frontends.device.tensor import DeviceTensor


def rows_of(
    lookup: Lookup, gradient: jax.Array, indices: jax.Array, sizes: jax.Array
) -> tuple[Tensor, Tensor]:
    """One lookup's indices and the gradients of their rows, from their buffers."""
    if lookup.scale_grad_by_freq:
        raise RuntimeError("embedding: scale_grad_by_freq is not supported with sparse gradients")
    like, live = lookup.node.meta["val"], boundary.download(sizes).tolist()
    device = boundary.HOST if like.is_cpu else like.device
    places = torch.tensor(
        boundary.download(indices, live).ravel(), dtype=torch.int64, device=device
    )
    values = boundary.to_torch(gradient, [*live, like.shape[-1]], like.dtype, device)
    values = values.reshape(len(places), like.shape[-1])
    if lookup.padding_idx < 0:
        return places, values
    counted = places != lookup.padding_idx
    return places[counted], values[counted]


def joined(rows: Sequence[tuple[Tensor, Tensor]], shape: torch.Size) -> Tensor:
    """As in eager, a row that is looked up twice has two entries."""
    places, values = rows[0] if len(rows) == 1 else map(torch.cat, zip(*rows, strict=True))
    return torch.sparse_coo_tensor(places[None], values, shape, check_invariants=False)


def as_sparse(gradient: Tensor | None) -> Any:
    """The rows that aren't zero, of a gradient that JAX gave for the whole table."""
    if gradient is None or gradient.is_sparse or is_batched(gradient):
        return gradient
    is_there = type(gradient) is DeviceTensor and not gradient.requires_grad
    return (views.host_copy(gradient) if is_there else gradient).to_sparse(1)


def sparse_rows(table: Tensor) -> Tensor:
    """`table`, whose gradient is made sparse on its way."""
    return _SparseRows.apply(table)


class _SparseRows(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor) -> Tensor:
        return table.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return as_sparse(gradient)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent
