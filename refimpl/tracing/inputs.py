"""Turns the example arguments into placeholders, with symbols where `dynamic_shapes` asks."""

import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.export import Dim
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic

from refimpl._torch_compat import (
    Args,
    ConstantSource,
    DerivedDim,
    DimHint,
    Kwargs,
    ValueRanges,
    attributes_of,
    int_oo,
    mark_as_parameter,
    no_torch_function,
    pytree,
)
from refimpl.errors import TraceError
from refimpl.tracing.dynamic_shapes import (
    DynamicShapes,
    check_dimensions,
    dims_of_leaves,
    signature_of,
)
from refimpl.tracing.origin import Author, author_of_module
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.sparse import refusals
from refimpl.tracing.state.heap import Heap
from refimpl.tracing.state.usage import ByReference, unboxed

CONSTANTS = (bool, int, float, str, type(None))

# A tensor's dimensions from the innermost out, and whether a gap comes before each.
Layout = tuple[tuple[int, bool], ...]


@dataclass(eq=False)
class Input:
    """One leaf of the arguments. A leaf that is no tensor or dynamic int is a constant."""

    name: str
    example: Any
    dims: Any = None
    node: Node = None  # type: ignore[assignment]
    value: Any = None
    first: Node | None = None  # What the model sees, before any write.
    argument: int | str = ""  # The position or keyword of the argument that it is part of.


class LeafDims(list[Any]):
    """`dynamic_shapes` with one entry for each leaf of the arguments."""


class Inputs:
    def __init__(
        self, model: object, args: Any, kwargs: Kwargs, dynamic_shapes: DynamicShapes
    ) -> None:
        check_dimensions(dynamic_shapes)
        self.examples = (args, kwargs)
        self.names = argument_names(model, len(args)) + list(kwargs)
        leaves, self.spec = pytree.tree_flatten_with_path(self.examples)
        self.leaves = [Input(self._name(at), x, argument=_argument_at(at)) for at, x in leaves]
        self.dynamic: list[tuple[str, SymInt]] = []
        self._named: dict[str, SymInt] = {}
        if isinstance(dynamic_shapes, LeafDims):
            for leaf, dims in zip(self.leaves, dynamic_shapes, strict=True):
                leaf.dims = dims
        elif dynamic_shapes is not None and any(
            type(x.example) is ByReference for x in self.leaves
        ):
            given = tuple(map(unboxed, args)), {key: unboxed(x) for key, x in kwargs.items()}
            dims = {x.name: x.dims for x in Inputs(model, *given, dynamic_shapes).leaves}
            for leaf in self.leaves:
                leaf.dims = dims.get(leaf.name)
        elif dynamic_shapes is not None:
            found = dims_of_leaves(model, [x for _, x in leaves], self.spec, dynamic_shapes)
            for leaf, each in zip(self.leaves, found, strict=True):
                leaf.dims = each

    def add(self, name: str, example: Tensor, dims: object = None) -> Input:
        """A further input, after those that the model is given."""
        self.leaves.append(Input(_identifier(name.removeprefix("model.")), example, dims))
        return self.leaves[-1]

    def vary(self, dims: Mapping[int, dict[int, Any]]) -> None:
        """Adds to the dimensions of the leaves at some positions, where none is declared."""
        for position, found in dims.items():
            leaf = self.leaves[position]
            leaf.dims = found | {k: x for k, x in _declared(leaf).items() if x is not None}

    def keep_identities(self, heap: Heap) -> None:
        """For a caller that tells calls apart by which tensors are the same object.

        One that is given twice has one stand-in, and one that is part of `heap` needs none.
        """
        first: dict[int, Input] = {}
        for leaf in (leaf for leaf in self.leaves if leaf.first is not None):
            earlier = first.setdefault(id(leaf.example), leaf)
            if heap.find(leaf.example) and (not leaf.dims or has_attributes(leaf.example)):
                leaf.value, leaf.first = leaf.example, None
            elif earlier is not leaf and earlier.dims == leaf.dims:
                leaf.value, leaf.first = earlier.value, None
            elif isinstance(leaf.example, torch.nn.Parameter):
                mark_as_parameter(leaf.value)

    def add_to(self, recorder: Recorder) -> None:
        for leaf in self.leaves:
            val = leaf.value = self._fake(recorder, leaf)
            shown = isinstance(val, (Tensor, SymInt, *CONSTANTS))
            leaf.node = recorder.graphs.root.placeholder(leaf.name, val if shown else None)
            recorder.graphs.introduce(leaf.node)
            if isinstance(val, Tensor):
                leaf.first = leaf.node
                recorder.aliases.assign(val, Slot(leaf.node, recorder.graphs.root))
                if leaf.example.storage_offset() or not leaf.example.is_contiguous():
                    recorder.oddly_laid_out.add(recorder.aliases.slot(val))
                if carries_gradient(val):
                    recorder.graphs.differentiable.add(leaf.node)
                if leaf.example.requires_grad:
                    recorder.graphs.requiring_grad[leaf.node] = val
                recorder.examples[id(val)] = leaf.example
        for leaf in self.leaves:
            if isinstance(leaf.value, Tensor) and not leaf.example.is_contiguous():
                # The graph's views expect a plain layout, and callers may pass this one again.
                plain = {"memory_format": torch.contiguous_format}
                leaf.first = recorder.graphs.call(torch.ops.aten.clone.default, (leaf.node,), plain)
                recorder.aliases.slot(leaf.value).node = leaf.first

    def keep_layouts(self, recorder: Recorder) -> None:
        """For a caller that tells calls apart by the `stride_order` each tensor."""
        for leaf in self.leaves:
            if leaf.first is not None and (layout := stride_order(leaf.example)):
                blank = _empty_with(layout, leaf.value)
                leaf.first = recorder.aliases.node(torch.ops.aten.copy(blank, leaf.value))
                recorder.aliases.slot(leaf.value).node = leaf.first
                recorder.aliases.lay_out(leaf.value, blank)

    def for_model(self) -> tuple[Args, Kwargs]:
        values = [leaf.value for leaf in self.leaves[: self.spec.num_leaves]]
        return pytree.tree_unflatten(values, self.spec)

    def _name(self, path: pytree.KeyPath) -> str:
        return _identifier(_written(self.names, path))

    def _fake(self, recorder: Recorder, leaf: Input) -> object:
        example = leaf.example
        if type(example) is int:
            return self._size(recorder, leaf.name, example, leaf.dims, least=-int_oo)
        if not isinstance(example, Tensor):
            return example
        refusals.reject_unless_dense(leaf.name, example)
        kind, find = kind_of_tensor(example), recorder.weights.heap.find
        is_asked_for = kind not in (Tensor, torch.nn.Parameter) and find(kind) and not find(example)
        if _redefines_ops(type(example)) or is_asked_for:
            raise TraceError(
                f"{leaf.name} is a {type(example).__name__}, but a trace has only plain tensors, "
                "and this class redefines ops or is one that the model asks for. "
                "Pass it as .as_subclass(torch.Tensor)."
            )
        dims = _declared(leaf)
        shape = [
            self._size(recorder, f"{leaf.name}.size({dim})", size, dims.get(dim))
            for dim, size in enumerate(example.shape)
        ]
        return recorder.fakes.run(torch.empty, shape, dtype=example.dtype, device=example.device)

    def _size(self, recorder: Recorder, name: str, size: int, spec: Any, least: float = 0) -> Any:
        if spec is None or spec is Dim.STATIC or isinstance(spec, int):
            if isinstance(spec, int) and spec != size:
                raise TraceError(f"dynamic_shapes says {name} is {spec}, but it is {size}")
            return size
        hint = isinstance(spec, DimHint)
        if hint and spec.type.name == "STATIC":
            return size
        if isinstance(spec, DerivedDim):
            offset, scale = spec.fn(0), spec.fn(1) - spec.fn(0)
            symbol = spec.fn(self._size(recorder, name, (size - offset) // scale, spec.root))
        elif hint or spec.__name__ not in self._named:
            symbol = _new_symbol(recorder, name, size, spec.min or least, spec.max or int_oo)
            if not hint:
                self._named[spec.__name__] = symbol
        else:
            symbol = self._named[spec.__name__]
        if symbol.node.hint != size:
            raise TraceError(f"{name} is {size}, but its Dim {spec.__name__} is {symbol.node.hint}")
        if not (hint and spec.type.name == "AUTO"):
            self.dynamic.append((name, symbol))
        return symbol


def leaf_names(model: object, args: Args, kwargs: Kwargs) -> list[str]:
    """As the user would write them."""
    names, (leaves, _) = (
        argument_names(model, len(args)),
        pytree.tree_flatten_with_path((args, kwargs)),
    )
    return [_written(names, path) for path, _ in leaves]


def _written(names: list[str], path: Any) -> str:
    first = names[path[1].idx] if path[0].idx == 0 else path[1].key
    return f"{first}{pytree.keystr(path[2:])}"


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_").lower() or "arg"


def _declared(leaf: Input) -> dict[int, object]:
    dims = leaf.dims if isinstance(leaf.dims, dict) else dict(enumerate(leaf.dims or ()))
    rank = leaf.example.ndim
    if missing := [dim for dim in dims if dim not in range(-rank, rank)]:
        raise TraceError(
            f"dynamic_shapes names dimension {missing[0]!r} of {leaf.name}, "
            f"whose shape is {tuple(leaf.example.shape)}"
        )
    return {dim % rank: spec for dim, spec in dims.items()}


def _argument_at(path: Any) -> int | str:
    return path[1].key if path[0].idx else path[1].idx


def kind_of_tensor(tensor: Tensor) -> type:
    """Its class as a model would tell it. One of refimpl's own stands for a plain one."""
    if not type(tensor).__module__.startswith("refimpl."):
        return type(tensor)
    return torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else Tensor


def stride_order(tensor: Tensor) -> Layout:
    """All that decides which reshapes are views, or nothing if the tensor is contiguous."""
    if tensor.is_contiguous():
        return ()
    layout, reach = [], 1
    for dim in sorted(range(tensor.ndim), key=tensor.stride):
        size, stride = tensor.size(dim), tensor.stride(dim)
        layout.append((dim, size > 1 and stride != reach))
        reach = size * stride if size > 1 else reach
    return tuple(layout)


def _empty_with(layout: Layout, like: Tensor) -> Tensor:
    strides, reach = {}, 1
    for dim, has_gap in layout:
        strides[dim] = reach * (1 + has_gap)
        reach = strides[dim] * like.shape[dim]
    return like.new_empty_strided(like.shape, [strides[dim] for dim in range(like.ndim)])


def has_attributes(tensor: Tensor) -> bool:
    return bool(attributes_of(tensor))


def _redefines_ops(kind: type) -> bool:
    return any(
        vars(base).get(hook, no_torch_function) is not no_torch_function
        for base in kind.__mro__
        if author_of_module(sys.modules.get(base.__module__)) is not Author.LIBRARY
        for hook in ("__torch_function__", "__torch_dispatch__")
    )


def _new_symbol(recorder: Recorder, name: str, size: int, least: float, most: float) -> Any:
    """Unlike export's, it may be 0 or 1, whatever the example is."""
    if not least <= size <= most:
        raise TraceError(f"{name} is {size}, outside the range {least} to {most} of its Dim")
    sizes = recorder.sizes
    source = ConstantSource(re.sub(r"\W", "_", f"{name}_{len(sizes.var_to_range)}"))
    symbol = sizes.create_unspecified_symbol(size, source, DimDynamic.DYNAMIC)
    sizes.var_to_range[symbol] = ValueRanges(least, most)
    return sizes.create_symintnode(symbol, hint=size, source=source)


def argument_names(model: object, count: int) -> list[str]:
    signature = signature_of(model)
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [name for name, each in signature.parameters.items() if each.kind in positional]
    # The generated `forward` needs these two for itself.
    names = [f"{name}_" if name in ("self", "torch") else name for name in names]
    return (names + [f"args_{index}" for index in range(count)])[:count]
