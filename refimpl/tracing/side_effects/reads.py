"""Tells which of the tensors and containers that are taken to be unread a trace does read."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_GET_GRADIENT, _SET_GRADIENT = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_NOT_READS = {"__new__", "__init__", "__getattribute__", "__class_getitem__", "__doc__", "__hash__"}


class Spy:
    """A copy of a container that takes its place during a trace. Any use but appending reads it."""

    original: Any
    appended: list[Any]
    was_read = False

    def append(self, item: Any, /) -> None:
        self.appended.append(item)
        type(self.original).append(self, item)

    def extend(self, items: Any, /) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self

    def __radd__(self, other: Any) -> Any:
        return other + type(self.original)(self)


def _spy_class(base: type) -> type:
    def reading(method: Callable[..., Any]) -> Callable[..., Any]:
        def read(self: Spy, /, *args: Any, **kwargs: Any) -> Any:
            self.was_read = True
            return method(self, *args, **kwargs)

        return read

    def pickled(self: Any, protocol: int) -> Any:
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
    """`tensors` are the ids of all that torch was given, if only to tell their shape."""

    def __init__(self, on_gradient: Callable[[Tensor, bool], None]) -> None:
        super().__init__()
        self.tensors: set[int] = set()
        self._on_gradient = on_gradient

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            # Iterating is what tells a spy, since torch's own parser goes round its methods.
            self.tensors.update(
                map(id, argument if isinstance(argument, list | tuple) else [argument])
            )
        if func in (_GET_GRADIENT, _SET_GRADIENT):
            self._on_gradient(args[0], func == _SET_GRADIENT)
        return func(*args, **kwargs)
