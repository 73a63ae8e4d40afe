"""The `bounds` argument, and the places in a graph that it names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import sympy
from torch.fx import Node

from refimpl.errors import BoundError
from refimpl.tracing.origin import origin_of

DEFAULT_MEMORY_LIMIT = 8 * 2**30
# Positions along a dimension are 32-bit integers.
LARGEST_SIZE = 2**31 - 1


def bounds_key(node: Node) -> str:
    origin = origin_of(node)
    return f"{origin.module}:{origin.op}".removeprefix(":")


def setting(key: str, size: object) -> str:
    return f'bounds={{"{key}": {size}}}'


@dataclass(frozen=True)
class Site:
    """Where a run-time size first shapes a tensor. `source` says what set its capacity."""

    node: Node
    expr: sympy.Basic
    capacity: int
    source: str

    @property
    def key(self) -> str:
        return bounds_key(self.node)


@dataclass(frozen=True)
class Bounds:
    """`grow(site name, node, dim)` picks a capacity for a size that nothing else bounds.

    Each buffer of an input whose size is in `spare` has at least that many entries to spare.
    """

    given: int | Mapping[str, int] | None = None
    memory_limit: int = DEFAULT_MEMORY_LIMIT
    grow: Callable[[str, Node, int | None], int] | None = field(default=None, compare=False)
    spare: Mapping[sympy.Basic, int] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        limit: Any = self.memory_limit
        if isinstance(limit, bool) or not (isinstance(limit, Real) and float(limit) > 0):
            raise BoundError(f"memory_limit takes a positive number of bytes, not {limit!r}")
        if isinstance(self.given, Mapping):
            if odd := [key for key in self.given if not isinstance(key, str)]:
                raise BoundError(f'a key of bounds is a string, "module.path:op", not {odd[0]!r}')
            sizes = {key.removeprefix(":"): size for key, size in self.given.items()}
            object.__setattr__(self, "given", sizes)
        else:
            sizes = {} if self.given is None else {"every size": self.given}
        for key, size in sizes.items():
            if type(size) is not int or size < 0:
                raise BoundError(
                    f"the bound for {key} is {size!r}: bounds takes a non-negative int, "
                    'or a dict of them keyed by "module.path:op"'
                )
            if size > LARGEST_SIZE:
                raise BoundError(
                    f"the bound for {key} is {size}, and no size can pass {LARGEST_SIZE}"
                )

    def named(self, node: Node) -> int | None:
        return self.given.get(bounds_key(node)) if isinstance(self.given, Mapping) else None

    @property
    def default(self) -> int | None:
        return self.given if isinstance(self.given, int) else None

    def unused_keys(self, keys: set[str]) -> list[str]:
        return sorted(set(self.given) - keys) if isinstance(self.given, Mapping) else []

    def reject_unused_keys(self, keys: set[str]) -> None:
        if unused := self.unused_keys(keys):
            known = ", ".join(f'"{key}"' for key in sorted(keys)) or "none"
            raise BoundError(
                f"bounds names no run-time size in this model with {', '.join(map(repr, unused))}\n"
                f"Its keys are: {known}"
            )
