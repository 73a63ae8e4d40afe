"""The backend behind `torch.compile(model, backend="refimpl")`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Interpreter, Node, map_arg

from refimpl.frontends.compiled import compile
from refimpl.planning.symbols import TracedValue


def backend(
    module: GraphModule,
    example_inputs: Sequence[object],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """Compiles a graph that Dynamo captured. `options` are `refimpl.compile`'s keywords."""
    placeholders = module.graph.find_nodes(op="placeholder")
    dynamic = tuple(_dynamic_dims(_example(node)) for node in placeholders)
    settings = {"dynamic_shapes": dynamic if any(dynamic) else None, **(options or {})}
    results: Any = module.graph.output_node().args[0]
    views = _shared_views(placeholders, results)
    needed = [*results, *(operand for view in views for operand in view.all_input_nodes)]
    computed = [x for x in dict.fromkeys(needed) if x not in views and x.op != "placeholder"]
    module.graph.output_node().args = (tuple(computed),)
    # Dynamo's own module writes its code on its first call, which would count as a side effect.
    compiled = compile(GraphModule(module, module.graph), **settings)
    interpreter, orders = Interpreter(module), [_dense_order(_example(x)) for x in computed]

    def run(*args: Any) -> object:
        outputs = map(_laid_out, compiled(*args), orders)
        values = dict(zip((*placeholders, *computed), (*args, *outputs), strict=True))
        for view, source in views.items():
            if _example(view) is _example(source):
                values[view] = values[source]
            else:
                operands: Any = map_arg((view.args, view.kwargs), values.__getitem__)
                values[view] = getattr(interpreter, view.op)(view.target, *operands)
        return map_arg(results, values.__getitem__)

    # Dynamo would otherwise go on to capture refimpl's own Python.
    return torch.compiler.disable(run)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _memory(node: Node) -> object:
    value = _example(node)
    first = value[0] if isinstance(value, tuple | list) and value else value
    return first.untyped_storage() if isinstance(first, torch.Tensor) else node


def _shared_views(placeholders: Sequence[Node], results: Sequence[Node]) -> dict[Node, Node]:
    """The views that lead to a result that aliases an input or another result, with their sources.

    The code after a graph break may write through one, so torch takes these views after the call.
    It also takes those whose strides leave gaps or repeat elements, which no copy would have.
    """
    holders = Counter(map(_memory, (*placeholders, *results)))
    views = {}
    for node in results:
        is_sparse = torch.is_tensor(_example(node)) and _dense_order(_example(node)) is None
        if holders[_memory(node)] == 1 and not is_sparse:
            continue
        while sources := [x for x in node.all_input_nodes if _memory(x) is _memory(node)]:
            views[node], node = sources[0], sources[0]
    return dict(sorted(views.items(), key=lambda pair: pair[0]))


def _dense_order(traced: TracedValue) -> list[int] | None:
    """The dimensions of a tensor that fills its memory, innermost first."""
    if not isinstance(traced, torch.Tensor):
        return None
    shape, strides = (list(map(_typical, each)) for each in (traced.shape, traced.stride()))
    order = sorted(range(traced.ndim), key=lambda dim: (strides[dim], shape[dim], -dim))
    pairs = zip(shape, strides, _dense_strides(shape, order), strict=True)
    return order if all(size <= 1 or ours == dense for size, ours, dense in pairs) else None


def _typical(size: int | torch.SymInt) -> int:
    """Its value if each symbol is large. Comparing the symbols themselves would add guards."""
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr.subs(dict.fromkeys(expr.free_symbols, 2**12)))


def _dense_strides(shape: Sequence[int], order: list[int]) -> tuple[int, ...]:
    inner = (order[: order.index(dim)] for dim in range(len(order)))
    return tuple(math.prod(max(shape[dim], 1) for dim in dims) for dims in inner)


def _laid_out(value: Any, order: list[int] | None) -> Any:
    """Dynamo traced the code after this graph for eager's strides, and its views rely on them."""
    if order is None or (strides := _dense_strides(value.shape, order)) == value.stride():
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)


def _dynamic_dims(traced: TracedValue) -> object:
    """Whatever Dynamo left symbolic stays so, and its sizes share compilations."""
    if isinstance(traced, torch.Tensor):
        symbolic = [dim for dim, size in enumerate(traced.shape) if isinstance(size, torch.SymInt)]
        return dict.fromkeys(symbolic, Dim.AUTO) or None
    return Dim.AUTO if isinstance(traced, torch.SymInt) else None
