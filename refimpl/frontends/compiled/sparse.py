"""A sparse matrix that a call is given runs as its parts, and gets its gradient from theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import pytree
from refimpl.tracing.sparse.matrices import COO, Rebuild
from refimpl.tracing.sparse.parts import index_names, is_sparse
from refimpl.tracing.state.heap import Heap


def with_sparse(args: Any, kwargs: Any, leaves: Sequence[object]) -> set[int | str]:
    """The arguments that have a sparse leaf. They are watched as objects, which finds its parts."""
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.layout is not torch.strided:
            given = (*enumerate(args), *kwargs.items())
            return {key for key, x in given if any(map(is_sparse, pytree.tree_leaves(x)))}
    return set()


def tracked(operand: Tensor, heap: Heap) -> Tensor:
    """`operand`, or if it is part of a sparse matrix, a tensor whose gradient goes to that."""
    found = heap.find(operand)
    if found is None or found.parent is None or found.key not in ("values", "zeros"):
        return operand
    matrix, parts = found.parent.of.value, found.parent.parts
    if not is_sparse(matrix):
        return operand
    indices = [parts[name] for name in index_names(matrix.layout)] * (found.key == "values")
    return _Part.apply(matrix, operand.detach(), parts["is_coalesced"], *indices)


class _Part(torch.autograd.Function):
    """With indices, the part is the values, and the gradient is sparse. Otherwise it is dense."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, part: Tensor, is_coalesced: bool, *indices: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*indices)
        ctx.shape, ctx.rebuild = matrix.shape, Rebuild(matrix.layout, is_coalesced)
        return part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        indices = ctx.saved_tensors
        if gradient is not None and indices:
            gradient = _sparse(ctx.rebuild, ctx.shape, gradient, indices)
        return gradient, None, None, *[None] * len(indices)


def _sparse(
    rebuild: Rebuild, shape: torch.Size, values: Tensor, indices: Sequence[Tensor]
) -> Tensor:
    gradient = rebuild([*shape, values, *(x.clone() for x in indices)])
    if rebuild.is_coalesced:
        return gradient
    # Each repeat of an entry has all of that entry's gradient, and eager gives it once.
    sums = gradient.coalesce()
    counts = rebuild([*shape, torch.ones_like(values), *indices]).coalesce().values()
    return Rebuild(COO, True)([*shape, sums.values() / counts, sums.indices()])
