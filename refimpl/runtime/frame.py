"""Walks one graph, holding the value of each node."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import sympy
import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import Argument, Target

from refimpl.errors import UnsupportedError
from refimpl.lowerings.call import Layout, Options, Result
from refimpl.lowerings.dtypes import cast, is_inexact, jax_dtype
from refimpl.lowerings.registry import LOWERINGS
from refimpl.padded import (
    Extent,
    GraphValue,
    Padded,
    Scalar,
    Value,
    expect_padded,
    filled,
    is_static,
    resized,
    same_size,
)
from refimpl.planning.symbols import (
    SYMBOLIC,
    TENSORS,
    TracedTensor,
    TracedValue,
    asserted,
    expr_of,
    new_symbols,
    symbols_of,
)
from refimpl.runtime import scalars
from refimpl.runtime.bounds import Bounds, Site
from refimpl.runtime.capacities import Capacities
from refimpl.runtime.checks import Check, CheckList, literal, located
from refimpl.runtime.derivatives import with_derivatives
from refimpl.runtime.expressions import ANYTHING, Interval, uses_floats
from refimpl.runtime.node_call import NodeCall
from refimpl.runtime.platforms import NodeScope
from refimpl.runtime.sizes import SizeTable
from refimpl.tracing.origin import as_traced, origin_of
from refimpl.tracing.recording.derivative_ops import derivatives

aten = torch.ops.aten

# A node holds an op's result, or the body of a branch or a loop.
NodeValue = Result | str | GraphModule

# Ops that run inner graphs, and a plan's own:
# `handler(frame, node, *args)` returns their results, padding and all.
GRAPH_OPS: dict[Target, Callable[..., Result]] = {}

# The name and the size of each mesh axis over which loops split their rows.
RowAxes = tuple[tuple[str, int], ...]

# Torch's signature lets the nodes become only other arguments of a node.
_mapped: Callable[[Argument, Callable[[Node], NodeValue]], Any] = map_arg  # type: ignore[assignment]


@dataclass
class Walk:
    """What the frames of one walk share, and what they find out."""

    options: Options
    bounds: Bounds
    # `planned(frame, module, operands)` is the graph to run for a module.
    planned: Callable[..., Graph] = lambda frame, module, operands: module.graph
    row_axes: RowAxes = ()
    # `visit(frame, graph)` gives the nodes their values.
    visit: Callable[..., None] = lambda frame, graph: frame.visit(graph.nodes)
    checks: list[Check] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    buffers: dict[Node, list[Layout]] = field(default_factory=dict)
    # For a node that doesn't simply run at full capacity, how it does, in the words of explain().
    placements: dict[Node, str] = field(default_factory=dict)
    # For a node of a repeated layer, the same node of the first.
    lowered_as: dict[Node, Node] = field(default_factory=dict)
    # See `backward_status.py`.
    status_carrier: jax.Array | None = None
    backward_may_fail: bool = False

    @property
    def shards(self) -> int:
        return math.prod(size for _, size in self.row_axes)


class Frame:
    is_noted = True

    def __init__(
        self,
        walk: Walk,
        key: jax.Array | None,
        sizes: SizeTable | None = None,
        checks: CheckList | None = None,
    ) -> None:
        self.walk = walk
        self.sizes = sizes or SizeTable()
        self.checks = checks or CheckList(walk.checks)
        self.capacities = Capacities(walk.bounds, self.sizes, self.checks, walk.sites)
        self.key = key
        self.keys_drawn: Extent = 0
        self.values: dict[Node, NodeValue] = {}

    @property
    def options(self) -> Options:
        return self.walk.options

    def run_module(self, module: GraphModule, operands: Sequence[GraphValue]) -> list[GraphValue]:
        return self.run(self.walk.planned(self, module, operands), operands, module)

    def run(
        self, graph: Graph, operands: Sequence[NodeValue], module: GraphModule | None = None
    ) -> list[GraphValue]:
        """Takes and returns a `Padded` for each tensor, static or not."""
        placeholders = graph.find_nodes(op="placeholder")
        for node, operand in zip(placeholders, operands, strict=True):
            self.values[node] = self._adopt(node, node.meta.get("val"), operand, verify=False)
        for node in graph.find_nodes(op="get_attr"):
            self.values[node] = operator.attrgetter(node.target)(module)
        self.walk.visit(self, graph)
        results = _mapped(graph.output_node().args[0], self.read)
        return list(results) if isinstance(results, tuple | list) else [results]

    def visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op.startswith("call_"):
                try:
                    self.values[node] = self._step(node)
                except NotImplementedError as error:
                    what = f"{origin_of(node).place} can't be lowered: {error}"
                    raise UnsupportedError(located(node, what)) from error
            if self.is_noted:
                self.note(node)

    def run_inner(
        self, module: GraphModule, operands: Sequence[GraphValue], key: jax.Array | None
    ) -> tuple[list[GraphValue], jax.Array]:
        """Runs the body of a branch or a loop, and returns its results and its status."""
        made = {symbol for node in module.graph.nodes for symbol in new_symbols(node)}
        passed = {s for node in module.graph.find_nodes(op="placeholder") for s in symbols_of(node)}
        inner = self.inner(key, self.sizes.fork(forgetting=frozenset(made - passed)))
        return inner.run_whole(module, operands)

    def run_whole(
        self, module: GraphModule, operands: Sequence[GraphValue]
    ) -> tuple[list[GraphValue], jax.Array]:
        """The results and the status. The frame is of no use afterwards."""

        def run() -> tuple[list[GraphValue], jax.Array]:
            return self.run_module(module, operands), self.checks.status()

        takes_derivatives = module.graph.find_nodes(op="call_function", target=derivatives)
        return with_derivatives(run) if takes_derivatives else run()

    def inner(self, key: jax.Array | None, sizes: SizeTable) -> "Frame":
        return Frame(self.walk, key, sizes)

    def draw_key(self) -> jax.Array | None:
        self.keys_drawn += 1
        return None if self.key is None else jax.random.fold_in(self.key, self.keys_drawn)

    def layout(self, node: Node, traced: TracedTensor, is_stored: bool = True) -> Layout:
        dims = [
            (size, size) if is_static(size) else self.capacities.of(expr_of(size), node, dim)
            for dim, size in enumerate(traced.shape)
        ]
        shape, sizes = tuple(capacity for capacity, _ in dims), tuple(size for _, size in dims)
        if not all(map(is_static, sizes)) and is_stored:
            self.capacities.reject_if_too_large(node, traced, shape)
        return Layout(jax_dtype(traced.dtype), shape, sizes)

    def _step(self, node: Node) -> NodeValue:
        target, traced = node.target, node.meta.get("val")
        if target is operator.getitem:
            return operator.getitem(*_mapped(node.args, self.values.__getitem__))
        if target in scalars.SCALAR_OPS or target in scalars.SIZE_READERS:
            operands = _mapped(node.args, self.values.__getitem__)
            if target in scalars.DIVISIONS:
                self.checks.add(operands[1] != 0, Check(node, "division by zero"))
            expr = expr_of(traced) if isinstance(traced, torch.SymInt) else None
            if expr is not None and uses_floats(expr) and self.sizes.knows(expr):
                return self.sizes.value(expr)
            result = scalars.compute(target, operands)
            if expr is not None and target in scalars.GROWING and self._may_wrap(expr, result):
                check = Check(node, scalars.OVERFLOW, "Keep it smaller, or use refimpl.compile.")
                self.checks.add(scalars.did_not_wrap(target, operands, result), check)
            return self._adopt(node, traced, result, verify=False)
        if target is aten._assert_scalar.default:
            self._assert(node)
            return None
        args = _mapped(node.args, self.read)
        kwargs = _mapped(node.kwargs, self.read)
        if target in GRAPH_OPS:
            return self._finish(node, traced, GRAPH_OPS[target](self, node, *args, **kwargs), False)
        if (lowering := LOWERINGS.get(target)) is None:
            raise NotImplementedError(f"{target} has no lowering")
        with jax.named_scope(NodeScope.of(node)):
            result = lowering(NodeCall(self, node), *args, **kwargs)
            # A mask would hide from the loop that the result is a few rows among zeros.
            masks = lowering.masks_results and not node.meta.get("scatters_onto_0")
            return self._finish(node, traced, result, masks)

    def _may_wrap(self, expr: sympy.Basic, result: Scalar) -> bool:
        if not (isinstance(result, jax.Array) and jnp.issubdtype(result.dtype, jnp.integer)):
            return False
        (low, high), limits = self.sizes.interval(expr), jnp.iinfo(result.dtype)
        return low < limits.min or high > limits.max

    def note(self, node: Node) -> None:
        value = self.values[node] if node.op == "call_function" else None
        made = [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, Padded)]
        if made and (node.target is not operator.getitem or node.meta.get("leaves_loop")):
            self.walk.buffers[as_traced(node)] = [Layout(x.dtype, x.shape, ()) for x in made]
            if "placement" in node.meta:
                self.walk.placements[as_traced(node)] = node.meta["placement"]

    def _assert(self, node: Node) -> None:
        condition = asserted(node)
        if condition is None or not self.sizes.proves(condition):
            ok = _mapped(node.args[0], self.values.__getitem__)
            self.checks.add(ok, Check(node, self._wording(node)), *self._compared(node))
        if condition is not None:
            self.sizes.assume(condition)

    def _compared(self, node: Node) -> list[Extent]:
        """The two integers that an assertion compares, if that is what it does."""
        condition = node.args[0]
        sides = condition.args if isinstance(condition, Node) else ()
        values = list(_mapped(sides, self.values.__getitem__))
        integers = [
            x
            for x in values
            if isinstance(x, int | jax.Array) and jnp.issubdtype(jnp.result_type(x), jnp.integer)
        ]
        return integers if len(integers) == len(values) == 2 else []

    def _wording(self, node: Node) -> str:
        what = literal(str(node.args[1]))
        return f"{what} (it compared {{0}} with {{1}})" if self._compared(node) else what

    def read(self, node: Node) -> NodeValue:
        """A node's value, in the buffer and with the extents that its traced shape has by now."""
        value, traced = self.values[node], node.meta.get("val")
        if isinstance(value, Padded) and isinstance(traced, TENSORS):
            _, shape, sizes = self.layout(node, traced)
            if shape != value.shape or not all(map(same_size, sizes, value.sizes)):
                return Padded(resized(value.data, shape), sizes)
        elif isinstance(traced, torch.SymInt) and self.sizes.knows(expr_of(traced)):
            return self.sizes.value(expr_of(traced))
        return value

    def read_tensor(self, node: Node) -> Padded:
        return expect_padded(self.read(node))

    def _finish(self, node: Node, traced: TracedValue, result: Any, mask: bool) -> Result:
        """Gives what a lowering returned its traced dtype and sizes."""
        if isinstance(traced, tuple | list):
            pairs = zip(traced, result, strict=True)
            return [self._finish(node, each, part, mask) for each, part in pairs]
        if not isinstance(traced, TENSORS) or result is None:
            result = scalars.as_written(result)
            return self._adopt(node, traced, result, verify=bool(new_symbols(node)))
        if isinstance(result, Padded):
            result = Padded(cast(result.data, jax_dtype(traced.dtype)), result.sizes)
            result = self._adopt(node, traced, result, verify=bool(new_symbols(node)))
        else:
            result = self._fit(node, traced, cast(result, jax_dtype(traced.dtype)))
        return filled(result, 0) if mask and is_inexact(result.dtype) else result

    def _fit(self, node: Node, traced: TracedTensor, data: jax.Array) -> Padded:
        _, shape, sizes = self.layout(node, traced)
        if data.ndim != len(shape):
            raise NotImplementedError(f"its lowering gave the shape {data.shape}, not {shape}")
        for size, capacity, made, expr in zip(sizes, shape, data.shape, traced.shape, strict=True):
            if made < capacity:
                # The lowering knows a tighter bound than interval arithmetic does.
                check = Check(node, "a size of {0} doesn't fit its operands, which allow {1}")
                self.checks.add(size <= made, check, size, made, backstop=True)
                self.sizes.limit(expr_of(expr), Interval(ANYTHING.low, made))
        _, shape, sizes = self.layout(node, traced)
        return Padded(resized(data, shape), sizes)

    def _adopt(self, node: Node, traced: TracedValue, value: Any, verify: bool) -> Value:
        """Learns the new symbols in `traced` from a value that knows its own sizes."""
        if isinstance(traced, TENSORS) and isinstance(value, Padded):
            for size, actual, capacity in zip(traced.shape, value.sizes, value.shape, strict=True):
                self._learn(node, expr_of(size), actual, Interval(0, capacity), verify)
                self.capacities.place(expr_of(size))
        elif isinstance(traced, SYMBOLIC) and not isinstance(traced, torch.SymBool):
            self._learn(node, expr_of(traced), value, ANYTHING, verify and traced.node.is_int())
        elif isinstance(traced, torch.SymBool):
            # torch writes a bool from .item() as `u == 1`.
            unknown = [s for s in expr_of(traced).free_symbols if not self.sizes.knows(s)]
            if len(unknown) == 1 and expr_of(traced) == sympy.Eq(unknown[0], 1):
                self.sizes.bind(unknown[0], value * 1, Interval(0, 1))
        return value

    def _learn(
        self, node: Node, expr: sympy.Basic, actual: Extent, limits: Interval, verify: bool
    ) -> None:
        if not self.sizes.knows(expr):
            self.sizes.bind(expr, actual, limits)
        elif verify and not same_size(expected := self.sizes.value(expr), actual):
            # Tracing has replaced this size by another that it must equal.
            check = Check(node, "its size is {0}, but what follows needs {1}")
            self.checks.add(actual == expected, check, actual, expected, backstop=True)
