"""Matrix multiplication with live extents: the entry point, which checks and normalises."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from refimpl.kernels._dispatch import Kernels, check_choice, supports, vary_together
from refimpl.kernels._extents import clamp_extent
from refimpl.kernels._matmul.gradient import multiply
from refimpl.kernels._matmul.reference import (
    ACTIVATIONS,
    Live,
    Product,
    accumulator,
    check_precision,
    reference,
)
from refimpl.kernels._matmul.tiny import is_tiny
from refimpl.kernels._matmul.tpu import may_beat_xla


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    m: int | jax.Array | None = None,
    k: int | jax.Array | None = None,
    n: int | jax.Array | None = None,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: str = "highest",
    out_dtype: DTypeLike | None = None,
    zero_padding: bool = True,
    kernels: Kernels = "pallas",
) -> jax.Array:
    """`activation(a[..., :m, :k] @ b[..., :k, :n] + bias[:n])`, in a buffer of the full shape.

    Operands are batched and broadcast as in `jnp.matmul`. Their padding may hold anything: it
    reaches neither the result nor a gradient.

    Args:
        m, k, n: live extents, which may be traced. They are clamped into the buffer.
        bias: one value for each column of the result.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        transpose_a, transpose_b: the operand is stored with its last two axes swapped.
        precision: of float32 on a TPU, by PyTorch's names: "highest", "high" or "medium".
        out_dtype: the operands' by default, but int32 for int8.
        zero_padding: whether the result must be zero beyond `m` and `n`. If not, what is there
            is unspecified, and dead tiles aren't even written.
        kernels: "pallas" is the kernel, interpreted off a TPU. "xla" is the reference. "auto" is
            the kernel on a TPU, unless the dtype or the shape is better left to XLA.
    """
    a, b = jnp.asarray(a), jnp.asarray(b)
    given = f"shapes {a.shape} and {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul needs operands of at least one dimension, but got {given}")
    a, b, out_dtype = _settle_dtypes(a, b, out_dtype, kernels)
    bias = None if bias is None else jnp.asarray(bias)
    _check_options(a.dtype, bias, activation, precision)

    vector_axes = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    if a.ndim == 1:
        a, transpose_a = a[None], False
    if b.ndim == 1:
        b, transpose_b = b[None], True
    rows, depth = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    b_depth, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    if depth != b_depth:
        raise ValueError(f"matmul can't contract {given}: k is {depth} in a and {b_depth} in b")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul can't broadcast the batch dimensions of {given}") from None
    if bias is not None and bias.shape != (columns,):
        raise ValueError(f"matmul needs a bias of shape {(columns,)}, but got {bias.shape}")

    live = Live(
        clamp_extent("m", m, rows), clamp_extent("k", k, depth), clamp_extent("n", n, columns)
    )
    product = Product(
        batch,
        rows,
        depth,
        columns,
        transpose_a,
        transpose_b,
        precision,
        out_dtype,
        activation,
        zero_padding,
    )
    return lax.squeeze(_dispatch(a, b, bias, live, product, kernels), vector_axes)


@partial(jax.jit, static_argnums=(4, 5), inline=True)
def _dispatch(
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None,
    live: Live,
    product: Product,
    kernels: Kernels,
) -> jax.Array:
    a, b = (lax.broadcast_to_rank(x, len(product.batch) + 2) for x in (a, b))
    takes = supports("matmul", a.dtype) and _kernel_writes(product.out_dtype)
    if kernels == "auto":
        takes = takes and may_beat_xla(a, b, live, product)
    if kernels == "xla" or not (takes and a.size and b.size):
        return reference(a, b, bias, live, product)

    shape = (*product.batch, product.m, product.n)
    shares_b = b.size == product.k * product.n and not is_tiny(a.shape, b.shape)
    if shares_b and live.m is None and not product.transpose_a:  # Then the batch is just more rows.
        a, b = a.reshape(-1, product.k), b.reshape(b.shape[-2:])
        product = replace(product, batch=(), m=len(a))

    if bias is not None:
        bias = bias.astype(accumulator(a.dtype))
    return multiply(product, kernels, *vary_together((a, b, bias, live))).reshape(shape)


def _kernel_writes(dtype: np.dtype) -> bool:
    return supports("matmul", dtype) or dtype == np.int32


def _settle_dtypes(
    a: jax.Array, b: jax.Array, out_dtype: DTypeLike | None, kernels: Kernels
) -> tuple[jax.Array, jax.Array, np.dtype]:
    if kernels == "pallas" and a.dtype != b.dtype:
        raise TypeError(f"the Pallas matmul needs one dtype, but got {a.dtype} and {b.dtype}")
    dtype = jnp.promote_types(a.dtype, b.dtype)
    check_choice("matmul", kernels, dtype)
    if out_dtype is None:
        out_dtype = np.int32 if dtype == np.int8 else dtype
    result = jax.dtypes.canonicalize_dtype(out_dtype)
    if kernels == "pallas" and not _kernel_writes(result):
        raise TypeError(f'the Pallas matmul has no out_dtype {result}. Pass kernels="auto".')
    return a.astype(dtype), b.astype(dtype), result


def _check_options(
    dtype: np.dtype, bias: jax.Array | None, activation: str | None, precision: str
) -> None:
    check_precision(precision)
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(ACTIVATIONS)}, but is {activation!r}")
    if not jnp.issubdtype(dtype, jnp.inexact):
        if activation not in (None, "relu"):
            raise TypeError(f"the activation {activation} needs float operands, not {dtype}")
        if bias is not None and jnp.issubdtype(bias.dtype, jnp.inexact):
            raise TypeError(f"{dtype} operands need an integer bias, not {bias.dtype}")
