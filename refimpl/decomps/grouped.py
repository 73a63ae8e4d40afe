"""Grouped matrix products, with which a mixture of experts gives each expert its own rows."""

import torch
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.operands import check_values
from refimpl.decomps.registry import TRANSCRIPTIONS, shape_rule, transcribes

aten = torch.ops.aten

# Eager doesn't check. Its groups then overlap, and its gradients aren't those of its result.
OUT_OF_ORDER = "offs must not decrease, or be negative"


@shape_rule(aten._grouped_mm.default)
def grouped_mm_shape(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """torch's own rule is its GPU kernel's: it wants bfloat16, and asks about every stride."""
    check(a.ndim in (2, 3) and b.ndim in (2, 3), "grouped_mm: the operands must be 2-d or 3-d")
    check(a.dtype == b.dtype, f"grouped_mm: the operands are {a.dtype} and {b.dtype}")
    check(out_dtype in (None, a.dtype), "grouped_mm: out_dtype must be the operands' dtype")
    check(bias is None, "grouped_mm: torch supports no bias")
    check(a.shape[-1] == b.shape[-2], "grouped_mm: the inner sizes differ")
    check((offs is None) == (a.ndim == b.ndim == 3), "grouped_mm: offs goes with a 2-d operand")
    if offs is not None:
        check(offs.ndim == 1 and offs.dtype == torch.int32, "grouped_mm: offs must be 1-d int32")
    groups = (a if offs is None else offs).shape[0]
    for x in (a, b):
        check(x.ndim == 2 or x.shape[0] == groups, "grouped_mm: the numbers of groups differ")
    return a.new_empty([groups] * (a.ndim == b.ndim) + [a.shape[-2], b.shape[-1]])


@transcribes(aten._grouped_mm.default)
def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Masks out the other groups, so it never asks where one ends. Past the last, it gives zero."""
    grouped_mm_shape(a, b, offs, bias, out_dtype)
    if offs is None:
        return a @ b
    if a.ndim == 3:
        return grouped_mm(b.mT, a.mT, offs).mT.contiguous()
    position = torch.arange(a.shape[0 if b.ndim == 3 else 1], device=a.device)
    starts = torch.cat([offs.new_zeros(1), offs])[:-1]
    check_values(offs >= starts.clamp(max=position.shape[0]), OUT_OF_ORDER)
    member = ((starts[:, None] <= position) & (position < offs[:, None]))[..., None]
    if b.ndim == 2:
        return torch.where(member.mT, a, 0) @ torch.where(member, b, 0)
    return torch.where(member, torch.where(member, a, 0) @ b, 0).sum(0)


def transcribe_library_ops() -> None:
    """Under a tracer, `transformers` calls an op of its own in place of `grouped_mm`.

    The op exists only once that library is imported, so this runs for each new table.
    """
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        TRANSCRIPTIONS.setdefault(torch.ops.transformers.grouped_mm_fallback.default, _by_torch)


def _by_torch(rows: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return aten._grouped_mm(rows, weight, offs.int())
