"""A dict or a set keeps the very key that it was given, and a symbol has no hash after a trace."""

import gc
from typing import Any

import torch

from refimpl._torch_compat import SymNumber
from refimpl.tracing.state.holders import Entries, Members


class Keys:
    """The symbols that the model has hashed. On its path, each has one value."""

    def __init__(self) -> None:
        self._symbols: list[object] = []
        self._values: dict[int, object] = {}

    def add(self, symbol: SymNumber, value: object) -> None:
        self._symbols.append(symbol)
        self._values[id(symbol)] = value

    def make_plain(self) -> None:
        """Asks the collector for their containers, since a walk would hash each key."""
        keys: dict[int, object] = {}
        containers: dict[int, Any] = {}
        level = tuple(self._symbols)
        while level:
            keys.update((id(key), key) for key in level)
            # Python 3.13 counts the tuple of arguments among the holders.
            holders = [x for x in gc.get_referrers(*level) if x is not level]
            containers.update((id(x), x) for x in holders if issubclass(type(x), dict | set))
            level = tuple(x for x in holders if issubclass(type(x), tuple) and id(x) not in keys)
        for container in containers.values():
            is_set = isinstance(container, set)
            items = [(x, None) for x in container] if is_set else list(container.items())
            if any(id(key) in keys for key, _ in items):
                container.clear()
                holder = Members(container) if is_set else Entries(container)
                for key, value in items:
                    holder.put(self._plain(key), value)

    def _plain(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            return self._values.get(id(key), key)
        parts = map(self._plain, key)
        return torch.Size(parts) if type(key) is torch.Size else tuple.__new__(type(key), parts)
