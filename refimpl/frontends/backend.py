"""The backend behind `torch.compile(model, backend="refimpl")`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Interpreter, Node, map_arg

from refimpl.frontends.compiled import compile


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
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
    interpreter = Interpreter(module)

    def run(*args: Any) -> Any:
        values = dict(zip((*placeholders, *computed), (*args, *compiled(*args)), strict=True))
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


def _memory(node: Node) -> Any:
    value = _example(node)
    first = value[0] if isinstance(value, tuple | list) and value else value
    return first.untyped_storage() if isinstance(first, torch.Tensor) else node


def _shared_views(placeholders: Sequence[Node], results: Sequence[Node]) -> dict[Node, Node]:
    """The views that lead to a result that aliases an input or another result, with their sources.

    The code after a graph break may write through one, so torch takes these views after the call.
    """
    holders = Counter(map(_memory, (*placeholders, *results)))
    views = {}
    for node in (result for result in results if holders[_memory(result)] > 1):
        while sources := [x for x in node.all_input_nodes if _memory(x) is _memory(node)]:
            views[node], node = sources[0], sources[0]
    return dict(sorted(views.items(), key=lambda pair: pair[0]))


def _dynamic_dims(traced: Any) -> Any:
    """Whatever Dynamo left symbolic stays so, and its sizes share compilations."""
    if isinstance(traced, torch.Tensor):
        symbolic = [dim for dim, size in enumerate(traced.shape) if isinstance(size, torch.SymInt)]
        return dict.fromkeys(symbolic, Dim.AUTO) or None
    return Dim.AUTO if isinstance(traced, torch.SymInt) else None
