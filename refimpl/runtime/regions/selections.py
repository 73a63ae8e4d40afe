"""Tells which nodes select by a mask, and which of them by the same one."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import sympy
from torch import bool as torch_bool
from torch import uint8
from torch.fx import Graph, Node, map_arg

from refimpl.runtime.regions.rows import is_random, op_name, run_time_sizes, tensors_of
from refimpl.runtime.symbols import expr_of, new_symbols

READS = ("index", "_unsafe_index")
WRITES = ("index_put", "_unsafe_index_put")


class Selection(NamedTuple):
    """`mask` applies to the dimensions from `dim` on. Equal masks are the same node here."""

    mask: Node
    dim: int


class Selections:
    """Users write `y > 0` twice, and tracing then makes two masks and two sizes of it."""

    def __init__(self, graph: Graph) -> None:
        self._first: dict[Node, Node] = {}
        self.masks: dict[sympy.Symbol, Node] = {}
        self.counts: dict[Node, set[sympy.Symbol]] = {}
        seen: dict[Hashable, Node] = {}
        for node in graph.nodes:
            self._first[node] = seen.setdefault(self._recipe(node), node)
            if len(made := new_symbols(node)) == 1 and (mask := self._counted_mask(node)):
                for symbol in made & set(run_time_sizes(node)):
                    self.masks[symbol] = mask
                    self.counts.setdefault(mask, set()).add(symbol)

    def same(self, a: Any, b: Any) -> bool:
        """Whether two arguments, which may be lists of nodes, are computed in the same way."""
        return map_arg(a, self._first.__getitem__) == map_arg(b, self._first.__getitem__)

    def of(self, node: Node) -> Selection | None:
        """The mask of `x[mask]` or `x[mask] = y`, even if spelled `x[torch.where(mask)]`."""
        if op_name(node) not in (*READS, *WRITES):
            return None
        indices: Any = node.args[1]
        dims = [dim for dim, index in enumerate(indices) if index is not None]
        if len(dims) == 1 and is_mask(indices[dims[0]]):
            return Selection(self._first[indices[dims[0]]], dims[0])
        columns = [self._column(index) for index in indices[dims[0] : dims[-1] + 1]]
        if columns[0] is None:
            return None
        mask = columns[0][0]
        indexed = tensors_of(node.all_input_nodes[0])[0].shape[dims[0] : dims[-1] + 1]
        fits = list(map(expr_of, indexed)) == list(map(expr_of, tensors_of(mask)[0].shape))
        whole = columns == [(mask, column) for column in range(len(columns))]
        return Selection(mask, dims[0]) if fits and whole else None

    def cannot_fail(self, node: Node) -> bool:
        """Whether an op's indices come from a mask that fits, and its values fit them."""
        name, args = op_name(node), list[Any](node.args)
        if name in (*READS, *WRITES):
            indices = {dim: index for dim, index in enumerate(args[1]) if index is not None}
        elif name in ("index_add", "index_copy", "index_select") and _shape(args[0]):
            indices = {args[1] % len(_shape(args[0])): args[2]}
        else:
            return False
        shape, first = _shape(args[0]), min(indices)
        if len(indices) == 1 and is_mask(indices[first]):
            mask = self._first[indices[first]]
            columns = list(range(len(_shape(mask))))
        else:
            found = [self._column(indices.get(dim)) for dim in range(first, max(indices) + 1)]
            masks = {each[0] if each else None for each in found}
            if len(masks) != 1 or not (mask := masks.pop()):  # type: ignore[assignment]
                return False
            columns = [each[1] for each in found if each]
        indexed = slice(first, first + len(columns))
        if not columns or shape[indexed] != [_shape(mask)[column] for column in columns]:
            return False
        counts = self.counts.get(mask, set())
        if name in (*READS, "index_select"):
            return _shape(node)[first] in counts
        allowed = [{size, 1} for size in shape]
        allowed[indexed] = [counts | {1} if name in WRITES else counts]
        written = _shape(args[2 if name in WRITES else 3])
        pairs = zip(reversed(written), reversed(allowed), strict=False)
        return len(written) <= len(allowed) and all(size in sizes for size, sizes in pairs)

    def _counted_mask(self, node: Node) -> Node | None:
        if op_name(node) == "nonzero":
            return self._first[node.all_input_nodes[0]]
        selection = self.of(node) if op_name(node) in READS else None
        return selection.mask if selection else None

    def _column(self, index: Any) -> tuple[Node, int] | None:
        """The mask and the column, if `index` is one column of a `nonzero`."""
        if index is None or op_name(index) not in ("select", "squeeze", "view"):
            return None
        source = index.args[0]
        if op_name(source) != "nonzero" or tensors_of(index)[0].ndim != 1:
            return None
        mask, columns = self._first[source.args[0]], tensors_of(source)[0].shape[1]
        if op_name(index) != "select":
            return (mask, 0) if columns == 1 else None
        dim, column = index.args[1:]
        return (mask, column % columns) if dim % 2 and isinstance(column, int) else None

    def _recipe(self, node: Node) -> Hashable:
        pure = node.target is operator.getitem or (op_name(node) and not is_random(node))
        if not pure:
            return node
        # As text, so that 1, 1.0 and True differ, and lists can be hashed.
        return node.target, repr(map_arg((node.args, node.kwargs), self._first.__getitem__))


def _shape(node: Node) -> list[sympy.Basic]:
    return list(map(expr_of, tensors_of(node)[0].shape))


def is_mask(index: Any) -> bool:
    return isinstance(index, Node) and tensors_of(index)[0].dtype in (torch_bool, uint8)
