"""Tells which of the tensors and containers that are taken to be unread a trace does read."""

import operator
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from refimpl._torch_compat import Args, Kwargs
from refimpl.decomps.checks import check
from refimpl.tracing.calls.optimisers import must_know
from refimpl.tracing.recording.held_gradients import HeldGradients

_GRADIENT: Any = Tensor.grad
_WRITE_GRADIENT = (_GRADIENT.__set__, _GRADIENT.__delete__)
# Where `sparse` is among the arguments.
_LOOKUPS = {torch.embedding: 4, torch.embedding_bag: 5}
_NOT_READS = {"__new__", "__init__", "__getattribute__", "__class_getitem__", "__doc__", "__hash__"}


class Spy:
    """A copy of a container that takes its place during a trace. Any use but appending reads it."""

    original: Any
    appended: list[object]
    was_read = False

    def append(self, item: Any, /) -> None:
        self.appended.append(item)
        type(self.original).append(self, item)

    def extend(self, items: Any, /) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: object) -> object:
        self.extend(items)
        return self

    def __radd__(self, other: object) -> object:
        return other + type(self.original)(self)


def _spy_class(base: type) -> type:
    def reading(method: Callable[..., object]) -> Callable[..., object]:
        def read(self: Spy, /, *args: object, **kwargs: object) -> Hashable:
            self.was_read = True
            return method(self, *args, **kwargs)

        return read

    def pickled(self: Any, protocol: int) -> object:
        return base, (self.items() if base is dict else list(self),)

    names = vars(base).keys() - _NOT_READS - vars(Spy).keys() - {"fromkeys", "maxlen"}
    methods = {name: reading(getattr(base, name)) for name in names}
    methods["__reduce_ex__"] = pickled
    return type(base.__name__, (Spy, base), methods | {"__module__": __name__})


_SPIES = {base: _spy_class(base) for base in (list, deque, dict)}


def spy_on(original: Any) -> Spy:
    limit = [original.maxlen] if type(original) is deque else []
    spy = _SPIES[type(original)](original, *limit)
    spy.original, spy.appended, spy.was_read = original, [], False
    return spy


class Reads(TorchFunctionMode):
    """`tensors` are the ids of all that torch was given, if only to tell their shape.

    `on_gradient` is told of the first use of a `.grad` that isn't among those that are `held`.
    """

    def __init__(self, held: HeldGradients, on_gradient: Callable[[Tensor, bool], None]) -> None:
        super().__init__()
        self.tensors: set[int] = set()
        self._held, self._on_gradient = held, on_gradient

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Any = None,
    ) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            # Iterating is what tells a spy, since torch's own parser goes round its methods.
            self.tensors.update(
                map(id, argument if isinstance(argument, list | tuple) else [argument])
            )
        if func in _LOOKUPS and torch.is_grad_enabled():
            self._note_lookup(_LOOKUPS[func], args, kwargs)
        if func in _WRITE_GRADIENT:
            return self._set_gradient(*args)
        if func == _GRADIENT.__get__:
            return self._gradient(args[0])
        return func(*args, **kwargs)

    def _note_lookup(self, place: int, args: Args, kwargs: Kwargs) -> None:
        if args[place] if len(args) > place else kwargs.get("sparse"):
            self._held.sparse.add(id(args[0] if args else kwargs["weight"]))

    def _gradient(self, leaf: Tensor) -> Tensor | None:
        if id(leaf) not in self._held.by_leaf:
            self._on_gradient(leaf, False)
            return leaf.grad
        _, value, is_there = self._held.by_leaf[id(leaf)]
        if is_there is True or not (self._held.is_asking and must_know(leaf)):
            return value
        return value if is_there else None

    def _set_gradient(self, leaf: Tensor, value: Tensor | None = None) -> None:
        if id(leaf) not in self._held.by_leaf:
            self._on_gradient(leaf, True)
        if value is not None:
            _check_gradient(leaf, value)
        self._held.put(leaf, value)


def _check_gradient(leaf: Tensor, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f".grad takes a tensor or None, not {type(value).__name__}")
    check(value is not leaf, "a tensor can't be its own .grad")
    dtype = (leaf.grad_dtype or value.dtype) if leaf.is_leaf else leaf.dtype
    fits = (value.dtype, value.device, value.ndim) == (dtype, leaf.device, leaf.ndim)
    for holds in (fits, *map(operator.eq, value.shape, leaf.shape)):
        check(holds, ".grad takes a tensor of its owner's shape, dtype and device")
