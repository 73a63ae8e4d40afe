"""Lets a model return or store Python objects, such as a key-value cache, as if they were pytrees.

Only our own wrapper is registered with torch. Putting it together again gives the model's class.
"""

import copy
import numbers
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from refimpl._torch_compat import FakeTensor, pytree
from refimpl.errors import TraceError
from refimpl.tracing.inputs import CONSTANTS
from refimpl.tracing.recording.fakes import SYMBOLIC
from refimpl.tracing.sparse.matrices import SparseStandIn
from refimpl.tracing.sparse.parts import is_sparse
from refimpl.tracing.state.heap import Heap, inside
from refimpl.tracing.state.holders import PLAIN, holders_of, is_machinery

_VALUES = (*PLAIN, torch.layout, torch.memory_format, type, numbers.Number)
_BASES = (SimpleNamespace, OrderedDict, dict, list, set, deque, object)


@dataclass
class Parts:
    """Stands for `build(values)`."""

    values: list[Any]
    build: object


pytree.register_pytree_node(
    Parts, lambda parts: (parts.values, parts.build), lambda values, build: build(values)
)


@dataclass(frozen=True)
class Itself:
    value: Any

    def __call__(self, values: object) -> object:
        return copy.copy(self.value) if isinstance(self.value, np.ndarray) else self.value


@dataclass(frozen=True)
class _Instance:
    """Takes a value for each of the `keys` of each of the new object's holders."""

    kind: Any
    keys: tuple[tuple[object, ...], ...]

    def __call__(self, values: Any) -> object:
        base = next(each for each in _BASES if issubclass(self.kind, each))
        instance, remaining = base.__new__(self.kind), iter(values)
        for holder, keys in zip(holders_of(instance), self.keys, strict=True):
            for key in keys:
                holder.put(key, next(remaining))
        return instance


def is_traced(value: object) -> bool:
    return isinstance(value, (FakeTensor, SparseStandIn, *SYMBOLIC))


class Packer:
    """Takes values apart into tensors and numbers. An object of `heap` comes back itself."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._open: list[int] = []

    def flatten(self, outputs: object) -> tuple[list[object], pytree.TreeSpec]:
        return pytree.tree_flatten(self.pack(outputs))

    def pack(self, value: object) -> object:
        if isinstance(value, SparseStandIn):
            return Parts(*value.matrix.taken_apart())
        if is_sparse(value):
            return Parts([], Itself(value))
        if isinstance(value, (Tensor, *SYMBOLIC, *CONSTANTS)):
            return value
        if isinstance(value, torch.Size):
            return Parts(list(value), torch.Size)
        if isinstance(value, _VALUES):
            return Parts([], Itself(value))
        if id(value) in self._open:
            raise self.refusal(value)
        self._open.append(id(value))
        try:
            return self._take_apart(value)
        finally:
            self._open.pop()

    def whole(self, value: object) -> Parts:
        """For an object that can't be made anew."""
        if not isinstance(value, nn.Module):
            raise self.refusal(value)
        return self._itself(value)

    def refusal(self, value: object) -> TraceError:
        return TraceError(
            f"the model returns a value of type {type(value).__name__}, which can't be taken "
            "apart into tensors. Return its tensors, or register its class with "
            "torch.utils._pytree.register_pytree_node."
        )

    def _itself(self, value: Any) -> Parts:
        if any(map(is_traced, inside([value], self._heap))):
            raise self.refusal(value)
        return Parts([], Itself(value))

    def _take_apart(self, value: object) -> object:
        children, spec = pytree.tree_flatten(value, is_leaf=_below_the_first())
        if not spec.is_leaf():
            return self.container(value, children, spec)
        if self._heap.find(value):
            return Parts([], Itself(value))
        parts = [holder.read() for holder in holders_of(value)]
        if not (_is_plain(value) and all(isinstance(k, PLAIN) for each in parts for k in each)):
            return self.whole(value)
        values = [self.pack(part) for each in parts for part in each.values()]
        return Parts(values, _Instance(type(value), tuple(map(tuple, parts))))

    def container(self, value: object, children: list[object], spec: pytree.TreeSpec) -> object:
        packed = list(map(self.pack, children))
        return value if all(map(operator.is_, packed, children)) else spec.unflatten(packed)


def _below_the_first() -> Callable[[object], bool]:
    answers = iter([False])
    return lambda value: next(answers, True)


def _is_plain(value: object) -> bool:
    """Whether all that `value` has is in its holders, and they can be filled."""
    kind = type(value)
    if isinstance(value, nn.Module | defaultdict | deque) or is_machinery(kind):
        return False
    # A class that is written in Python takes its `__new__` from a base, or has it as a function.
    in_c = [x for x in kind.__mro__ if type(vars(x).get("__new__")) is type(object.__new__)]
    is_pythons = kind.__flags__ & (_HEAP_TYPE | _NO_INSTANCES) == _HEAP_TYPE
    return all(base in _BASES for base in in_c) and (is_pythons or kind in _BASES)


_HEAP_TYPE, _NO_INSTANCES = 1 << 9, 1 << 7
