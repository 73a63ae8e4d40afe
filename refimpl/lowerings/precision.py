"""PyTorch's flags for float32 products, and what they mean on each platform."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from refimpl._torch_compat import fp32_precision_of

Family = Literal["matmul", "conv", "rnn"]
# The `fp32_precision` of each family in turn: CUDA's flag, and then oneDNN's.
Flags = tuple[str, str, str, str, str, str]

FULL_PRECISION: Flags = ("none",) * 6

_FAMILIES = ("matmul", "conv", "rnn")


def current_precision() -> Flags:
    """The older flags, such as `allow_tf32`, write to these, and can't be read beside them."""
    return (
        fp32_precision_of("cuda", "matmul"),
        fp32_precision_of("mkldnn", "matmul"),
        fp32_precision_of("cuda", "conv"),
        fp32_precision_of("mkldnn", "conv"),
        fp32_precision_of("cuda", "rnn"),
        fp32_precision_of("mkldnn", "rnn"),
    )


def precision_on(platform: str, family: Family, flags: Flags) -> str:
    """By `set_float32_matmul_precision`'s names. A TPU has no flag, so it heeds both."""
    place = 2 * _FAMILIES.index(family)
    allowed = flags[place : place + (1 if platform == "cuda" else 2)]
    return "medium" if "bf16" in allowed else "high" if "tf32" in allowed else "highest"


def at_precision(
    function: Callable[..., jax.Array],
    family: Family,
    flags: Flags,
    dtype: jnp.dtype,
    *operands: object,
) -> jax.Array:
    """`function(*operands, precision=...)` on each platform. XLA's CPU ignores the precision."""
    if dtype not in (jnp.float32, jnp.complex64):
        return function(*operands, precision="highest")
    tpu, cuda = (precision_on(platform, family, flags) for platform in ("tpu", "cuda"))
    # To a GPU, both of the lower precisions are TF32.
    if (tpu == "highest") == (cuda == "highest"):
        return function(*operands, precision=tpu)
    return lax.platform_dependent(
        *operands, cuda=partial(function, precision=cuda), default=partial(function, precision=tpu)
    )
