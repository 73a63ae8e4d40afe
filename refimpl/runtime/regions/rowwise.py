"""Which ops are row-wise: each row of the result comes from the same row of the operands alone.

Such an op gives the same answer on a few rows at a time. One that no rule here admits still runs,
in size buckets or at full capacity.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from refimpl.lowerings.registry import LOWERINGS
from refimpl.runtime.regions.rows import Rows, arguments, op_name, tensor_operands, tensors_of
from refimpl.runtime.regions.selections import READS, Selections, is_mask
from refimpl.runtime.symbols import expr_of, new_symbols

Rule = Callable[[Node, Rows], bool]


def is_rowwise(node: Node, rows: Rows, selections: Selections) -> bool:
    if node.op != "call_function" or rows.place_in(node) is None or not placed(node, rows):
        return False
    if node.target is operator.getitem:
        return is_rowwise(node.all_input_nodes[0], rows, selections)
    if op_name(node) in READS and (selection := selections.of(node)):
        counted = selections.counts.get(selection.mask, set())
        if counted & rows.names:
            return not rows.shape(node.args[0]) and not rows.shape(selection.mask)
    if new_symbols(node):
        return False
    rule = _broadcasts if is_pointwise(node) else _RULES.get(op_name(node))
    return rule is not None and rule(node, rows)


def is_pointwise(node: Node) -> bool:
    """A user's own lowering says so too, when it registers."""
    return node.target in LOWERINGS and LOWERINGS[node.target].padding == "pointwise"


def placed(node: Node, rows: Rows) -> bool:
    """Whether each tensor that the op reads or makes has the rows in one place, or not at all."""
    tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    return all(rows.place(x) or not rows.dims(x) for x in tensors)


def lines_up(x: torch.Tensor, rows: Rows, from_end: int, factor: int) -> bool:
    """Whether `x` has the rows at the negative dimension `from_end`, or broadcasts along it."""
    if place := rows.place(x):
        return (place.dim - x.ndim, place.factor) == (from_end, factor)
    return x.ndim < -from_end or expr_of(x.shape[from_end]) == 1


def named_dims(node: Node) -> set[int]:
    """The dimensions that an op's `dim` argument names. With none given, it works along all."""
    given, rank = arguments(node), max(tensors_of(tensor_operands(node)[0])[0].ndim, 1)
    named = given.get("dim", given.get("dims"))
    return {dim % rank for dim in ([named] if isinstance(named, int) else named or range(rank))}


def _first(node: Any) -> torch.Tensor:
    return tensors_of(node)[0]


def _broadcasts(node: Node, rows: Rows, operands: Any = None) -> bool:
    dim, factor = rows.place_in(node) or (0, 0)
    operands = tensor_operands(node) if operands is None else operands
    return all(lines_up(_first(x), rows, dim - _first(node).ndim, factor) for x in operands)


def _reshapes(node: Node, rows: Rows) -> bool:
    def before_rows(each: Any) -> Any:
        place = rows.place_in(each)
        return place and math.prod(map(expr_of, _first(each).shape[: place.dim]))

    return before_rows(node) == before_rows(node.args[0])


def _along_other_dims(node: Node, rows: Rows) -> bool:
    first, *others = (rows.place_in(operand) for operand in tensor_operands(node))
    if first is None or first.dim in named_dims(node):
        return False
    return all(place == first for place in others) and first.factor == _factor(node, rows)


def _factor(node: Node, rows: Rows) -> int | None:
    place = rows.place_in(node)
    return place.factor if place else None


def _only_first_has_rows(node: Node, rows: Rows) -> bool:
    first, *others = tensor_operands(node)
    repeated = first in (*node.args[1:], *node.kwargs.values())
    return rows.shape(first) and not repeated and not any(map(rows.shape, others))


def _before(trailing: Callable[[Any], int]) -> Rule:
    """For an op that mixes the last `trailing(node)` dimensions of its first operand."""

    def rule(node: Node, rows: Rows) -> bool:
        place = rows.place_in(node.args[0])
        if place is None or place != rows.place_in(node):
            return False
        return _only_first_has_rows(node, rows) and place.dim < _first(node).ndim - trailing(node)

    return rule


def _slices(node: Node, rows: Rows) -> bool:
    given = arguments(node)
    whole = not given["start"] and given["end"] in (None, 2**63 - 1) and given["step"] == 1
    return whole or _along_other_dims(node, rows)


def _indexes(node: Node, rows: Rows) -> bool:
    source, indices = node.args[0], list(node.args[1])  # type: ignore[arg-type]
    given: Any = [index for index in indices if index is not None]
    if any(map(is_mask, given)):
        return False
    if place := rows.place_in(source):
        untouched = place.dim >= len(indices) or indices[place.dim] is None
        return untouched and not any(map(rows.shape, given))
    leader = next(filter(rows.shape, given), None)
    dim, factor = rows.place_in(leader) or (0, 0)
    return leader is not None and all(
        lines_up(_first(index), rows, dim - _first(leader).ndim, factor) for index in given
    )


def _selects_by_index(node: Node, rows: Rows) -> bool:
    source, dim, index = node.args
    if place := rows.place_in(source):
        return place.dim != dim % _first(source).ndim and not rows.shape(index)  # type: ignore[operator]
    return True


def _embeds(node: Node, rows: Rows) -> bool:
    return not rows.shape(node.args[0]) and not arguments(node)["scale_grad_by_freq"]


def _multiplies(node: Node, rows: Rows, a: Any = None, b: Any = None) -> bool:
    a, b = (a, b) if a else node.args
    left, right = _first(a), _first(b)
    if left.ndim - 1 in rows.dims(left) or max(right.ndim - 2, 0) in rows.dims(right):
        return False
    place = rows.place(left) or rows.place(right)
    if place is None:
        return False
    from_end = place.dim - (left if rows.place(left) else right).ndim
    return from_end >= -2 or all(lines_up(x, rows, from_end, place.factor) for x in (left, right))


def _adds_product(node: Node, rows: Rows) -> bool:
    bias, a, b = node.args
    return _broadcasts(node, rows, [bias]) and _multiplies(node, rows, a, b)


def _linear(node: Node, rows: Rows) -> bool:
    x = _first(node.args[0])
    bias = [each for each in node.args[2:] if each is not None]
    mixed = x.ndim - 1 in rows.dims(x) or rows.shape(node.args[1])
    return rows.shape(node.args[0]) and not mixed and _broadcasts(node, rows, bias)


def _table(rules: dict[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


_RULES = _table(
    {
        "alias clone _to_copy detach lift_fresh lift_fresh_copy expand repeat fill": _broadcasts,
        "full full_like empty empty_like empty_strided empty_permuted": _broadcasts,
        "rand randn randint random normal bernoulli native_dropout": _broadcasts,
        "permute unsqueeze": lambda node, rows: True,
        "view _unsafe_view squeeze": _reshapes,
        "sum mean prod amax amin max min argmax argmin any all": _along_other_dims,
        "var std var_mean linalg_vector_norm logsumexp": _along_other_dims,
        "_softmax _safe_softmax _log_softmax sort topk flip": _along_other_dims,
        "cumsum cumprod cummax cummin logcumsumexp _logcumsumexp": _along_other_dims,
        "cat select split_with_sizes slice_scatter": _along_other_dims,
        "gather scatter scatter_add scatter_reduce": _along_other_dims,
        "slice": _slices,
        "index _unsafe_index": _indexes,
        "index_select": _selects_by_index,
        "embedding": _embeds,
        "matmul mm bmm mv": _multiplies,
        "addmm": _adds_product,
        "linear": _linear,
        "native_layer_norm": _before(lambda node: len(node.args[1])),
        "constant_pad_nd": _before(lambda node: len(node.args[1]) // 2),
        "convolution native_group_norm _native_batch_norm_legit_no_training": _before(
            lambda node: _first(node).ndim - 1
        ),
        "avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices": _before(lambda node: 2),
        "avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices": _before(lambda node: 3),
    }
)
