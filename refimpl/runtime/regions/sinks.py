"""The ops that end a chain by adding its rows into something whole: sums and scatters.

Each is its starting value plus one term for each tile.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from torch.fx import Node, map_arg

from refimpl.lowerings.dtypes import cast, computation_dtype, is_inexact
from refimpl.lowerings.reductions import widened
from refimpl.padded import Padded, broadcast, filled, live_mask
from refimpl.runtime.regions.replay import Replay
from refimpl.runtime.regions.rows import Rows, arguments, op_name, tensors_of
from refimpl.runtime.regions.rowwise import lines_up, named_dims, placed
from refimpl.runtime.regions.selections import READS, WRITES, Selections, is_mask
from refimpl.runtime.symbols import expr_of


class Sink(NamedTuple):
    initial: jax.Array
    term: Callable[[Any], jax.Array]
    finish: Callable[[jax.Array], jax.Array] = lambda total: total


def nothing(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """What addition leaves unchanged. With 0.0, a result of -0.0 would lose its sign."""
    return jnp.full(shape, -0.0 if is_inexact(dtype) else 0, dtype)


def summable(dtype: Any, repeats: bool) -> Any:
    """The dtype in which terms of `dtype` add up, given whether several may meet in one place."""
    if dtype == jnp.bool_:
        return jnp.int32 if repeats else jnp.int8
    return computation_dtype(dtype) if repeats else dtype


def is_total(node: Node, rows: Rows) -> bool:
    """Whether it sums over the rows."""
    name = op_name(node)
    if name not in ("sum", "mean", "matmul", "mm", "bmm", "mv", "dot"):
        return False
    if rows.shape(node) or not placed(node, rows):
        return False
    first = rows.place_in(node.args[0])
    if name in ("sum", "mean"):
        return first is not None
    second = rows.place_in(node.args[1])
    return first is not None and second is not None and first.factor == second.factor


def is_scatter(node: Node, rows: Rows, selections: Selections) -> bool:
    """Whether it writes each row to a place of its own choosing."""
    name = op_name(node)
    if name not in (*WRITES, "index_add", "index_copy", "scatter_add"):
        return False
    if rows.shape(node) or not placed(node, rows) or tensors_of(node)[0].ndim == 0:
        return False
    if name == "scatter_add":
        index, source = map(rows.place_in, node.args[2:4])
        return index is not None and index == source and index.dim in named_dims(node)
    dims, indices, values = _written(node)
    if dims != list(range(dims[0], dims[-1] + 1)):
        return False
    indexed = len(dims)
    # Eager gives a gradient to a row that a later one overwrites, which a sum of tiles can't.
    if name in WRITES and not arguments(node).get("accumulate") and selections.of(node) is None:
        return False
    if any(map(is_mask, indices)):
        selection = selections.of(node)
        if selection is None or not selections.counts.get(selection.mask, set()) & rows.names:
            return False
        indexed = tensors_of(selection.mask)[0].ndim
    elif any(rows.place_in(x) != (0, 1) or tensors_of(x)[0].ndim != 1 for x in indices):
        return False
    rank, written = tensors_of(node)[0].ndim - indexed + 1, tensors_of(values)[0]
    return indexed > 0 and written.ndim <= rank and lines_up(written, rows, dims[0] - rank, 1)


def _written(node: Node) -> tuple[list[int], list[Node], Node]:
    """The indexed dimensions, the indices and the values."""
    given = arguments(node)
    if op_name(node) not in WRITES:
        return list(named_dims(node)), [given["index"]], given["source"]
    dims = [dim for dim, index in enumerate(given["indices"]) if index is not None]
    return dims, [given["indices"][dim] for dim in dims], given["values"]


def total(node: Node, whole: Replay, rows: Rows) -> Sink:
    dtype, shape, _ = whole.layout(node, tensors_of(node)[0])
    initial = jnp.zeros(shape, summable(dtype, repeats=True))
    if op_name(node) not in ("sum", "mean"):
        return Sink(initial, lambda tile: cast(tile.replay.compute(node).data, initial.dtype))
    source, dims = node.all_input_nodes[0], tuple(named_dims(node))

    def term(tile: Any) -> jax.Array:
        x = tile.replay.read(source)
        x = widened(Padded(cast(x.data, dtype), x.sizes) if op_name(node) == "sum" else x, dtype)
        return filled(x, 0).data.sum(dims, dtype=initial.dtype).reshape(shape)

    if op_name(node) == "sum":
        return Sink(initial, term)
    count = math.prod(whole.sizes.value(expr_of(tensors_of(source)[0].shape[dim])) for dim in dims)
    return Sink(initial, term, lambda total: total / cast(count, total.dtype))


def scatter(
    node: Node,
    whole: Replay,
    selections: Selections,
    columns: list[Padded] | None,
    members: set[Node],
) -> Sink:
    """`columns` are the coordinates of the true elements, if the node's index is a mask."""
    given = arguments(node)
    base = whole.read(given["self"])
    dtype, adds = (
        base.dtype,
        op_name(node) in ("index_add", "scatter_add") or given.get("accumulate"),
    )
    repeats = selections.of(node) is None and bool(adds)
    base = Padded(base.data.astype(summable(dtype, repeats)), base.sizes)
    if op_name(node) == "scatter_add":

        def scattered(tile: Any) -> jax.Array:
            rest: Any = map_arg(node.args[1:], tile.replay.read)
            return tile.replay.lower(node, Padded(jnp.zeros_like(base.data), base.sizes), *rest)

        return Sink(base.data, scattered)

    dims, indices, values = _written(node)
    first, distinct = dims[0], columns is not None
    columns = columns or [whole.read(index) for index in indices]
    rooms = base.shape[first : first + len(columns)]
    live = live_mask(columns[0])
    targets = [
        jnp.where(live, jnp.where(x.data < 0, x.data + size, x.data), room).astype(jnp.int32)
        for x, size, room in zip(columns, base.sizes[first:], rooms, strict=False)
    ]
    initial = base.data
    if not adds:
        # Of several rows with one target, the last is kept.
        order = jnp.arange(len(live), dtype=jnp.int32)
        owner = jnp.full(rooms, -1, jnp.int32).at[tuple(targets)].max(order, mode="drop")
        if not distinct:
            kept = owner.at[tuple(targets)].get(mode="clip") == order
            targets[0] = jnp.where(kept, targets[0], rooms[0])
        if values in members and (increment := _increment(node, selections)):
            values = increment
        else:
            written = (owner >= 0).reshape(rooms + (1,) * (base.ndim - first - len(rooms)))
            initial = jnp.where(written, nothing((), base.dtype), base.data)

    def term(tile: Any) -> jax.Array:
        own = [tile.cut(target, 0, 1) for target in targets]
        own[0] = jnp.where(jnp.arange(tile.room) < tile.live, own[0], rooms[0])
        after = slice(first + len(rooms), None)
        shape = (*base.shape[:first], tile.room, *base.shape[after])
        sizes = (*base.sizes[:first], tile.live, *base.sizes[after])
        update = cast(broadcast(tile.replay.read(values), shape, sizes).data, dtype)
        update = update.astype(base.dtype)
        if op_name(node) == "index_add":
            update = update * cast(
                whole.read(a) if isinstance(a := given["alpha"], Node) else a, base.dtype
            )
        zeros = jnp.zeros(base.shape, base.dtype)
        where = (*[slice(None)] * first, *own)
        return zeros.at[where].add(update, mode="drop", wrap_negative_indices=False)

    return Sink(initial, term)


def _increment(node: Node, selections: Selections) -> Node | None:
    """The `y` of `x[i] += y`, which tracing spells `x[i] = x[i] + y`."""
    if op_name(node) not in WRITES:
        return None
    values: Any = node.args[2]
    if op_name(values) != "add" or arguments(values).get("alpha") != 1:
        return None
    old, new = values.args[:2]
    if op_name(old) not in READS or not isinstance(new, Node) or not tensors_of(new):
        return None
    same_dtype = tensors_of(new)[0].dtype == tensors_of(node)[0].dtype
    rereads = old.args[0] is node.args[0] and selections.same(old.args[1], node.args[1])
    return new if same_dtype and rereads else None
