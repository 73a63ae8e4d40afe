"""Reads `dynamic_shapes`: `torch.export`'s form, in which arguments may be left out."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import AdditionalInputs, ShapesCollection

from refimpl._torch_compat import (
    IntWrapper,
    check_dynamic_shapes,
    combine_args,
    map_dynamic_shapes,
    pytree,
)
from refimpl.errors import TraceError

DynamicShapes = Mapping[str, object] | Sequence[object] | ShapesCollection | AdditionalInputs | None


def check_dimensions(dynamic_shapes: DynamicShapes) -> None:
    if not isinstance(
        dynamic_shapes, dict | list | tuple | ShapesCollection | AdditionalInputs | None
    ):
        raise TypeError(
            "dynamic_shapes is a dict or a tuple with an entry for each argument, as in "
            f"torch.export, not {dynamic_shapes!r}"
        )


def dims_of_leaves(
    model: Any, leaves: Sequence[object], structure: pytree.TreeSpec, dynamic_shapes: DynamicShapes
) -> list[object]:
    """What it declares for each of the `leaves` of `(args, kwargs)`."""
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *structure.unflatten(leaves))
    # Distinct objects, since one example may stand for two arguments.
    stand_ins = list(map(_stand_in, leaves))
    combined: Any = combine_args(model, *structure.unflatten(stand_ins))
    dynamic_shapes = _completed(dynamic_shapes, combined, model)
    try:
        check_dynamic_shapes(combined, dynamic_shapes)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise TraceError(f"dynamic_shapes doesn't fit the arguments: {error}") from None
    if isinstance(dynamic_shapes, list | tuple):
        combined = type(dynamic_shapes)(combined.values())
    found: dict[int, object] = {}

    def note(path: pytree.KeyPath, stand_in: object, dims: object) -> None:
        if isinstance(stand_in, Tensor | IntWrapper):
            found[id(stand_in)] = dims

    if dynamic_shapes:
        map_dynamic_shapes(note, combined, dynamic_shapes, tree_name="inputs")
    return [found.get(id(each)) for each in stand_ins]


def signature_of(model: Any) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except ValueError:  # A builtin such as torch.nonzero has none.
        return inspect.Signature()


def _completed(spec: Any, arguments: dict[str, Any], model: object) -> Any:
    """`dynamic_shapes` with an entry for each argument that is given, and for no other."""
    if not isinstance(spec, dict):
        return _for_each_part(spec, type(spec)(arguments.values()))
    if others := [key for key in spec if not isinstance(key, str)]:
        raise TraceError(f"dynamic_shapes has the key {others[0]!r}, which is no argument's name")
    parameters = signature_of(model).parameters
    spec = {k: x for k, x in spec.items() if k in arguments or k not in parameters}
    for name, each in parameters.items():
        if each.kind is each.VAR_KEYWORD and name in arguments and name not in spec:
            spec[name] = {k: spec.pop(k) for k in arguments[name] if k in spec}
    return _for_each_part(spec, arguments)


def _for_each_part(spec: Any, value: Any) -> Any:
    if spec is None and type(value) in (dict, list, tuple):
        spec = type(value)()
    if type(value) is dict and isinstance(spec, dict):
        return {key: _for_each_part(spec.get(key), x) for key, x in value.items()} | {
            key: x for key, x in spec.items() if key not in value
        }
    if type(value) in (list, tuple) and isinstance(spec, list | tuple) and len(spec) <= len(value):
        parts = map(_for_each_part, [*spec, *[None] * len(value)], value)
        return type(spec)(parts)
    if spec is None and not pytree.tree_is_leaf(value):
        return [
            _for_each_part(None, x) for x in pytree.tree_leaves(value, lambda x: x is not value)
        ]
    return spec


def _stand_in(example: object) -> object:
    if isinstance(example, Tensor):
        return example.detach()
    return IntWrapper(example) if type(example) is int else example
