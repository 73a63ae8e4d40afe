"""Builds the functional graph and the bodies inside it: nodes, their sizes and their checks."""

import operator
import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import SymBool, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.fx.node import Target, map_aggregate, map_arg

from refimpl._torch_compat import (
    Args,
    HigherOrderOperator,
    Kwargs,
    OpOverload,
    first_expr_of,
    pytree,
    results_of,
    without_dispatch_modes,
)
from refimpl.decomps.checks import known
from refimpl.decomps.inner_ops import INNER_OPS
from refimpl.tracing.origin import origin_of
from refimpl.tracing.recording import size_expressions
from refimpl.tracing.recording.backward_op import custom_backward
from refimpl.tracing.recording.derivative_ops import tracked
from refimpl.tracing.recording.edges import Edges, mark_sources
from refimpl.tracing.recording.fakes import SYMBOLIC, Fakes, FakeValue, is_symbolic
from refimpl.tracing.recording.refusals import Refusals
from refimpl.tracing.recording.sizes import Sizes

aten = torch.ops.aten


@dataclass
class Body:
    """One graph under construction. `lifted` maps outer nodes to the placeholders for them."""

    parent: "Body | None" = None
    graph: Graph = field(default_factory=Graph)
    lifted: dict[Node, Node] = field(default_factory=dict)
    scalars: dict[sympy.Basic, Node | int | float] = field(default_factory=dict)
    detached: dict[Node, Node] = field(default_factory=dict)
    children: dict[str, GraphModule] = field(default_factory=dict)
    # For a body that can't branch: the outer copy of each node that has been asked for, or None.
    hoisted: dict[Node, Node | None] | None = None

    def placeholder(self, name: str, val: object) -> Node:
        inputs = self.graph.find_nodes(op="placeholder", sort=False)
        last = max(inputs, default=None)
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            # The generated `forward` has a `self` of its own.
            node = self.graph.placeholder("self_" if name == "self" else name)
        node.target = node.name
        node.meta["val"] = val
        return node


class Graphs:
    def __init__(
        self,
        sizes: Sizes,
        fakes: Fakes,
        refusals: Refusals,
        source: Callable[[], dict[str, object]],
    ) -> None:
        self.sizes, self.fakes, self._refusals, self._source = sizes, fakes, refusals, source
        self.root = self.body = Body()
        self.differentiable: set[Node] = set()
        # The leaves of autograd, each with the tensor that the model holds.
        self.requiring_grad: dict[Node, Tensor] = {}
        # What the model has differentiated by.
        self.sources: set[Node] = set()
        # Each has another value at each step of a loop.
        self.carries: set[Node] = set()
        self.edges = Edges()
        # For each lifted placeholder, the node that it stands for.
        self.outer: dict[Node, Node] = {}
        self.literals: dict[Node, Tensor] = {}
        self._constant: set[Node] = set()
        self._makers: dict[sympy.Symbol, tuple[Node, int | None]] = {}
        self._waiting: list[tuple[sympy.Basic, str, dict[str, object]]] = []

    @contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        outer, self.body = self.body, body
        try:
            yield body
        finally:
            self.body = outer

    def call(
        self, op: Callable[..., object], args: Args, kwargs: Kwargs, *, detach: bool = False
    ) -> Any:
        """Adds `op` of nodes and numbers. Returns a node for each of its results."""
        args, kwargs = map_arg((args, kwargs), self._unrecorded if detach else self.local)
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
        val = self.fakes.run(op, *fake_args, **fake_kwargs)
        if broadcasts(op) and isinstance(val, Tensor) and is_symbolic(fake_args):
            args = map_arg(args, lambda node: self._with_static_ones(node, val.shape))
        return self.add(op, args, kwargs, val)

    def _with_static_ones(self, node: Node, result: torch.Size) -> Node:
        """Cuts a run-time size that is known to be 1 to a plain 1, which any backend stretches."""
        shape = node.meta["val"].shape
        for dim in range(-len(shape), 0):
            size = shape[dim]
            if is_symbolic(size) and str(size) != str(result[dim]) and known(size == 1):
                node = self.call(aten.slice.Tensor, (node, len(shape) + dim, 0, 1), {})
        return node

    def add(self, op: Callable[..., object], args: Args, kwargs: Kwargs, val: FakeValue) -> Any:
        """As `call`, given the fake result."""
        args, kwargs = map_aggregate((args, kwargs), self.operand)
        node = self._node(op, args, kwargs, val)
        results = self._unpack(node)
        self._bind(node, pytree.tree_leaves(results))
        return results

    def operand(self, value: object) -> Any:
        if isinstance(value, SYMBOLIC):
            number = self._scalar(value.node.expr)
            return number if isinstance(number, Node) else value.node.pytype(number)
        return self.local(value) if isinstance(value, Node) else value

    def local(self, node: Node) -> Node:
        """`node` as the current body sees it: an outer one becomes an input of the body."""
        body = self.body
        if node.graph is body.graph:
            return node
        if body.parent is None:
            origin = origin_of(node)
            raise self._refusals.add(
                f"the result of {origin.place} is used outside the branch or loop that made it\n"
                f"  {origin.source}\nReturn it from the body instead."
            )
        with self.inside(body.parent):
            outer = self.local(node)
        if outer not in body.lifted:
            val = outer.meta["val"]
            val = self.fakes.like(val) if isinstance(val, Tensor) else val
            body.lifted[outer] = body.placeholder(outer.name, val)
            self.outer[body.lifted[outer]] = outer
            if outer in self.differentiable:
                self.differentiable.add(body.lifted[outer])
        return body.lifted[outer]

    def hoisted(self, node: Node) -> Node | None:
        """The same value in the graph around this body, if nothing but that graph's leads to it."""
        copies, parent = self.body.hoisted, self.body.parent
        if copies is None or parent is None:
            return None
        if node.graph is not self.body.graph:
            return node
        for each in sorted(ancestors([node], short_of=copies)):
            copies[each] = self.outer.get(each)
            if can_repeat(each) and all(copies[x] for x in each.all_input_nodes):
                with self.inside(parent):
                    copies[each] = self.repeated(each, copies.get)
        return copies[node]

    def repeated(self, node: Node, operand: Callable[[Node], Node | None]) -> Node:
        """The same op again, in the current body, with `operand(x)` for each of its operands."""
        val, (args, kwargs) = node.meta["val"], map_arg((node.args, node.kwargs), operand)
        val = self.fakes.like(val) if isinstance(val, Tensor) else val
        return self._node(node.target, args, kwargs, val)

    def changing(self, first: Node, has_gradient: bool) -> Node:
        """A node that starts as `first`, and that a loop will give other values."""
        node = self.call(aten.clone.default, (first,), {})
        self._constant.discard(node)
        self.carries.add(node)
        if has_gradient and carries_gradient(node.meta["val"]):
            self.differentiable.add(node)
        return node

    def outermost(self, node: Node) -> Node:
        return self.outermost(self.outer[node]) if node in self.outer else node

    def reached_from(self, outputs: Iterable[Node]) -> set[Node]:
        """All that the gradients of `outputs` reach, in their own body and in those around it."""
        found = self.edges.reached_from(outputs)
        lifted = [self.outer[node] for node in found if node in self.outer]
        return found | self.reached_from(lifted) if lifted else found

    def detached(self, node: Node) -> Node:
        node = self.local(node)
        if node not in self.differentiable:
            return node
        if node not in self.body.detached:
            self.body.detached[node] = self.call(aten.detach.default, (node,), {})
        return self.body.detached[node]

    def _unrecorded(self, node: Node) -> Node:
        """An operand of an op under `no_grad`. Forward mode, which ignores that, reads the mark."""
        bare = self.detached(node)
        if bare is not self.local(node):
            bare.meta["no_grad"] = True
        return bare

    def check(self, expr: sympy.Basic, message: str, custom: dict[str, object]) -> Node | None:
        if not expr.free_symbols <= self._makers.keys():
            self._waiting.append((expr, message, custom))
            return None
        node = self._node(aten._assert_scalar.default, (self._scalar(expr), message), {}, None)
        if custom:
            node.meta["custom"] = custom
        return node

    def introduce(self, node: Node) -> dict[sympy.Symbol, tuple[Node, int | None]]:
        """Notes the symbols that `node` is the first to show, and returns them."""
        val = node.meta["val"]
        shown: Iterable[tuple[int | None, Any]] = (
            enumerate(val.shape) if isinstance(val, Tensor) else [(None, val)]
        )
        new: dict[sympy.Symbol, tuple[Node, int | None]] = {}
        for dim, size in shown:
            symbols = first_expr_of(size).free_symbols if isinstance(size, SYMBOLIC) else set()
            unknown = symbols - self._makers.keys() - new.keys()
            if len(unknown) == len(symbols) == 1:
                new[unknown.pop()] = (node, dim)
                if dim is None:
                    self.body.scalars[first_expr_of(size)] = node
        self._makers |= new
        return new

    def made(self, symbol: sympy.Symbol) -> bool:
        return symbol in self._makers

    def can_name(self, expr: sympy.Basic) -> bool:
        """Whether each symbol of `expr` was made in this body or one around it."""
        graphs, body = [], self.body
        while body is not None:
            graphs.append(body.graph)
            body = body.parent  # type: ignore[assignment]
        return all(self.made(s) and self._makers[s][0].graph in graphs for s in expr.free_symbols)

    def add_literal(self, value: Tensor) -> Node:
        node = self.root.placeholder("c_lifted_tensor", self.fakes.like(value))
        self.literals[node] = value
        self._constant.add(node)
        return node

    def is_constant(self, node: Node) -> bool:
        return node in self._constant

    def evaluate(self, op: Callable[..., object], args: Args, kwargs: Kwargs) -> Any:
        """Really runs `op` on nodes that depend on no input."""
        values: dict[Node, Any] = dict(self.literals)
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Node)]
        needed = ancestors(operands, short_of=values)

        def run(target: Any, args: Args, kwargs: Kwargs) -> Any:
            return target(*map_arg(args, values.get), **map_arg(kwargs, values.get))

        with without_dispatch_modes():
            for node in sorted(needed, key=lambda n: (n.graph is not self.root.graph, n)):
                values[node] = run(node.target, node.args, node.kwargs)
            return run(op, args, kwargs)

    def describe(self, expr: sympy.Basic) -> str:
        if isinstance(expr, sympy.Eq | sympy.Ne):
            lhs, rhs = self.describe(expr.lhs), self.describe(expr.rhs)
            maker = self._makers.get(expr.lhs)
            if maker and isinstance(maker[0].meta["val"], SymBool) and expr.rhs == 1:
                return lhs if isinstance(expr, sympy.Eq) else f"not {lhs}"
            return f"{lhs} {expr.rel_op} {rhs}"
        names = {str(symbol): self._name(symbol) for symbol in expr.free_symbols}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(expr))

    def sources_of(self, expr: sympy.Basic) -> list[str]:
        """A line for each op that made one of the symbols in `expr`."""
        symbols = sorted(expr.free_symbols & self._makers.keys(), key=str)
        origins = [origin_of(self._maker(symbol)) for symbol in symbols]
        return list(dict.fromkeys(f"{o.place} is called at {o.source}" for o in origins if o.file))

    def _maker(self, symbol: sympy.Symbol) -> Node:
        node, dim = self._makers[symbol]
        if dim is None and node.target in (aten.item.default, aten._local_scalar_dense.default):
            return node.all_input_nodes[0]
        return node

    def _name(self, symbol: sympy.Symbol) -> str:
        if symbol not in self._makers:
            return "the size of the result"
        node, dim = self._maker(symbol), self._makers[symbol][1]
        name = node.name if node.op == "placeholder" else f"{origin_of(node).op}(...)"
        return name if dim is None else f"{name}.size({dim})"

    def _node(self, op: Target, args: Args, kwargs: Kwargs, val: FakeValue) -> Node:
        name = op.overloadpacket.__name__ if isinstance(op, OpOverload) else None
        node = self.body.graph.create_node("call_function", op, tuple(args), kwargs, name)
        node.meta.update(self._source(), val=val)
        inputs = node.all_input_nodes
        if not self.differentiable.isdisjoint(self.edges(node)):
            self.differentiable.add(node)
        if self._constant.issuperset(inputs) and _is_deterministic(op):
            self._constant.add(node)
        return node

    def _unpack(self, node: Node) -> object:
        val = node.meta["val"]
        if not isinstance(val, list | tuple):
            return node
        items = [self._node(operator.getitem, (node, i), {}, item) for i, item in enumerate(val)]
        return [self._unpack(item) for item in items]

    def _bind(self, node: Node, results: list[Node]) -> None:
        """Records which sizes `node` makes, then adds the checks that were waiting for them."""
        new = [symbol for result in results for symbol in self.introduce(result)]
        self.sizes.pending_fresh_unbacked_symbols[:] = new
        if new:
            node.meta["unbacked_bindings"] = compute_unbacked_bindings(self.sizes, node.meta["val"])
        waiting, self._waiting = self._waiting, []
        for expr, message, custom in waiting:
            # The rest concern sizes that never leave the op, which checks them itself.
            if expr.free_symbols <= self._makers.keys():
                self.check(expr, message, custom)

    def _scalar(self, expr: sympy.Basic) -> Any:
        if (number := size_expressions.constant(expr)) is not None:
            return number
        cache = self.body.scalars
        if expr not in cache:
            symbol = isinstance(expr, sympy.Symbol)
            spelt = (
                self._symbol(expr)
                if symbol
                else size_expressions.spell(expr, self._scalar, self._apply)
            )
            cache[expr] = spelt
        return cache[expr]

    def _apply(self, function: Callable[..., Any], *operands: object) -> Any:
        vals = [x.meta["val"] if isinstance(x, Node) else x for x in operands]
        return self._node(function, operands, {}, function(*vals))

    def _symbol(self, symbol: sympy.Symbol) -> Node:
        if symbol not in self._makers:
            raise self._refusals.add(
                "a size is made inside an op that is kept whole, so the graph can't name it. "
                "Let that op decompose."
            )
        maker, dim = self._makers[symbol]
        if maker.graph is not self.body.graph and self.body.parent is not None:
            with self.inside(self.body.parent):
                outer = self._scalar(symbol)
            return self.local(outer)
        node, val = self.local(maker), maker.meta["val"]
        if dim is not None:
            val = val.shape[dim]
            node = self._node(aten.sym_size.int, (node, dim), {}, val)
        if isinstance(val, SymBool):
            return self._apply(torch.sym_ite, node, 1, 0)
        offset, multiple = first_expr_of(val).as_coeff_Add()
        if offset:
            node = self._apply(operator.sub, node, int(offset))
        if multiple != symbol:
            node = self._apply(operator.floordiv, node, int(multiple / symbol))
        return node


def ancestors(nodes: Iterable[Node], short_of: Container[Node] = ()) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found and node not in short_of:
            found.add(node)
            pending += node.all_input_nodes
    return found


def finish(graph: Graph) -> None:
    """Drops the nodes that no result, size or check needs."""
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not _matters(node):
            graph.erase_node(node)
    mark_sources(graph)


def _matters(node: Node) -> bool:
    checks = isinstance(node.target, OpOverload) and not results_of(node.target)
    runs_body = isinstance(node.target, HigherOrderOperator) and node.target is not custom_backward
    return checks or runs_body or "unbacked_bindings" in node.meta


def carries_gradient(val: object) -> bool:
    return isinstance(val, Tensor) and (val.dtype.is_floating_point or val.dtype.is_complex)


def broadcasts(op: Target) -> bool:
    pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
    return pointwise or op in (aten.expand.default, aten.copy.default)


def can_repeat(node: Node) -> bool:
    is_plain = _is_deterministic(node.target) or node.target is tracked
    return is_plain and "unbacked_bindings" not in node.meta


def _is_deterministic(op: Target) -> bool:
    if not isinstance(op, OpOverload):
        return op is operator.getitem
    is_known = op.namespace == "aten" or op in INNER_OPS
    return is_known and torch.Tag.nondeterministic_seeded not in op.tags
