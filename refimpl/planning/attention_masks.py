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
from refimpl.kernels._attention.blocks import LONG
from refimpl.lowerings.attention import MASK_OPS
from refimpl.planning.nodes import Builder, arguments, erase_unread, is_aten, is_builtin, tensor_of
from refimpl.planning.symbols import tensors_of

aten = torch.ops.aten

# Each block of each layer computes a formula again, and a node that is read twice counts twice.
_MOST_OPS = 32
_MASK = 3
# These keep their operand's elements in place, if its shape stays the same but for new 1s.
_VIEWS = (
    aten.alias.default,
    aten.clone.default,
    aten.slice.Tensor,
    aten.unsqueeze.default,
    aten.view.default,
)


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
    return sum(not isinstance(side, int) or side >= LONG for side in sides) == 2


def _pairwise_sources(node: Argument) -> Iterator[Node]:
    if isinstance(node, Node) and _is_pairwise(node):
        yield node
        for operand in node.args:
            yield from _pairwise_sources(operand)


def _is_simple(node: Node) -> bool:
    """Whether JAX's op of the same name does the same, with no promotion and no rounding."""
    if node.target in (aten.expand.default, aten.full.default):
        return True
    if node.target in _VIEWS:
        return _new_dims(node) is not None
    if not (is_aten(node) and _name(node) in MASK_OPS and is_builtin(node)) or node.kwargs:
        return False
    dtype = tensor_of(node.args[0]).dtype if isinstance(node.args[0], Node) else None

    def suits(x: Argument) -> bool:
        if isinstance(x, Node):
            return [each.dtype for each in tensors_of(x)] == [dtype]
        return dtype != torch.bool and type(x) is int and abs(x) < 2**31

    is_exact = dtype in (torch.bool, torch.int32, torch.int64)
    has_alpha = _name(node) == "sub" and len(node.args) > 2
    return is_exact and not has_alpha and all(map(suits, node.args))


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
    if x.target is aten.full.default:
        return builder.full([], arguments(x)["fill_value"], tensor_of(x).dtype)
    if x.target in _VIEWS:
        return _formula(x.args[0], builder, (*(_new_dims(x) or ()), *new_dims))
    return _name(x), *(_formula(operand, builder, new_dims) for operand in x.args)


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _new_dims(view: Node) -> list[int] | None:
    """The dimensions of size 1 that a view inserts, from the end. None if it does anything else."""
    old, inserted = list(tensor_of(view.args[0]).shape), []
    for place, size in enumerate(reversed(tensor_of(view).shape)):
        if old[-1:] == [size]:
            old.pop()
        elif size == 1:
            inserted.append(~place)
        else:
            return None
    return None if old else inserted
