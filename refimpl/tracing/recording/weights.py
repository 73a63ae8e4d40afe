"""Names the modules and tensors that a model reaches, without touching them.

The model keeps its real weights during a trace. Each becomes a placeholder when an op first gets
it, whether through an attribute, a closure or a global.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import CellType, FunctionType, MethodType

from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.fx import Node

from refimpl._torch_compat import FakeTensor, is_buffer, is_persistent_buffer, weights_of
from refimpl.errors import TraceError
from refimpl.tracing.origin import Origin
from refimpl.tracing.recording.graphs import Graphs, carries_gradient
from refimpl.tracing.sparse.matrices import is_ragged
from refimpl.tracing.sparse.parts import as_parameter, is_sparse, parts_of
from refimpl.tracing.state.heap import Found, Heap
from refimpl.tracing.state.holders import Attributes, Globals

_PREFIXES = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b", InputKind.CONSTANT_TENSOR: "c"}


@dataclass(frozen=True, eq=False)
class StateTensor:
    """The real tensor behind a placeholder: `getattr(owner, attribute)`, if it has an owner."""

    tensor: Tensor
    owner: nn.Module | None = None
    attribute: str | None = None
    name: str = ""
    mutated: bool = False

    @property
    def kind(self) -> InputKind:
        if isinstance(self.tensor, nn.Parameter):
            return InputKind.PARAMETER
        # A graph may write only to buffers, so a plain tensor that it writes to counts as one.
        return InputKind.BUFFER if self.mutated or self._registered else InputKind.CONSTANT_TENSOR

    @property
    def persistent(self) -> bool:
        return self.owner is not None and is_persistent_buffer(self.owner, self.attribute)

    @property
    def _registered(self) -> bool:
        return self.owner is not None and is_buffer(self.owner, self.attribute)

    def as_mutable(self) -> "StateTensor":
        return replace(self, mutated=True)


class Weights:
    """`heap` is the walk from the model, which is its first object."""

    def __init__(self, model: object, heap: Heap) -> None:
        self.heap = heap
        self.states: dict[str, StateTensor] = {}
        self.placeholders: dict[str, Node] = {}
        self.modules: dict[int, nn.Module] = {}
        self.assignments: dict[tuple[int, str | None], Origin] = {}
        self.running: list[nn.Module] = []
        # Built by the model as it runs, as a loss often is. Their tensors are the graph's own.
        self.temporary: dict[int, nn.Module] = {}
        self._paths: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._trained: dict[int, nn.Parameter] = {}
        self._root_type = _type_name(model)

        reached = list(_named_by_model(heap))
        modules = [(name, x) for name, x in reached if isinstance(x, nn.Module)]
        inner = {id(child) for _, module in modules for child in list(module.modules())[1:]}
        roots = [(name, module) for name, module in modules if id(module) not in inner]
        for name, module in roots:
            self._adopt("" if len(roots) == 1 else self._unused(name), module)
        for name, value in reached:
            if isinstance(value, Tensor) and id(value) not in self._names:
                self._add(StateTensor(value, name=self._unused(name)))

    def meet(self, module: nn.Module) -> None:
        """Names a module that only running the model revealed."""
        if id(module) not in self._paths:
            self._adopt(self._unused(type(module).__name__.lower()), module)

    def path(self, module: nn.Module) -> str:
        return self._paths[id(module)]

    def paths(self) -> list[str]:
        return list(self._paths.values())

    def note_assignment(self, module: nn.Module, attribute: str, origin: Origin) -> None:
        self.assignments[id(module), attribute] = origin

    def stack(self) -> dict[str, tuple[str, str]]:
        entries = {"L__self__": ("", self._root_type)}
        for module in self.running:
            if path := self.path(module):
                entries[f"L__self__{path}"] = (path, _type_name(module))
        return entries

    def as_weight(self, part: object) -> object:
        """The values of a sparse parameter are a parameter of the graph."""
        return self._trained.get(id(part), part)

    def substitute(self, old: Tensor, new: Tensor) -> bool:
        """Gives the graph `new` under the names of `old`. False if it has used `old` already."""
        names = [name for name, state in self.states.items() if state.tensor is old]
        if not names or any(name in self.placeholders for name in names):
            return False
        self.states |= {name: replace(self.states[name], tensor=new) for name in names}
        self._names[id(new)] = self._names.pop(id(old))
        return True

    def lift(self, tensor: Tensor, graphs: Graphs) -> Node:
        if is_ragged(tensor):
            raise TraceError(
                "a sparse or nested tensor can't leave a branch or a loop, nor enter an "
                "autograd.Function. Pass the dense tensors that it is made of."
            )
        if id(tensor) not in self._names:
            self._add(StateTensor(tensor, name=self._unused("tensor")))
        return self.placeholder(self._names[id(tensor)], graphs)

    def placeholder(self, name: str, graphs: Graphs) -> Node:
        if name not in self.placeholders:
            state = self.states[name]
            if nn.parameter.is_lazy(state.tensor):
                raise TraceError(f"{name} has no shape yet. Call the model once before tracing it.")
            label = f"{_PREFIXES[state.kind]}_{re.sub(r'[^0-9a-z]', '_', name.lower())}"
            node = graphs.root.placeholder(label, graphs.fakes.like(state.tensor))
            trainable = state.kind is InputKind.PARAMETER or state.tensor.requires_grad
            if trainable and carries_gradient(state.tensor):
                graphs.differentiable.add(node)
            if state.tensor.requires_grad:
                graphs.requiring_grad[node] = state.tensor
            self.placeholders[name] = node
        return self.placeholders[name]

    def _adopt(self, prefix: str, root: nn.Module) -> None:
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            if id(module) not in self._paths:
                self._paths[id(module)], self.modules[id(module)] = path, module
                if id(module) not in self.temporary:
                    self.heap.add([(path, module)])
            for attribute, value in (weights_of(module) | vars(module)).items():
                name = f"{path}.{attribute}" if path else attribute
                if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
                    self._add(StateTensor(value, module, attribute, name))

    def _add(self, state: StateTensor) -> None:
        if is_sparse(state.tensor):
            self._add_parts(state)
        else:
            self.states.setdefault(state.name, state)
            self._names.setdefault(id(state.tensor), state.name)

    def _add_parts(self, matrix: StateTensor) -> None:
        for name, part in parts_of(matrix.tensor).items():
            if name == "values" and matrix.kind is InputKind.PARAMETER:
                part = self._trained.setdefault(id(part), as_parameter(part))
            if isinstance(part, Tensor):
                self._add(StateTensor(part, name=f"{matrix.name}.{name}"))

    def _unused(self, name: str) -> str:
        taken = {each.partition(".")[0] for each in (*self.states, *self._paths.values())}
        name = re.sub(r"\W", "_", name)
        candidates = (f"{name}_{count}" if count else name for count in range(len(taken) + 1))
        return next(each for each in candidates if not name or each not in taken)


def _named_by_model(heap: Heap) -> Iterator[tuple[str, object]]:
    """The modules and tensors in the model's own variables, so that each path names them alike."""
    names = {heap.objects[0]: ""}
    for found in heap.objects:
        owner = found.parent and found.parent.of
        if owner in names and (name := _name_in(owner, names[owner], found)) is not None:
            names[found] = name
    return ((name, x.value) for x, name in names.items() if isinstance(x.value, nn.Module | Tensor))


def _name_in(owner: Found, name: str, found: Found) -> str | None:
    kind, key = type(owner.value), found.key
    holder = type(found.parent and found.parent.holder)
    if issubclass(kind, nn.Module | Tensor):
        return None
    if kind is CellType or (kind is partial or (kind, key) == (MethodType, "__self__")):
        return name
    if kind is FunctionType:
        return key if type(found.value) is CellType or (holder is Globals and not name) else None
    if owner.parent is not None and type(owner.parent.of.value) is partial and owner.key != "func":
        return f"arg{key}" if owner.key == "args" else key
    if kind in (list, tuple, dict):
        return f"{name}_{key}" if isinstance(found.value, nn.Module | Tensor) else None
    return key if holder is Attributes and not name else None


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
