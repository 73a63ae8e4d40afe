"""What each tensor's `.grad` is during a trace, which leaves the real attribute alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import SymBool, Tensor


class Gradient(NamedTuple):
    """`.grad` is `value` in the calls where it `is_there`, and None in the others."""

    leaf: Tensor
    value: Tensor | None
    is_there: bool | SymBool = True


class HeldGradients:
    """`sparse` has the ids of the tables that were read with `sparse=True`."""

    def __init__(self) -> None:
        self.sparse: set[int] = set()
        self.by_leaf: dict[int, Gradient] = {}
        self.is_asking = True

    def put(self, leaf: Tensor, value: Tensor | None, is_there: bool | SymBool = True) -> None:
        self.by_leaf[id(leaf)] = Gradient(leaf, value, is_there)

    def is_there(self, leaf: Tensor) -> bool | SymBool:
        return self.by_leaf[id(leaf)].is_there if id(leaf) in self.by_leaf else True

    def uncertain(self) -> dict[int, SymBool]:
        """By the id of each value that only some calls have, which calls those are."""
        flags = {id(x.value): x.is_there for x in self.by_leaf.values()}
        return {key: flag for key, flag in flags.items() if isinstance(flag, SymBool)}

    @contextmanager
    def without_asking(self) -> Iterator[None]:
        """Inside, `.grad` gives a value whether or not it is there."""
        outer, self.is_asking = self.is_asking, False
        try:
            yield
        finally:
            self.is_asking = outer
