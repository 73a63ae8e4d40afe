"""Which runs: the compiled kernel, the interpreted kernel, or its XLA reference."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

Kernels = Literal["auto", "pallas", "xla"]

# Mosaic has no float16 or int32 matmul for a v5e or v6e, and no 64-bit type at all.
_DTYPES = {"matmul": ("float32", "bfloat16", "int8"), "batch_norm": ("float32", "bfloat16")}


def supports(kernel: str, dtype: DTypeLike) -> bool:
    """Whether the Pallas kernel "matmul" or "batch_norm" takes operands of this type."""
    return jnp.dtype(dtype).name in _DTYPES[kernel]


def check_choice(kernel: str, kernels: str, dtype: DTypeLike) -> None:
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels must be one of {get_args(Kernels)}, but is {kernels!r}")
    if kernels == "pallas" and not supports(kernel, dtype):
        raise TypeError(
            f"the Pallas {kernel} takes {', '.join(_DTYPES[kernel])}, but not the dtype "
            f'{jnp.dtype(dtype).name}. Cast the operands, or pass kernels="auto" to use XLA.'
        )


def launch(
    kernel: Callable[..., Any], reference: Callable[..., Any], kernels: Kernels, *args: Any
) -> Any:
    """Calls `kernel(*args, interpret=...)`, which computes the same as `reference(*args)`."""

    def call(*args: Any, interpret: bool) -> Any:
        # In 64-bit mode the literals in an index map become int64, which Mosaic rejects.
        with jax.enable_x64(False):
            return kernel(*args, interpret=interpret)

    if kernels == "auto":
        return call(*args, interpret=False)
    return lax.platform_dependent(
        *args, tpu=partial(call, interpret=False), default=partial(call, interpret=True)
    )
