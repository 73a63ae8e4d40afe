"""Gives run-time sizes to tensors that the model finds in its state, not among its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from refimpl._torch_compat import Args


class HeldTensors(TorchFunctionMode):
    """The model keeps the real tensor, wherever that lies, and torch gets its stand-in.

    `stand_ins` are by the id of the real one. `read` gains the ids of those that are used.
    """

    def __init__(self, stand_ins: dict[int, object], read: set[int]) -> None:
        super().__init__()
        self._stand_ins, self._read = stand_ins, read

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Any = None,
    ) -> object:
        return func(*self.swapped(args), **{k: self.swapped(x) for k, x in (kwargs or {}).items()})

    def used(self, value: object) -> object:
        """For a tensor that the model uses and torch is never given: a part of a sparse matrix."""
        self._read.add(id(value))
        return self.swapped(value)

    def swapped(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            self._read.add(id(value))
            return self._stand_ins[id(value)]
        if type(value) in (tuple, list):
            return type(value)(map(self.swapped, value))
        return value
