"""Reads and makes the nodes of a plan.

A plan holds ATen ops, and four `call_method` nodes of its own:

    size(expr)                                  the value of a size
    extreme_where(name, x, chosen, count, dims) `amax` or the like over the chosen elements, kept
    winners_only(x, wins)                       `x` where it wins, and 0; its gradient everywhere
    loop(Loop, operands)                        a region, a tile at a time or in one bucket

On a mesh, `shards.py` gives a `loop` the keyword arguments `split` and `mask`.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import Target

from refimpl._torch_compat import arguments_of
from refimpl.decomps.operands import Number
from refimpl.lowerings.facts import Facts
from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning.symbols import (
    SYMBOLIC,
    TENSORS,
    Shaped,
    SizeExpr,
    TracedValue,
    expr_of,
    tensors_of,
    traced_values,
)
from refimpl.tracing.origin import as_traced
from refimpl.tracing.recording.functional import by_name

aten = torch.ops.aten

_NO_FACTS = Facts()


def tensor_of(node: Any) -> Shaped:
    return tensors_of(node)[0]


def changed(value: TracedValue, change: Callable[[Any], object]) -> Any:
    """A node's traced value, with `change` applied to each tensor."""
    if isinstance(value, tuple | list):
        return [changed(each, change) for each in value]
    return change(value) if isinstance(value, TENSORS) else value


def copy_of(graph: Graph) -> Graph:
    """One that may be edited: it has a `Shaped` for each tensor, and leads back to `graph`."""
    copy, nodes = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        nodes[node] = made = copy.node_copy(node, nodes.__getitem__)
        made.meta["traced"] = as_traced(node)
        made.meta["val"] = changed(node.meta.get("val"), lambda x: Shaped.of(x.shape, x.dtype))
    return copy


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, defaults included."""
    op: Any = node.target
    defaults = {each.name: each.default_value for each in arguments_of(op)}
    return defaults | by_name(op, node.args, node.kwargs)


def tensor_operands(node: Node) -> list[Node]:
    """In the order of the op's arguments. One that is passed twice is here twice."""
    found: list[Node] = []
    map_arg(list(arguments(node).values()) if node.target in LOWERINGS else node.args, found.append)
    return [operand for operand in found if tensors_of(operand)]


def facts_of(node: Node) -> Facts:
    return LOWERINGS[node.target].facts if node.target in LOWERINGS else _NO_FACTS


def stated(fact: object, node: Node, seen: Callable[[Shaped], Shaped] = lambda x: x) -> Any:
    """A fact's value for `node`, whose tensors it sees through `seen`."""
    if not callable(fact):
        return fact

    def value(operand: Node) -> Any:
        traced = operand.meta.get("val")
        return expr_of(traced) if isinstance(traced, SYMBOLIC) else changed(traced, seen)

    given: Any = map_arg(arguments(node), value)
    operands = list(map(value, tensor_operands(node)))
    return fact(SimpleNamespace(**{"operands": operands, "result": seen(tensor_of(node)), **given}))


def onwards(node: Node) -> Iterator[Node]:
    while node.op != "root":
        yield node
        node = node.next


def items_of(node: Node) -> dict[Node, Any]:
    """The nodes that each take one of an op's several results, and the index that each takes."""
    return {user: user.args[1] for user in node.users if user.target is operator.getitem}


def used_results(node: Node) -> dict[int, Shaped]:
    values, used = traced_values(node), sorted(items_of(node).values()) or [0]
    return {i: values[i] for i in used if isinstance(values[i], Shaped)}


def kept_shape(x: Shaped, dims: Collection[int]) -> list[SizeExpr]:
    """That of a reduction of `x` along `dims`, with `keepdim`."""
    return [1 if dim in dims else size for dim, size in enumerate(x.shape)]


def is_aten(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "aten"


def is_builtin(node: Node) -> bool:
    """Whether an op's lowering is refimpl's own. A user may lower an ATen op too."""
    return getattr(LOWERINGS[node.target].function, "__module__", "").startswith("refimpl.")


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    # Attention and recurrent layers carry the tag even when they drop nothing out.
    return all(given.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def is_inexact(x: Shaped) -> bool:
    return x.dtype.is_floating_point or x.dtype.is_complex


def erase_unread(nodes: Sequence[Node]) -> None:
    """`nodes` are in order, and whatever they check is checked elsewhere."""
    for node in reversed(nodes):
        if not node.users:
            node.graph.erase_node(node)


class Builder:
    """Adds nodes just before `place`, as parts of the user's op that `like` is part of."""

    def __init__(self, place: Node, like: Node | None = None, **notes: object) -> None:
        self._place, self._notes = place, notes
        self._meta = {k: v for k, v in (like or place).meta.items() if k != "unbacked_bindings"}

    def add(self, value: TracedValue, target: Target, *args: Any, **kwargs: Any) -> Node:
        graph, op = self._place.graph, "call_method" if isinstance(target, str) else "call_function"
        with graph.inserting_before(self._place):
            node = graph.create_node(op, target, args, kwargs)
        node.meta = {**self._meta, **self._notes, "val": value}
        return node

    def op(
        self,
        shape: Sequence[SizeExpr],
        dtype: torch.dtype,
        target: Target,
        /,
        *args: object,
        **kw: object,
    ) -> Node:
        return self.add(Shaped.of(shape, dtype), target, *args, **kw)

    def like(self, x: Node, target: Target, *args: object) -> Node:
        """An op whose result has the shape and the dtype of `x`."""
        return self.add(tensor_of(x), target, *args)

    def full(self, shape: Sequence[SizeExpr], value: Node | Number, dtype: torch.dtype) -> Node:
        return self.op(shape, dtype, aten.full.default, shape, value, dtype=dtype)

    def size(self, expr: SizeExpr) -> int | Node:
        return expr if isinstance(expr, int) else self.add(None, "size", expr)

    def item(self, node: Node, index: int) -> Node:
        return self.add(traced_values(node)[index], operator.getitem, node, index)

    def view(self, x: Node, shape: Sequence[SizeExpr]) -> Node:
        return self._reshaped(aten.view.default, x, shape)

    def expand(self, x: Node, shape: Sequence[SizeExpr]) -> Node:
        return self._reshaped(aten.expand.default, x, shape)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        old = tensor_of(x)
        if old.dtype == dtype:
            return x
        return self.op(old.shape, dtype, aten._to_copy.default, x, dtype=dtype)

    def _reshaped(self, target: Target, x: Node, shape: Sequence[SizeExpr]) -> Node:
        old = tensor_of(x)
        return x if old.shape == tuple(shape) else self.op(shape, old.dtype, target, x, list(shape))
