"""Joins a compiled call's results to PyTorch's autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from refimpl.errors import UnsupportedError
from refimpl.runtime.symbols import traced_values

aten = torch.ops.aten

# These read only the shape of their first operand.
_NO_GRADIENT = {aten.detach.default, aten.full_like.default, aten.empty_like.default}
_NO_GRADIENT |= {aten.rand_like.default, aten.randn_like.default}

Backward = Callable[[Sequence[torch.Tensor | None]], Sequence[torch.Tensor | None]]


def gradient_sources(module: GraphModule, read: Mapping[Node, list[Node]]) -> list[frozenset[int]]:
    """For each result, the positions of the placeholders that its gradient can reach.

    Eager leaves `.grad` as None for the others, and an optimiser treats that unlike zeros. `read`
    overrides the operands of some nodes.
    """
    bits = {node: 1 << i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    reached: dict[Node, int] = {}
    for node in module.graph.nodes:
        reached[node] = 0
        if any(map(_is_differentiable, traced_values(node))) and node.target not in _NO_GRADIENT:
            reached[node] = bits.get(node, 0)
            for operand in read.get(node, node.all_input_nodes):
                reached[node] |= reached[operand]
    results: Any = module.graph.output_node().args[0]
    masks = [reached[result] if isinstance(result, Node) else 0 for result in results]
    return [frozenset(i for i in range(mask.bit_length()) if mask >> i & 1) for mask in masks]


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


class CompiledCall(torch.autograd.Function):
    """The results exist already, as nothing may be recorded before the call's checks pass."""

    @staticmethod
    def forward(
        ctx: Any, backward: Backward, results: list[torch.Tensor], *operands: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        # Autograd drops saved tensors after the backward pass, and the residuals go with this one.
        ticket = torch.empty(0)
        ticket.backward_pass = backward  # type: ignore[attr-defined]
        ctx.save_for_backward(ticket)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "a compiled model has first derivatives only, and create_graph=True asks for more: "
                "use to_jax, where jax.grad nests"
            )
        (ticket,) = ctx.saved_tensors
        return None, None, *ticket.backward_pass(cotangents)
