"""Attention with live lengths: the entry point, which checks and normalises.

Read on in this order:

    reference.py   the formula, which is all that a short sequence needs
    masks.py       a mask that is computed where it is read
    blockwise.py   the same a block at a time, in XLA, on the `windows.py` that `blocks.py` sizes
    tpu.py         JAX's splash attention, steered by tables that are made at run time
    strips.py      the same under a long mask, in linear memory
    cuda.py        cuDNN's attention
    back_ends.py   which of them runs
    gradient.py    how JAX learns that they are each other's derivatives
"""

import numbers
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, auto_axes
from jax.typing import ArrayLike

from refimpl.kernels._attention import tpu
from refimpl.kernels._attention.blocks import is_one_block
from refimpl.kernels._attention.gradient import differentiable
from refimpl.kernels._attention.reference import Positions, Sequences, Settings, reference
from refimpl.kernels._dispatch import Kernels, check_choice, explicit_mesh, vary_together
from refimpl.kernels._extents import clamp_extent, clamp_extents
from refimpl.kernels._matmul.reference import accumulator, check_precision

Lengths = int | Sequence[int] | np.ndarray | jax.Array | None

_DTYPES = ("float32", "bfloat16", "float16", "float64")


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    queries: Lengths = None,
    keys: Lengths = None,
    causal: bool = False,
    scale: float | jax.Array | None = None,
    precision: str = "highest",
    kernels: Kernels = "auto",
) -> jax.Array:
    """`softmax(q @ k.mT * scale) @ v` over the live keys, in memory linear in the lengths.

    Operands are `[batch, heads, length, width]`, as in PyTorch. `k` and `v` may have fewer heads,
    each of which then serves several consecutive heads of `q`. Their padding may hold anything: it
    reaches neither the result nor a gradient. A dead query gives zeros, as does one with no key.

    Args:
        queries, keys: live lengths, which may be traced: one integer, or one for each batch row.
            They are clamped into the buffer.
        causal: query `i` sees keys 0 to `i`, as with PyTorch's `is_causal`.
        scale: `width ** -0.5` by default. An array, which may be traced, multiplies the queries.
        precision: of float32 on an accelerator, by PyTorch's names: "highest", "high" or "medium".
        kernels: "auto" is splash attention on a TPU and cuDNN's on CUDA, for the calls that suit
            them. "pallas" is splash attention, interpreted off a TPU. "xla" is neither.
    """
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    _check_operands(q, k, v)
    check_choice("attention", kernels, q.dtype)
    check_precision(precision)
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal must be a bool that is known while tracing, but is {causal!r}")
    x = Sequences(q, k, v, None, _lengths("queries", queries, q), _lengths("keys", keys, k))
    if isinstance(scale, jax.Array | np.ndarray) and not scale.ndim and scale.dtype.kind != "c":
        # The scale's gradient sums over the queries, so their padding goes first.
        live = Positions.of(q, x.queries).only(q).astype(accumulator(q.dtype))
        x, scale = x._replace(q=(live * scale).astype(q.dtype)), 1.0
    if not isinstance(scale, numbers.Real | None):
        raise TypeError(f"scale must be a real scalar, but is {scale!r}")
    return attend(x, causal=bool(causal), scale=scale, precision=precision, kernels=kernels)


def attend(
    x: Sequences, *, causal: bool, scale: float | None, precision: str, kernels: Kernels
) -> jax.Array:
    """`attention` of operands that are known to be well formed, and may have a mask."""
    scale = max(x.q.shape[3], 1) ** -0.5 if scale is None else float(scale)
    if kernels == "pallas" and not tpu.takes(x):
        kernels = "xla"
    return _dispatch(x, Settings(causal, scale, precision, kernels))


@partial(jax.jit, static_argnums=1, inline=True)
def _dispatch(x: Sequences, settings: Settings) -> jax.Array:
    if mesh := explicit_mesh(x):
        # JAX's rules for shardings can't follow the heads into their groups, but XLA's can.
        like_q = NamedSharding(mesh, PartitionSpec(*jax.typeof(x.q).sharding.spec[:3], None))
        return auto_axes(
            partial(_dispatch, settings=settings), axes=mesh.explicit_axes, out_sharding=like_q
        )(x)
    is_empty = not (x.q.size and x.k.size and x.v.size)
    if is_empty or (settings.kernels != "pallas" and is_one_block(x)):
        return reference(x, settings)
    return differentiable(vary_together(x), settings)


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    given = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"attention takes [batch, heads, length, width], but {given}")
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"attention needs the same batch, heads and length in k and v, but {given}"
        )
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"attention needs the same batch and width in q and k, but {given}")
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise ValueError(f"attention needs the heads of k to divide those of q, but {given}")
    if not q.dtype == k.dtype == v.dtype or q.dtype.name not in _DTYPES:
        raise TypeError(
            f"attention needs one dtype, which is one of {', '.join(_DTYPES)}, "
            f"but got {q.dtype}, {k.dtype} and {v.dtype}"
        )


def _lengths(name: str, lengths: Lengths, x: jax.Array) -> jax.Array | None:
    batch, _, capacity, _ = x.shape
    if isinstance(lengths, int | None):
        found = clamp_extent(name, lengths, capacity)
    else:
        found = clamp_extents(name, lengths, capacity)
    if found is None:
        return None
    if found.shape not in ((), (batch,)):
        raise ValueError(
            f"{name} must be one length, or one for each of {batch} batch rows, "
            f"but its shape is {found.shape}"
        )
    return found.reshape(found.size, 1, 1, 1)
