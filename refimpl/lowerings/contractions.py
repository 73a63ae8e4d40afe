"""Matrix products. The kernel sees to padded rows, columns and inner lengths by itself."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from refimpl import kernels
from refimpl.kernels._dispatch import supports
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, exact_dtype
from refimpl.lowerings.facts import OnKernel
from refimpl.lowerings.precision import Family, at_precision
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, broadcast, filled, is_static, live_count, resized

aten = torch.ops.aten


def _extent(size: Extent) -> Extent | None:
    return None if is_static(size) else size


def product(
    call: Call,
    a: Padded,
    b: Padded,
    bias: jax.Array | None = None,
    transpose_b: bool = False,
    out_dtype: jnp.dtype | None = None,
) -> Padded:
    """`a @ b + bias` for operands of two dimensions or more, whose batch dimensions broadcast."""
    if a.ndim > 2 and b.ndim == 2 and all(map(is_static, a.sizes[1:-1])):
        # The live rows of all the matrices are adjacent, so they make one tall matrix.
        rows = a.data.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        tall = Padded(rows, (live_count(a, range(a.ndim - 1)), a.sizes[-1]))
        result = product(call, tall, b, bias, transpose_b, out_dtype)
        data = result.data.reshape(*a.shape[:-1], result.shape[-1])
        return Padded(data, (*a.sizes[:-1], result.sizes[-1]))

    inner, columns = (-1, -2) if transpose_b else (-2, -1)
    depth = min(a.shape[-1], b.shape[inner])
    batch = [
        min(present, key=lambda each: (is_static(each[1]) and each[1] == 1, each[0]))
        for dim in range(-max(a.ndim, b.ndim), -2)
        if (present := [(x.shape[dim], x.sizes[dim]) for x in (a, b) if x.ndim >= -dim])
    ]

    def operand(x: Padded, contracted: int) -> jax.Array:
        shape = list(x.shape)
        shape[contracted] = depth
        for dim in range(-x.ndim, -2):
            shape[dim] = 1 if shape[dim] == 1 else batch[dim + 2][0]
        # A shared operand's gradient adds up over the batch, padded matrices included.
        return resized(filled(x, 0, range(x.ndim - 2)).data, shape)

    multiply = partial(
        kernels.matmul,
        m=_extent(a.sizes[-2]),
        k=None if is_static(b.sizes[inner]) else _extent(a.sizes[-1]),
        n=_extent(b.sizes[columns]),
        bias=bias,
        transpose_b=transpose_b,
        out_dtype=a.dtype if out_dtype is None else out_dtype,
        zero_padding=False,
        kernels=call.options.kernels if supports("matmul", a.dtype) else "xla",
    )
    family: Family = "rnn" if call.is_part_of("lstm", "gru", "rnn_tanh", "rnn_relu") else "matmul"
    operands = operand(a, -1), operand(b, inner)
    data = at_precision(multiply, family, call.options.flags, a.dtype, *operands)
    result = Padded(data, (*(size for _, size in batch), a.sizes[-2], b.sizes[columns]))
    return filled(result, 0, range(len(batch)))


def _as_row(x: Padded) -> Padded:
    return Padded(x.data[None], (1, *x.sizes)) if x.ndim == 1 else x


def _product_dims(op: Any) -> str:
    a, b = op.operands
    left, rows = ("...mk", "m") if a.ndim > 1 else ("k", "")
    right, columns = ("...kn", "n") if b.ndim > 1 else ("k", "")
    return f"{left}, {right} -> ...{rows}{columns}"


def _product_work(left: str) -> OnKernel:
    return OnKernel(
        lambda op: op.result.numel() * getattr(op, left).shape[-1],
        lambda dtype: supports("matmul", exact_dtype(dtype)),
    )


def _linear_dims(op: Any) -> str | None:
    bias = "...n" if op.bias is not None and op.bias.ndim else "*"
    return f"..._, n_, {bias} -> ...n" if op.weight.ndim == 2 else None


@lowers(
    aten.matmul.default,
    aten.mm.default,
    aten.bmm.default,
    aten.mv.default,
    padding="carried",
    dims=_product_dims,
    work=_product_work("self"),
    combine="sum",
)
@lowers(aten.dot.default, padding="carried", dims="k, k -> ", combine="sum")
def matmul(call: Call, a: Padded, b: Padded) -> jax.Array:
    if (half := call.widened_from()) is not None:
        a, b = (Padded(x.data.astype(half), x.sizes) for x in (a, b))
    data = product(call, _as_row(a), _as_row(b), None, b.ndim == 1, call.dtype).data
    return data.squeeze([dim for dim, x in ((-2, a), (-1, b)) if x.ndim == 1])


def _fits_kernel(bias: Padded | None, columns: int) -> bool:
    return bias is not None and bias.shape == (columns,) and is_static(bias.sizes[0])


@lowers(
    aten.linear.default,
    padding="carried",
    dims=_linear_dims,
    work=_product_work("input"),
)
def linear(call: Call, x: Padded, weight: Padded, bias: Padded | None = None) -> jax.Array:
    fused = bias.data if bias and weight.ndim == 2 and _fits_kernel(bias, weight.shape[0]) else None
    data = product(call, _as_row(x), _as_row(weight), fused, transpose_b=True).data
    data = data.squeeze([dim for dim, each in ((-2, x), (-1, weight)) if each.ndim == 1])
    if bias is None or fused is not None:
        return data
    return resized(data, call.shape) + broadcast(bias, call.shape, call.sizes).data


@lowers(
    aten.addmm.default,
    padding="carried",
    dims=lambda op: "..._, ..._, __ -> ..._" if op.self.ndim else None,
    work=_product_work("mat1"),
)
def addmm(
    call: Call, bias: Padded, a: Padded, b: Padded, beta: Any = 1, alpha: Any = 1
) -> jax.Array:
    plain = all(isinstance(factor, int | float) and factor == 1 for factor in (alpha, beta))
    if plain and _fits_kernel(bias, b.shape[1]):
        return product(call, a, b, bias.data).data
    scaled = resized(product(call, a, b).data, call.shape) * cast(alpha, call.dtype)
    added = broadcast(bias, call.shape, call.sizes).data
    # With beta 0, eager doesn't read the bias, so its NaNs stay out.
    return scaled + jnp.where(beta == 0, 0, added * cast(beta, call.dtype))
