"""What matmul computes, in plain JAX. This is also the XLA path."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._extents import LiveExtent, keep_live
from refimpl.kernels._half import accumulated

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5)),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}

# PyTorch's names. On a TPU a float32 product takes six, three or one bfloat16 pass.
PRECISIONS = {
    "highest": lax.Precision.HIGHEST,
    "high": lax.Precision.HIGH,
    "medium": lax.Precision.DEFAULT,
}


class Live(NamedTuple):
    m: LiveExtent
    k: LiveExtent
    n: LiveExtent


@dataclass(frozen=True)
class Product:
    """All that is static about one product. Its operands have the same rank as its result."""

    # The result's batch shape. Where it is 1 and the operands' isn't, the axis is summed:
    # that is the gradient of a broadcast operand.
    batch: tuple[int, ...]
    m: int
    k: int
    n: int
    transpose_a: bool
    transpose_b: bool
    precision: str
    out_dtype: np.dtype
    activation: str | None = None
    zero_padding: bool = True

    @property
    def a_axes(self) -> tuple[int, int]:
        """Where m and k are in `a`."""
        return (-1, -2) if self.transpose_a else (-2, -1)

    @property
    def b_axes(self) -> tuple[int, int]:
        """Where k and n are in `b`."""
        return (-1, -2) if self.transpose_b else (-2, -1)


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {tuple(PRECISIONS)}, but is {precision!r}")


def accumulator(dtype: np.dtype) -> np.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    return np.dtype(np.int32) if dtype == np.int8 else dtype


def finish(total: jax.Array, bias: jax.Array | None, product: Product) -> jax.Array:
    """The epilogue, in the accumulator's type."""
    if bias is not None:
        total = total + lax.broadcast_to_rank(bias.astype(total.dtype), total.ndim)
    if product.activation is not None:
        total = ACTIVATIONS[product.activation](total)
    return total


def reference(
    a: jax.Array, b: jax.Array, bias: jax.Array | None, live: Live, product: Product
) -> jax.Array:
    # Masking k alone would do for the result, but a dead row of `a` would reach b's gradient.
    a = keep_live(a, dict(zip(product.a_axes, (live.m, live.k), strict=True)))
    b = keep_live(b, dict(zip(product.b_axes, (live.k, live.n), strict=True)))
    if bias is not None:
        bias = keep_live(bias, {0: live.n})
    result = finish(_contract(a, b, product), bias, product).astype(product.out_dtype)
    return keep_live(result, {-2: live.m, -1: live.n})


def _contract(a: jax.Array, b: jax.Array, product: Product) -> jax.Array:
    """One dot_general, which never copies an operand out along an axis that it broadcasts."""
    batch = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[: len(product.batch)]

    def named(shape: tuple[int, ...]) -> str:
        return "".join(name for name, size in zip(batch, shape, strict=False) if size != 1)

    def squeezed(x: jax.Array) -> jax.Array:
        return lax.squeeze(x, [axis for axis in range(len(batch)) if x.shape[axis] == 1])

    left = named(a.shape) + ("km" if product.transpose_a else "mk")
    right = named(b.shape) + ("nk" if product.transpose_b else "kn")
    multiply = partial(
        jnp.einsum,
        f"{left},{right}->{named(product.batch)}mn",
        precision=PRECISIONS[product.precision],
        preferred_element_type=accumulator(a.dtype),
    )
    # A CPU multiplies float32 faster. Half operands pay off there as weights, which it reads once.
    widen = product.out_dtype != a.dtype
    total = accumulated(multiply, squeezed(a), squeezed(b), widen_on_cpu=widen)
    return total.reshape(*product.batch, product.m, product.n)
