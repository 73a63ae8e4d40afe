"""The backend behind `torch.compile(model, backend="refimpl")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule

from refimpl.frontends.compiled import compile


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo captured. `options` are `refimpl.compile`'s keywords."""
    traced = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    dynamic = tuple(map(_dynamic_dims, traced))
    settings = {"dynamic_shapes": dynamic if any(dynamic) else None, **(options or {})}
    # Dynamo's own module writes its code on its first call, which would count as a side effect.
    compiled = compile(GraphModule(module, module.graph), **settings)
    # Dynamo would otherwise go on to capture refimpl's own Python.
    return torch.compiler.disable(compiled.forward)


def _dynamic_dims(traced: Any) -> Any:
    """Whatever Dynamo left symbolic stays so, and its sizes share compilations."""
    if isinstance(traced, torch.Tensor):
        symbolic = [dim for dim, size in enumerate(traced.shape) if isinstance(size, torch.SymInt)]
        return dict.fromkeys(symbolic, Dim.AUTO) or None
    return Dim.AUTO if isinstance(traced, torch.SymInt) else None
