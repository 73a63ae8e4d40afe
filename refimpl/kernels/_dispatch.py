"""Which runs: the compiled kernel, the interpreted kernel, or its XLA reference."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from refimpl.kernels._deferred import deferred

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
        return deferred(partial(call, interpret=False), reference, *args)
    return lax.platform_dependent(
        *args, tpu=partial(call, interpret=False), default=partial(call, interpret=True)
    )


def vary_together(args: Any) -> Any:
    """Inside `shard_map`, marks all the arrays as varying wherever any of them does.

    JAX's own ops do this to their operands, and it sums a replicated weight's gradient.
    """
    everywhere = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(args)))

    def vary(x: jax.Array) -> jax.Array:
        missing = everywhere - jax.typeof(x).mat.varying
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(vary, args)


def result_type(shape: tuple[int, ...], dtype: DTypeLike, like: jax.Array) -> jax.ShapeDtypeStruct:
    """An `out_shape` that varies across a `shard_map` as `like` does."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(like).mat)
