"""Attributes that lead to whatever drives the model, as a Lightning module's trainer does.

All of a training loop's state lies behind one, and changes at each step. So it isn't watched until
a trace uses it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from refimpl._torch_compat import patches
from refimpl.tracing.state.heap import Heap
from refimpl.tracing.state.holders import MISSING, StandIn


def ways_to_owners(heap: Heap) -> Iterator[tuple[str, str]]:
    """The name of each module that leads to its own stand-in, and the attribute that does."""
    for stand_in in (x for x in heap.objects if issubclass(type(x.value), StandIn)):
        found, step = stand_in, None
        while found.parent is not None:
            holder, key = found.parent.of, found.key
            if issubclass(type(holder.value), nn.Module) and not isinstance(holder.value, StandIn):
                if key in vars(holder.value):
                    step = holder.name, key
                if step and vars(holder.value) is vars(stand_in.value):
                    yield step
                    break
            found = holder


def noticing_use(
    module: nn.Module, key: str, on_use: Callable[[], None]
) -> AbstractContextManager[None]:
    """Only a property of the class comes before an instance's `__dict__`."""
    default = getattr(type(module), key, MISSING)

    def attributes(instance: nn.Module) -> dict[str, Any]:
        if vars(instance) is vars(module):
            on_use()
        return vars(instance)

    def read(instance: nn.Module) -> Any:
        if (value := attributes(instance).get(key, default)) is MISSING:
            raise AttributeError(key)
        return value

    def write(instance: nn.Module, value: Any) -> None:
        attributes(instance)[key] = value

    def delete(instance: nn.Module) -> None:
        del attributes(instance)[key]

    return patches.replaced((type(module), key), property(read, write, delete))
