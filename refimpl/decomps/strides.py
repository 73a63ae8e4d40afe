"""Whether a shape can be a view of a tensor, decided without asking for a size."""

import math
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import SymInt, Tensor

from refimpl.decomps.checks import Condition, known
from refimpl.decomps.operands import Size

Holds = Callable[[Condition], bool]


def view_strides(x: Tensor, shape: Sequence[Size], holds: Holds = known) -> list[Size] | None:
    """The strides with which `shape` views `x`, or None unless `holds` shows that it can."""
    runs = _dense_runs(x.shape, x.stride(), holds)
    strides: list[Size] = []
    covered: Size = 1
    count, stride = runs.pop() if runs else (1, 1)
    for size in reversed(shape):
        if runs and not known(size == 1) and holds(covered == count):
            covered, (count, stride) = 1, runs.pop()
        strides.append(stride)
        covered, stride = covered * size, stride * torch.sym_max(size, 1)
    return None if runs and not known(x.numel() == 0) else strides[::-1]


def is_dense(x: Tensor, order: Sequence[int], holds: Holds = known) -> bool:
    """Whether `x` fills its memory with the dimensions in `order`, outermost first."""
    runs = _dense_runs([x.shape[d] for d in order], [x.stride(d) for d in order], holds)
    return not runs or (len(runs) == 1 and (known(runs[0][1] == 1) or holds(runs[0][0] == 1)))


def _dense_runs(
    shape: Sequence[Size], strides: Sequence[Size], holds: Holds
) -> list[tuple[Size, Size]]:
    """Merges neighbours that step through memory as one: (element count, stride) for each run."""
    dims = [pair for pair in zip(shape, strides, strict=True) if not known(pair[0] == 1)]
    runs = _merged(dims, known)
    if len(runs) > 1 and holds is not known:
        runs = _merged([pair for pair in dims if not holds(pair[0] == 1)], holds)
    return runs


def _merged(dims: list[tuple[Size, Size]], holds: Holds) -> list[tuple[Size, Size]]:
    runs: list[list[tuple[Size, Size]]] = []
    for size, stride in dims:
        if runs and _steps_over(runs[-1][-1][1], size, stride, holds):
            runs[-1].append((size, stride))
        else:
            runs.append([(size, stride)])
    return [(math.prod(size for size, _ in run), run[-1][1]) for run in runs]


def _steps_over(outer: Size, size: Size, stride: Size, holds: Holds) -> bool:
    extent = size * stride
    if isinstance(outer, int) and isinstance(extent, int):
        return outer == extent
    # torch's own form too, since it may have folded away a size such as `min(1, n)`.
    forms = (extent, torch.sym_max(size, 1) * stride)
    return _when_not_empty(outer) in map(_when_not_empty, forms) or holds(outer == extent)


def _when_not_empty(size: Size) -> sympy.Expr:
    """torch writes a stride as `max(1, n)`, which is `n` for any tensor with elements."""
    expr = size.node.expr if isinstance(size, SymInt) else sympy.Integer(size)
    return expr.replace(
        lambda part: type(part).__name__ == "Max" and part.args[0] in (0, 1),
        lambda part: part.func(*part.args[1:]),
    ).expand()
