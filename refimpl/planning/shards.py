"""Prepares each live-tile loop to run on several devices, each on a run of consecutive rows.

Where the rows come from a mask, a shard's rows are those that its own part of the mask selects. A
tensor that is only ever indexed by their first coordinate can then stay in parts too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from refimpl.lowerings.reductions import EXTREMES
from refimpl.padded import replaced
from refimpl.planning.loops import Loop
from refimpl.planning.nodes import arguments, tensor_of, tensor_operands
from refimpl.planning.rows import RowDim, Rows
from refimpl.planning.selections import READS, WRITES
from refimpl.planning.survey import capacity_of
from refimpl.planning.symbols import Shaped, expr_of, tensors_of, traced_values

aten = torch.ops.aten

_GATHERS = (*READS, aten.index_select.default)
_SCATTERS = (*WRITES, aten.index_add.default)
_RESHAPES = (aten.alias.default, aten.view.default, aten.squeeze.dim, aten.squeeze.dims)
_LEADING = RowDim(0, 1)


@dataclass
class Split:
    """One shard's `loop`, and a `node` that has the sizes of its results.

    With a mask, it takes one more operand: the rows' first coordinate, within the shard's part.
    """

    loop: Loop
    node: Node
    # Whether a shard takes the rows in its own part of their buffer, as it does of an input's.
    rows_stay: bool = False
    # The length of a shard's part of the mask's first dimension.
    part: int = 0
    # For an operand that is cut into such parts, along which dimension.
    parted: dict[int, int] = field(default_factory=dict)
    # For an operand that is taken from the mask's `nonzero`, which columns it holds.
    columns: dict[int, list[int]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<operands {list(self.parted)} in parts of {self.part}>"


class _Columns(NamedTuple):
    nonzero: Node
    numbers: list[int]


def split_loops(graph: Graph, shards: int) -> None:
    """Gives each loop of tiles the keyword arguments `split` and `mask`."""
    firsts: dict[Node, int] = {}
    for node in graph.nodes:
        firsts[node] = _first_dim(node, firsts) or 0
    for node in graph.find_nodes(op="call_method", target="loop"):
        loop, operands = node.args
        if loop.schedule.mixes is None or _crosses_a_batch(node, firsts, shards):
            continue
        cut = {i: _columns(x, {}) for i, x in enumerate(operands) if loop.cuts[i] == _LEADING}
        found = {
            i: x for i, x in cut.items() if x and _divides(x.nonzero.all_input_nodes[0], 0, shards)
        }
        split, mask = Split(loop, Graph().call_method("loop")), None
        if found:
            nonzero = found[min(found)].nonzero
            mask = nonzero.all_input_nodes[0]
            split.part = capacity_of(tensor_of(mask).shape[0], nonzero) // shards
            split.columns = {i: x.numbers for i, x in found.items() if x.nonzero is nonzero}
            _index_within_parts(split, operands, nonzero)
        split.rows_stay = not (found or free_unbacked_symbols(loop.rows))
        _give_results(split, node)
        node.kwargs = {"split": split, "mask": mask}


def _first_dim(node: Node, firsts: Mapping[Node, int | None]) -> int | None:
    """Where the first dimension of an input, over which a batch is sharded, seems to be by now."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not (isinstance(source, Node) and tensors_of(source) and tensors_of(node)):
        return None
    first, rank = firsts[source], tensors_of(node)[0].ndim
    if first is None or rank != tensors_of(source)[0].ndim or not rank:
        return None
    if node.target is aten.permute.default:
        return [dim % rank for dim in arguments(node)["dims"]].index(first)
    return first


def _crosses_a_batch(loop: Node, outside: dict[Node, int], shards: int) -> bool:
    """Whether each row spans a dimension that may be sharded, which a split would gather."""
    plan, operands = list[Any](loop.args)
    inputs = plan.body.find_nodes(op="placeholder")
    firsts: dict[Node, int | None] = {x: outside[y] for x, y in zip(inputs, operands, strict=True)}
    for node in plan.body.nodes:
        first = firsts.setdefault(node, _first_dim(node, firsts))
        dims = [dim for x in tensors_of(node)[:1] for dim in Rows(plan.tile).dims(x)]
        if dims and first is not None and first not in dims and _divides(node, first, shards):
            return True
    return False


def _columns(node: Node, outside: dict[Node, Node]) -> _Columns | None:
    """What `node` holds of a `nonzero`. `outside` leads from a body's inputs to their operands."""
    node = outside.get(node, node)
    if node.target is aten.nonzero.default:
        return _Columns(node, list(range(tensor_of(node.args[0]).ndim)))
    if node.target not in (aten.select.int, *_RESHAPES):
        return None
    source, *where = list[Any](node.args)
    old, new = tensor_of(source).shape, tensor_of(node).shape
    if not (found := _columns(source, outside)):
        return None
    if node.target is not aten.select.int:
        return found if node.target is aten.alias.default or new[:1] == old[:1] else None
    is_column = len(old) == 2 and where[0] % 2 == 1 and isinstance(where[1], int)
    return _Columns(found.nonzero, [found.numbers[where[1]]]) if is_column else None


def _divides(node: Node, dim: int, shards: int) -> bool:
    shape = tensors_of(node)[0].shape
    # A selection has all its live entries in the first parts.
    if not shape or free_unbacked_symbols(expr_of(shape[dim])):
        return False
    length = capacity_of(shape[dim], node)
    return length > 0 and length % shards == 0


def _index_within_parts(split: Split, operands: list[Node], nonzero: Node) -> None:
    """Finds the operands that can stay in parts, and gives the loop a body that takes them so."""
    body = Graph()
    body.output(body.graph_copy(split.loop.body, {}))
    inputs = list(body.find_nodes(op="placeholder"))
    outside, length = dict(zip(inputs, operands, strict=True)), tensor_of(nonzero.args[0]).shape[0]
    with body.inserting_after(inputs[-1]):
        within = body.placeholder("within_part")
    within.meta = inputs[min(split.columns)].meta | {"val": Shaped((split.loop.tile,), torch.int64)}

    def first_coordinate(user: Node, x: Node) -> tuple[int, Node] | None:
        """The dimension of `x` that `user` indexes by it, and the index."""
        for dim, index in _indices(user, x).items():
            is_first = _columns(index, outside) == (nonzero, [0]) and tensor_of(index).ndim == 1
            if is_first and tensor_of(x).shape[dim] == length:
                return (dim, index) if tensor_operands(user).count(index) == 1 else None
        return None

    onto = {end.onto for end in split.loop.ends}
    for i, x in enumerate(inputs):
        ops = _SCATTERS if i in onto else _GATHERS
        uses = {
            user: use
            for user in x.users
            if user.target in ops and (use := first_coordinate(user, x))
        }
        dims = {dim for dim, _ in uses.values()}
        if len(uses) < len(x.users) or len(dims) != 1 or split.loop.cuts[i]:
            continue
        split.parted[i] = dim = dims.pop()
        for user, (_, index) in uses.items():
            user.replace_input_with(index, within)
        for each in (x, *uses) if i in onto else (x,):
            each.meta["val"] = _one_part(tensor_of(each), dim, split.part)
    split.loop = replace(split.loop, body=body, cuts=[*split.loop.cuts, _LEADING])


def _indices(user: Node, x: Node) -> dict[int, Node]:
    """By dimension, if a gather or a scatter has `x` only as the tensor that it indexes."""
    given = arguments(user)
    if user.args[0] is not x or tensor_operands(user).count(x) > 1 or not tensor_of(x).ndim:
        return {}
    if "indices" in given:
        return {dim: index for dim, index in enumerate(given["indices"]) if index is not None}
    return {given["dim"] % tensor_of(x).ndim: given["index"]}


def _give_results(split: Split, whole: Node) -> None:
    """A shard counts the ties for its extremes, and relays only what is in parts."""
    loop, values = split.loop, iter(traced_values(whole))
    results = []
    for end in loop.ends:
        x = next(values)
        dim = None if end.onto is None else split.parted.get(end.onto)
        if end.kind == "rows" and end.place and loop.rows != loop.tile:
            x = _one_part(x, end.place.dim, loop.tile * end.place.factor)
        results.append(x if dim is None else _one_part(x, dim, split.part))
        if end.kind.startswith("arg"):
            results.append(next(values))
        elif end.kind in EXTREMES:
            results.append(Shaped(x.shape, torch.int32))
    relayed = {i: x for i, x in zip(loop.relayed, values, strict=True) if i in split.parted}
    results += [_one_part(x, split.parted[i], split.part) for i, x in relayed.items()]
    ends = [end._replace(gives_ties=end.kind in EXTREMES) for end in loop.ends]
    split.loop = replace(loop, rows=loop.tile, ends=ends, relayed=list(relayed))
    split.node.meta = whole.meta | {"val": results}


def _one_part(x: Shaped, dim: int, part: object) -> Shaped:
    return Shaped(replaced(x.shape, dim, part), x.dtype)
