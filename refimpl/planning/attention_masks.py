"""Gives attention the formula of its mask, in place of a tensor with an entry for each pair.

Under a tracer, `transformers` builds `(columns <= rows) & is_token` where eager would have no mask.
The attention node's `mask` becomes nested tuples, `(name, operand, ...)`, whose leaves are numbers,
or tensors that lack either the queries' dimension or the keys'.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from refimpl.decomps.attention import attention
from refimpl.lowerings.attention import MASK_OPS
from refimpl.planning.nodes import Builder, erase_unread, is_aten, is_builtin, tensor_of
from refimpl.planning.symbols import tensors_of

aten = torch.ops.aten

# The kernel holds the scores of a shorter sequence whole.
_LONG = 512
# Each block of each layer computes a formula again, and a node that is read twice counts twice.
_MOST_OPS = 32
_MASK = 3


def has_long_mask(node: Node) -> bool:
    return node.target is attention and _is_pairwise(node.args[_MASK])


def pass_formulas(graph: Graph) -> None:
    for node in list(filter(has_long_mask, graph.nodes)):
        mask = node.args[_MASK]
        sources = list(islice(_pairwise_sources(mask), _MOST_OPS + 1))
        is_formula = len(sources) <= _MOST_OPS and all(map(_is_simple, sources))
        if is_formula and tensor_of(mask).dtype == torch.bool:
            node.update_arg(_MASK, _formula(mask, Builder(node)))
            erase_unread(sorted(set(sources)))


def _is_pairwise(x: Argument) -> bool:
    if not (isinstance(x, Node) and tensors_of(x)):
        return False
    sides = tensor_of(x).shape[-2:]
    return sum(not isinstance(side, int) or side >= _LONG for side in sides) == 2


def _pairwise_sources(node: Argument) -> Iterator[Node]:
    if isinstance(node, Node) and _is_pairwise(node):
        yield node
        for operand in node.args:
            yield from _pairwise_sources(operand)


def _is_simple(node: Node) -> bool:
    """Whether JAX's op of the same name does the same, with no promotion and no rounding."""
    if node.target is aten.expand.default:
        return True
    if node.target is aten.unsqueeze.default:
        return _new_dim(node) < -2
    if not (is_aten(node) and _name(node) in MASK_OPS and is_builtin(node)) or node.kwargs:
        return False
    dtype = tensor_of(node.args[0]).dtype if isinstance(node.args[0], Node) else None

    def suits(x: Argument) -> bool:
        if isinstance(x, Node):
            return [each.dtype for each in tensors_of(x)] == [dtype]
        return dtype != torch.bool and type(x) is int and abs(x) < 2**31

    is_exact = dtype in (torch.bool, torch.int32, torch.int64)
    return is_exact and len(node.args) <= 2 and all(map(suits, node.args))


def _formula(x: Argument, builder: Builder, new_dims: tuple[int, ...] = ()) -> Argument:
    """`new_dims` are those that later ops insert, in that order, and count from the end."""
    if not isinstance(x, Node):
        return x
    if not _is_pairwise(x):
        shape = list(tensor_of(x).shape)
        for dim in new_dims:
            shape.insert(max(len(shape) + 1 + dim, 0), 1)
        return builder.view(x, shape)
    if x.target is aten.expand.default:
        return _formula(x.args[0], builder, new_dims)
    if x.target is aten.unsqueeze.default:
        return _formula(x.args[0], builder, (_new_dim(x), *new_dims))
    return _name(x), *(_formula(operand, builder, new_dims) for operand in x.args)


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _new_dim(unsqueeze: Node) -> int:
    rank = tensor_of(unsqueeze).ndim
    return int(unsqueeze.args[1]) % rank - rank  # type: ignore[arg-type]
