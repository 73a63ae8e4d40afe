"""The ops by which a graph differentiates itself, and how torch runs and batches them.

    tracked(x)      `x`, as something to differentiate by
    tap(x, inputs, what)
                    the same, for a deferred backward pass that may give `inputs` gradients
    derivatives(outputs, sources, directions, forward, batch, create_graph)
                    a vector-Jacobian product for each source, or with `forward` a Jacobian-vector
                    product for each output. `directions` and the results have `batch` more
                    leading dimensions.

The ops between the sources and the outputs stay where they are, so they run once, and a model's
sizes, branches and random numbers need no second copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl.errors import UnsupportedError

_LIBRARY = torch.library.Library("refimpl", "FRAGMENT")
_LIBRARY.define("tracked(Tensor x) -> Tensor")
_LIBRARY.define("tap(Tensor x, Tensor[] inputs, str what) -> Tensor")
_LIBRARY.define(
    "derivatives(Tensor[] outputs, Tensor[] sources, Tensor[] directions, bool forward, "
    "int batch, bool create_graph) -> Tensor[]"
)
tracked = torch.ops.refimpl.tracked.default
tap = torch.ops.refimpl.tap.default
derivatives = torch.ops.refimpl.derivatives.default

Tensors = Sequence[Tensor]


def _tracked(x: Tensor, *_: object) -> Tensor:
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _derivatives(
    outputs: Tensors,
    sources: Tensors,
    directions: Tensors,
    forward: bool,
    batch: int,
    create_graph: bool,
) -> list[Tensor]:
    if not torch.is_grad_enabled():
        raise UnsupportedError(
            "this program differentiates itself, for which torch needs gradients on: "
            "call it under torch.enable_grad()"
        )
    if forward:
        # A vector-Jacobian product is linear in its vector, so its own is the product we want.
        vectors = [torch.zeros_like(x, requires_grad=True) for x in outputs]
        outputs, sources = _pulled(outputs, sources, vectors, create_graph=True), vectors
    if not batch:
        return _pulled(outputs, sources, directions, create_graph)
    leading = directions[0].shape[:batch]
    rows = zip(*(x.flatten(0, batch - 1) for x in directions), strict=True)
    found = [_pulled(outputs, sources, row, create_graph) for row in rows]
    return [
        torch.cat([x.new_zeros(0), *(row[i].flatten() for row in found)]).view(*leading, *x.shape)
        for i, x in enumerate(sources)
    ]


def _pulled(
    outputs: Tensors, sources: Tensors, vectors: Tensors, create_graph: bool
) -> list[Tensor]:
    pairs = [pair for pair in zip(outputs, vectors, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in sources]
    outputs, vectors = zip(*pairs, strict=True)
    found = torch.autograd.grad(
        outputs, sources, vectors, True, create_graph, materialize_grads=True
    )
    return [x.contiguous() for x in found]


def _batched(
    info: Any,
    dims: Sequence[Any],
    outputs: Tensors,
    sources: Tensors,
    directions: Tensors,
    forward: bool,
    batch: int,
    create_graph: bool,
) -> tuple[list[Tensor], list[int]]:
    """The outputs and the sources can't be moved or copied: the graph's path joins just these."""
    size, operands = info.batch_size, (outputs, sources)
    starts, ends = (dims[1], dims[0]) if forward else (dims[0], dims[1])
    directions = [
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(directions, dims[2], strict=True)
    ]
    if None not in (*starts, *ends):
        # Examples don't mix, so one product serves them all.
        moved = [x.movedim(0, batch + dim) for x, dim in zip(directions, starts, strict=True)]
        found = derivatives(*operands, moved, forward, batch, create_graph)
        return found, [batch + dim for dim in ends]
    spread = [
        x if dim is None else _on_diagonal(x, 1 + batch + dim)
        for x, dim in zip(directions, starts, strict=True)
    ]
    found = derivatives(*operands, spread, forward, batch + 1, create_graph)
    own = [
        x if dim is None else x.diagonal(0, 0, 1 + batch + dim).movedim(-1, 0)
        for x, dim in zip(found, ends, strict=True)
    ]
    return own, [0] * len(own)


def _on_diagonal(x: Tensor, dim: int) -> Tensor:
    """With a new dimension `dim`, along which each example is zero but in its own place."""
    return torch.diag_embed(x.movedim(0, -1), 0, 0, dim)


_LIBRARY.impl("tracked", _tracked, "CompositeImplicitAutograd")
_LIBRARY.impl("tap", _tracked, "CompositeImplicitAutograd")
_LIBRARY.impl("derivatives", _derivatives, "CompositeImplicitAutograd")
torch.library.register_vmap(tracked, lambda info, dims, x: (tracked(x), dims[0]), lib=_LIBRARY)
torch.library.register_vmap(derivatives, _batched, lib=_LIBRARY)
