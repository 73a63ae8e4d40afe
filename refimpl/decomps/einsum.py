"""`einsum` and `tensordot`, as one batched product for each pair of operands."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl.decomps.broadcasting import broadcast_shapes
from refimpl.decomps.checks import check, known
from refimpl.decomps.registry import replaces, transcribes
from refimpl.decomps.views import wrap_dim

aten = torch.ops.aten

# A letter, or the place of a dimension under "..." counted from the right.
Label = str | int
Operand = tuple[Tensor, list[Label]]


@replaces(torch.einsum)
def _without_path_search(equation: str | Tensor, *operands: Any) -> Tensor:
    """`opt_einsum`, which JAX installs, turns each size into an int to choose an order."""
    tensors = (
        operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    )
    if isinstance(equation, str) and any(
        isinstance(size, torch.SymInt) for x in tensors for size in x.shape
    ):
        return aten.einsum(equation, list(tensors))
    return NotImplemented


@transcribes(aten.einsum.default)
def einsum(
    equation: str, tensors: Sequence[Tensor], *, path: Sequence[int] | None = None
) -> Tensor:
    """Groups dimensions by their labels, where torch groups them by which have size 1."""
    inputs, result = _parse(equation, [x.ndim for x in tensors])
    operands = [_without_repeats(x, labels) for x, labels in zip(tensors, inputs, strict=True)]
    order = iter(path or ())
    while len(operands) > 1:
        first, second = sorted((next(order, 0), next(order, 1)))
        b, a = operands.pop(second), operands.pop(first)
        needed = {*result, *(label for _, labels in operands for label in labels)}
        operands.insert(len(operands) if path else 0, _contract(a, b, needed))
    return _arranged(_summed(operands[0], set(result)), result)


def _parse(equation: str, ranks: list[int]) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    check(len(terms) == len(ranks), f"einsum: {equation!r} doesn't have {len(ranks)} operands")
    inputs = [
        _labels(term, rank - len(term.replace("...", "")))
        for term, rank in zip(terms, ranks, strict=True)
    ]
    for labels, rank in zip(inputs, ranks, strict=True):
        check(len(labels) == rank, f"einsum: {equation!r} doesn't fit an operand of rank {rank}")
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(
            sorted(k for k, n in counts.items() if isinstance(k, str) and n == 1)
        )
    result = _labels(right, sum(isinstance(label, int) for label in counts))
    check(
        len(set(result)) == len(result) and set(result) <= set(counts),
        f"einsum: each output subscript of {equation!r} must appear once, and in an operand",
    )
    return inputs, result


def _labels(term: str, hidden: int) -> list[Label]:
    before, dots, after = term.partition("...")
    check(bool(re.fullmatch("[a-zA-Z]*", before + after)), f"einsum: invalid subscripts {term!r}")
    return [*before, *range(-hidden if dots else 0, 0), *after]


def _without_repeats(x: Tensor, labels: list[Label]) -> Operand:
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first, second = [dim for dim, each in enumerate(labels) if each == label][:2]
            check(x.shape[first] == x.shape[second], f"einsum: the sizes of {label!r} differ")
            x = x.diagonal(0, first, second)
            labels = [each for d, each in enumerate(labels) if d not in (first, second)] + [label]
    return x, labels


def _summed(operand: Operand, needed: set[Label]) -> Operand:
    x, labels = operand
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return x.sum(dims) if dims else x, [label for label in labels if label in needed]


def _arranged(operand: Operand, order: list[Label]) -> Tensor:
    x, labels = operand
    return x.permute([labels.index(label) for label in order])


def _without_stretched(operand: Operand, other: Operand) -> Operand:
    """Drops each dimension that broadcasts against `other`, whose label then is its alone."""
    x, labels = operand
    sizes = dict(zip(other[1], other[0].shape, strict=True))
    for label in [label for label in labels if label in sizes]:
        dim = labels.index(label)
        broadcast_shapes(x.shape[dim], sizes[label])
        if known(x.shape[dim] == 1) and not known(sizes[label] == 1):
            x, labels = x.squeeze(dim), labels[:dim] + labels[dim + 1 :]
    return x, labels


def _contract(a: Operand, b: Operand, needed: set[Label]) -> Operand:
    a = _without_stretched(a, b)
    b = _without_stretched(b, a)
    a, b = _summed(a, needed | set(b[1])), _summed(b, needed | set(a[1]))
    sizes = dict(zip(b[1] + a[1], b[0].shape + a[0].shape, strict=True))
    batch = [label for label in a[1] if label in b[1] and label in needed]
    inner = [label for label in a[1] if label in b[1] and label not in needed]
    rows = [label for label in a[1] if label not in b[1]]
    columns = [label for label in b[1] if label not in a[1]]
    labels = batch + rows + columns
    if not inner:
        left = _arranged(a, batch + rows)[(..., *[None] * len(columns))]
        right = _arranged(b, batch + columns)[(*[slice(None)] * len(batch), *[None] * len(rows))]
        return left * right, labels

    def grouped(operand: Operand, *groups: list[Label]) -> Tensor:
        x = _arranged(operand, [label for group in groups for label in group])
        return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

    product = torch.bmm(grouped(a, batch, rows, inner), grouped(b, batch, inner, columns))
    return product.view([sizes[label] for label in labels]), labels


@transcribes(aten.tensordot.default)
def tensordot(a: Tensor, b: Tensor, dims_a: Sequence[int], dims_b: Sequence[int]) -> Tensor:
    check(len(dims_a) == len(dims_b), "both dimension lists should have same length")
    check(a.dtype == b.dtype, f"tensordot needs one dtype, but got {a.dtype} and {b.dtype}")
    pairs = zip(dims_a, dims_b, strict=True)
    shared = {wrap_dim(theirs, b.ndim): wrap_dim(ours, a.ndim) for ours, theirs in pairs}
    left: list[Label] = list(range(a.ndim))
    right: list[Label] = [shared.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    result = [label for label in left + right if label not in shared.values()]
    return _arranged(_contract((a, left), (b, right), set(result)), result)
