"""Softmax and attention."""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refimpl.decomps.broadcasting import broadcast_shapes
from refimpl.decomps.checks import check, known
from refimpl.decomps.inner_ops import inner_op, noted
from refimpl.decomps.operands import as_tensor, check_same_shape, positions, widen, wrap_dim
from refimpl.decomps.registry import replaces, shape_rule, transcribes

aten = torch.ops.aten

attention = inner_op(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, "
    "bool grouped) -> Tensor",
    lambda *args: _formula(*args),
)


@shape_rule(aten._softmax.default, aten._log_softmax.default)
def softmax_shape(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Never asks whether there are elements to take a maximum of."""
    wrap_dim(dim, x.ndim)
    check(x.is_floating_point(), f"softmax: expected floats, got {x.dtype}")
    return x.new_empty(x.shape, dtype=torch.float32 if half_to_float else x.dtype)


@transcribes(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros for a row that is masked throughout. Its scores are replaced, or gradients are NaN."""
    attends = (x != -math.inf).any(dim, keepdim=True)
    return torch.where(attends, torch.where(attends, x, 0).softmax(dim, dtype), 0)


@transcribes(aten.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Never chooses among fused kernels, a choice that asks about every size."""
    check(
        query.dtype == key.dtype == value.dtype, "attention: query, key and value differ in dtype"
    )
    check(min(query.ndim, key.ndim, value.ndim) >= 2, "attention: expected at least 2 dimensions")
    check(query.shape[-1] == key.shape[-1], "attention: queries and keys differ in width")
    check(key.shape[-2] == value.shape[-2], "attention: the numbers of keys and values differ")
    check(
        attn_mask is None or attn_mask.dtype in (torch.bool, torch.float32, query.dtype),
        "attention: attn_mask must be bool, float32 or of the query's dtype",
    )
    for each in (key, value) if enable_gqa else ():
        check(
            query.shape[-3] % each.shape[-3] == 0,
            "attention: the key's heads must divide the query's",
        )
    _leading_shape(query, key, value, attn_mask, enable_gqa)
    if obstacle := _obstacle(query.dtype, dropout_p):
        query = noted(query, f"with its scores written out, as the attention kernel {obstacle}")
        return _formula(query, key, value, attn_mask, is_causal, scale, enable_gqa, dropout_p)
    if enable_gqa and not _has_fixed_groups(query, key, value):
        heads, enable_gqa = query.shape[-3], False
        key, value = (
            x if known((x.shape[-3] == 1) | (x.shape[-3] == heads)) else _share_heads(x, heads)
            for x in (key, value)
        )
    return attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)


def _obstacle(dtype: torch.dtype, dropout_p: float) -> str:
    """Why the kernel can't serve a call, or nothing if it can."""
    if not known(dropout_p == 0):
        return "has no dropout"
    is_taken = dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return "" if is_taken else f"takes no {dtype}"


def _has_fixed_groups(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel can share the keys and values among heads, with no copy of them."""
    heads = [x.shape[-3] for x in (query, key, value)]
    return all(isinstance(each, int) for each in heads) and heads[1] == heads[2]


def _leading_shape(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> torch.Size:
    """The result's batch and heads."""
    shapes = [(*x.shape[:-3], 1) if grouped else x.shape[:-2] for x in (key, value)]
    if mask is not None:
        scores = query.shape[-2], key.shape[-2]
        found = broadcast_shapes(scores, mask.shape[-2:], to_expand=True)
        check_same_shape(found, scores, "attention: attn_mask is larger than the scores")
        shapes.append(mask.shape[:-2])
    return broadcast_shapes(query.shape[:-2], *shapes, to_expand=True)


@shape_rule(attention)
def attention_shape(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    leading = _leading_shape(query, key, value, mask, grouped)
    return query.new_empty([*leading, query.shape[-2], value.shape[-1]])


def _formula(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    dropout_p: float = 0.0,
) -> Tensor:
    if grouped:
        key, value = (_share_heads(each, query.shape[-3]) for each in (key, value))
    wide, columns = widen(query), key.transpose(-2, -1)
    factor = _default_scale(wide) if scale is None else scale
    # Half operands that are widened right at a product reach a matrix unit as they were.
    scores = (query * factor) @ columns if wide is query else (wide @ widen(columns)) * factor
    if is_causal:
        earlier = positions(key.shape[-2], key) <= positions(query.shape[-2], key).unsqueeze(1)
        scores = torch.where(earlier, scores, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    elif attn_mask.dtype == torch.bool:
        weights = aten._safe_softmax(torch.where(attn_mask, scores, -math.inf), -1)
    else:
        weights = aten._safe_softmax(scores + attn_mask, -1)
    weights = torch.dropout(weights, dropout_p, True).to(value.dtype)
    return (widen(weights) @ widen(value)).to(value.dtype)


def flash_scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor | float]:
    """What the CPU's fused op takes the softmax of, and the factor in it."""
    query, key = widen(query), _share_heads(widen(key), query.shape[-3])
    factor = _default_scale(query) if scale is None else scale
    scores = query @ key.mT * factor + (0 if mask is None else mask)
    if is_causal:
        earlier = positions(key.shape[-2], key) <= positions(query.shape[-2], key).unsqueeze(1)
        scores = torch.where(earlier, scores, -math.inf)
    return scores, factor


@transcribes(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result is each row's `logsumexp`, where torch's decomposition has the weights."""
    check(dropout_p == 0, "flash attention on a CPU has no dropout")
    out = scaled_dot_product_attention(
        query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=True
    )
    totals = flash_scores(query, key, is_causal, attn_mask, scale)[0].detach().logsumexp(-1)
    # Eager lays the result out as it does the query.
    order = [0, 2, 1, 3] if known(query.stride(1) < query.stride(2)) else [0, 1, 2, 3]
    return out.permute(order).contiguous().permute(order), totals.masked_fill(totals.isneginf(), 0)


def _default_scale(query: Tensor) -> Tensor | float:
    width = query.shape[-1]
    return max(width, 1) ** -0.5 if isinstance(width, int) else as_tensor(width, query).rsqrt()


def _share_heads(x: Tensor, heads: int) -> Tensor:
    check(heads % x.shape[-3] == 0, "attention: the key's heads must divide the query's")
    return x.repeat_interleave(heads // x.shape[-3], -3)


@replaces(F.multi_head_attention_forward)
def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Checks the sizes that PyTorch's function compares, so that it can then run as it is."""
    given = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs).arguments
    query, key, mask = given["query"], given["key"], given.get("attn_mask")
    check_same_shape(
        key.shape[:-1], given["value"].shape[:-1], "attention: keys and values differ in number"
    )
    check_same_shape(query.shape[1:-1], key.shape[1:-1], "attention: the batch sizes differ")
    if mask is not None:
        heads = [math.prod(query.shape[1:-1]) * given["num_heads"]] if mask.ndim == 3 else []
        expected = [*heads, query.shape[0], key.shape[0]]
        check_same_shape(mask.shape, expected, "attention: attn_mask has the wrong shape")
    return NotImplemented
