"""Runs nodes out of turn, or at another size, for their values alone."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import torch
from torch.fx import Node, map_arg

from refimpl.lowerings.registry import LOWERINGS
from refimpl.padded import Extent
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.expressions import Interval
from refimpl.runtime.frame import Frame, Walk
from refimpl.runtime.node_call import NodeCall
from refimpl.runtime.platforms import NodeScope
from refimpl.runtime.regions.rows import Rows, run_time_sizes


class _OnDemand(dict[Node, Any]):
    def __init__(self, find: Callable[[Node], Any]) -> None:
        self._find = find

    def __missing__(self, node: Node) -> Any:
        self[node] = value = self._find(node)
        return value


class Replay(Frame):
    """A frame in which `rows` number `live`, in buffers with `room` for that many.

    Its checks are dropped, as the plain walk makes them all. `find(replay, node)` gives the value
    of a node that hasn't one yet.
    """

    def __init__(
        self,
        outer: Frame,
        rows: Rows,
        live: Extent,
        room: int,
        find: Callable[["Replay", Node], Any],
        key: jax.Array | None = None,
    ) -> None:
        sizes = outer.sizes.fork(forgetting=rows.symbols)
        for name in rows.names:
            sizes.bind(name, live, Interval(0, room))
        super().__init__(Walk(outer.walk.options, Bounds(memory_limit=2**62)), key, sizes)
        self._values = _OnDemand(lambda node: find(self, node))
        self.scalars: Frame = self

    def read(self, node: Node) -> Any:
        self._place(node)
        if self.scalars is not self and isinstance(node.meta.get("val"), torch.SymInt):
            # In `x[keep] / len(x[keep])` the size is that of the whole, not of the tile.
            return self.scalars._read(node)
        return super()._read(node)

    _read = read

    def value(self, node: Node) -> Any:
        return self._values[node]

    def give(self, node: Node, value: Any) -> None:
        self._values[node] = value

    def compute(self, node: Node) -> Any:
        self._place(node)
        self._values[node] = value = self._step(node)
        self._note_buffers(node)
        return value

    def compute_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.value(node)

    def compute_on(self, node: Node, *args: Any) -> Any:
        """Runs a node's op on other arguments."""
        self._place(node)
        result = self.lower(node, *args)
        masks = LOWERINGS[node.target].masks_results
        return self._finish(node, node.meta["val"], result, masks)

    def lower(self, node: Node, *args: Any) -> Any:
        """What a node's lowering returns for `args`, before the runtime fits it to the node."""
        kwargs: Any = map_arg(node.kwargs, self.read)
        with jax.named_scope(NodeScope.of(node)):
            return LOWERINGS[node.target](NodeCall(self, node), *args, **kwargs)

    def _place(self, node: Node) -> None:
        for size in run_time_sizes(node):
            self.capacities.place(size)
