"""Runs a cheap chain on every element, where it is, and applies the mask only at its end.

`x[m] = f(y[m])` becomes a `where`, and `x[m].mean()` a masked sum: nothing is gathered.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from torch.fx import Node, map_arg

from refimpl.lowerings import dtypes
from refimpl.lowerings.dtypes import cast, is_inexact
from refimpl.lowerings.reductions import EXTREMES, extreme, live_mean, spread, widened
from refimpl.lowerings.selection import live_true
from refimpl.padded import Padded, broadcast, live_count, live_mask, resized
from refimpl.runtime.frame import Frame
from refimpl.runtime.regions.replay import Replay
from refimpl.runtime.regions.rows import (
    Rows,
    arguments,
    op_name,
    run_time_sizes,
    tensor_operands,
    tensors_of,
)
from refimpl.runtime.regions.rowwise import is_pointwise, is_rowwise, lines_up, named_dims
from refimpl.runtime.regions.selections import READS, WRITES, Selections
from refimpl.runtime.regions.work import is_costly

PLACEMENT = "as a mask"

# For each reduction, the value that stands in for an unselected element.
_NEUTRAL: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["sum", "any", "dot", "linalg_vector_norm"], lambda dtype: 0),
    **dict.fromkeys(["prod", "all"], lambda dtype: 1),
    "logsumexp": dtypes.lowest,
}
_MOMENTS = ("mean", "var", "std", "var_mean")


class Masks:
    def __init__(self, frame: Frame, selections: Selections, nodes: list[Node]) -> None:
        self._frame, self._selections = frame, selections
        self._order = {node: position for position, node in enumerate(nodes)}
        # The mask under which each node of a chain, and each op that ends one, can run.
        self._links: dict[Node, Node] = {}
        self.ends: dict[Node, Node] = {}
        self._computed: dict[tuple[Node, tuple[int, ...]], dict[Node, Any]] = {}
        for node in nodes:
            if node.op == "call_function":
                self._classify(node)
        # The nodes whose compacted values nothing needs.
        self.covered = set(self.ends)
        for node in reversed(self._links):
            readers = [user for user in node.users if not op_name(user).startswith("sym_")]
            if readers and all(user in self.covered for user in readers):
                self.covered.add(node)

    def _rows(self, mask: Node) -> Rows:
        return Rows(frozenset(self._selections.counts.get(mask, ())))

    def _classify(self, node: Node) -> None:
        for size in run_time_sizes(node):
            mask = self._selections.masks.get(size)
            if mask is not None and self._is_link(node, mask):
                self._links[node] = mask
                return
        if op_name(node) in WRITES:
            selection = self._selections.of(node)
            if selection and self._writes_in_place(node, *selection):
                self.ends[node] = selection.mask
        elif op_name(node) in (*_NEUTRAL, *_MOMENTS, *EXTREMES):
            masks = {self._links.get(operand) for operand in tensor_operands(node)}
            if len(masks) == 1 and (mask := masks.pop()) and self._reduces_rows(node, mask):
                self.ends[node] = mask

    def _is_link(self, node: Node, mask: Node) -> bool:
        rows = self._rows(mask)
        if is_costly(node) or not is_rowwise(node, rows, self._selections):
            return False
        if any(place and place.factor != 1 for place in map(rows.place, tensors_of(node))):
            return False
        if op_name(node) in READS and (selection := self._selections.of(node)):
            return selection.mask is mask and not rows.shape(node.args[0])
        # Any other operand's gradient would add up the unselected rows, and their NaNs.
        shares = is_pointwise(node)
        return all(
            self._links.get(x) is mask if rows.shape(x) else shares for x in tensor_operands(node)
        )

    def _writes_in_place(self, node: Node, mask: Node, dim: int) -> bool:
        rows, values = self._rows(mask), node.args[2]
        assert isinstance(values, Node)
        if rows.shape(node) or (rows.shape(values) and self._links.get(values) is not mask):
            return False
        rank = tensors_of(node)[0].ndim - tensors_of(mask)[0].ndim + 1
        fits = self._selections.cannot_fail(node)
        return fits and lines_up(tensors_of(values)[0], rows, dim - rank, 1)

    def _reduces_rows(self, node: Node, mask: Node) -> bool:
        name, given = op_name(node), arguments(node)
        place = self._rows(mask).place_in(node.args[0])
        if name in ("max", "min") and set(given) != {"self"}:
            return False
        if name == "linalg_vector_norm" and given["ord"] < 0:
            return False
        return (
            place is not None and place.dim in named_dims(node) and not self._rows(mask).shape(node)
        )

    def result(self, node: Node, read: Callable[[Node], Any]) -> Any:
        """The buffers of a node in `ends`. `read` gives the plain walk's values."""
        mask = self.ends[node]
        chosen = live_true(read(mask))
        replay = self._replay(mask, chosen, read)
        computed = self._computed[mask, chosen.shape]
        computed.update({link: replay.value(link) for link in self._chain(node, computed)})
        self._frame.walk.placements[node] = PLACEMENT
        if op_name(node) in WRITES:
            return self._write(node, chosen, replay, read)
        if op_name(node) in _MOMENTS:
            return self._moments(node, chosen, replay, read)
        if op_name(node) in EXTREMES:
            given, dims = arguments(node), tuple(named_dims(node))
            x = replay.read(given["self"])
            counted = self._along(given["self"], mask, chosen) & live_mask(x)
            kept = extreme(op_name(node), x.data, counted, dims)
            return kept if given.get("keepdim") else kept.squeeze(dims)

        def neutralised(operand: Node) -> Any:
            x = replay.read(operand)
            if not isinstance(x, Padded):
                return x
            neutral = jnp.asarray(_NEUTRAL[op_name(node)](x.dtype), x.dtype)
            return Padded(jnp.where(self._along(operand, mask, chosen), x.data, neutral), x.sizes)

        return replay.lower(node, *map_arg(node.args, neutralised))

    def _chain(self, end: Node, computed: dict[Node, Any]) -> list[Node]:
        """The links before `end` that haven't run yet, in order, so that no recursion gets deep."""
        found: set[Node] = set()
        pending = [end]
        while pending:
            node = pending.pop()
            selects = op_name(node) in READS and self._selections.of(node)
            for operand in [] if selects else node.all_input_nodes:
                is_new = operand not in computed and operand not in found
                if is_new and self._links.get(operand) is self.ends[end]:
                    found.add(operand)
                    pending.append(operand)
        return sorted(found, key=self._order.__getitem__)

    def _replay(self, mask: Node, chosen: jax.Array, read: Callable[[Node], Any]) -> Replay:
        computed = self._computed.setdefault((mask, chosen.shape), {})

        def find(replay: Replay, node: Node) -> Any:
            if node in computed:
                return computed[node]
            if self._links.get(node) is not mask:
                return read(node)
            value = self._link(node, mask, chosen, replay, read)
            if node in self.covered:
                self._frame.walk.placements[node] = PLACEMENT
            return value

        replay = Replay(self._frame, self._rows(mask), chosen.size, chosen.size, find)
        replay.scalars = self._frame
        return replay

    def _along(self, node: Node, mask: Node, chosen: jax.Array) -> jax.Array:
        """The flat mask, in a shape that broadcasts against the value of `node`."""
        place = self._rows(mask).place_in(node)
        assert place is not None
        shape = [1] * tensors_of(node)[0].ndim
        shape[place.dim] = chosen.size
        return chosen.reshape(shape)

    def _link(
        self, node: Node, mask: Node, chosen: jax.Array, replay: Replay, read: Callable[[Node], Any]
    ) -> Any:
        def guarded(x: Padded) -> Padded:
            """Keeps whatever the unselected elements give out of the gradient."""
            if not is_inexact(x.dtype):
                return x
            selected = self._along(node, mask, chosen)
            return Padded(jnp.where(selected, x.data, lax.stop_gradient(x.data)), x.sizes)

        if op_name(node) in READS and (selection := self._selections.of(node)):
            x, dim = read(node.all_input_nodes[0]), selection.dim
            before, after = slice(dim), slice(dim + chosen.ndim, None)
            data = resized(x.data, (*x.shape[before], *chosen.shape, *x.shape[after]))
            data = data.reshape(*x.shape[before], chosen.size, *x.shape[after])
            return guarded(Padded(data, (*x.sizes[before], chosen.size, *x.sizes[after])))
        if not is_pointwise(node) or not is_inexact(replay.layout(node, tensors_of(node)[0]).dtype):
            return replay.compute(node)

        def operand(source: Node) -> Any:
            x = replay.read(source)
            if not isinstance(x, Padded) or source in self._links or not is_inexact(x.dtype):
                return x
            return guarded(broadcast(x, *replay.layout(node, tensors_of(node)[0])[1:]))

        return replay.compute_on(node, *map_arg(node.args, operand))

    def _write(
        self, node: Node, chosen: jax.Array, replay: Replay, read: Callable[[Node], Any]
    ) -> jax.Array:
        given, selection = arguments(node), self._selections.of(node)
        assert selection is not None
        x, values = read(given["self"]), replay.read(given["values"])
        before, after = slice(selection.dim), slice(selection.dim + chosen.ndim, None)
        shape = (*x.shape[before], chosen.size, *x.shape[after])
        values = broadcast(values, shape, (*x.sizes[before], chosen.size, *x.sizes[after]))
        data = cast(values.data, x.dtype).reshape(x.shape)
        chosen = chosen.reshape(chosen.shape + (1,) * len(x.shape[after]))
        return jnp.where(chosen, x.data + data if given["accumulate"] else data, x.data)

    def _moments(
        self, node: Node, chosen: jax.Array, replay: Replay, read: Callable[[Node], Any]
    ) -> Any:
        given, dims = arguments(node), tuple(sorted(named_dims(node)))
        source, mean_only = given["self"], op_name(node) == "mean"
        dtype = replay.layout(node, tensors_of(node)[0]).dtype if mean_only else None
        x, selected = (
            widened(replay.read(source), dtype),
            self._along(source, self.ends[node], chosen),
        )
        count = live_count(read(source), dims)

        def average(data: jax.Array, count: Any) -> jax.Array:
            return live_mean(Padded(jnp.where(selected, data, 0), x.sizes), dims, count)

        def dropped(kept: jax.Array) -> jax.Array:
            return kept if given.get("keepdim") else kept.squeeze(dims)

        centre = average(x.data, count)
        if mean_only:
            return dropped(centre)
        deviation = jnp.where(selected, x.data - spread(centre, x, dims), 0)
        correction = given.get("correction", given.get("unbiased"))
        correction = 1 if correction is None else correction
        variance = average((deviation * deviation.conj()).real, jnp.maximum(count - correction, 0))
        if op_name(node) == "std":
            # At 0 the slope is infinite, and PyTorch takes the subgradient 0.
            root = jnp.sqrt(jnp.where(variance == 0, 1, variance))
            return dropped(jnp.where(variance == 0, 0, root))
        return dropped(variance) if op_name(node) == "var" else (dropped(variance), dropped(centre))
