"""A matrix for each group of rows, as in a mixture of experts: the entry point, which checks.

Read on in this order: `reference.py` (what is computed, and the XLA path), `gradient.py`, `tpu.py`.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from refimpl.kernels._dispatch import Kernels, check_choice
from refimpl.kernels._extents import clamp_extents
from refimpl.kernels._grouped_matmul.gradient import gathered, grouped_product
from refimpl.kernels._grouped_matmul.reference import Form
from refimpl.kernels._matmul.reference import check_precision


def grouped_matmul(
    rows: ArrayLike,
    matrices: ArrayLike,
    group_sizes: ArrayLike | Sequence[int],
    *,
    transpose_matrices: bool = False,
    precision: str = "highest",
    kernels: Kernels = "auto",
) -> jax.Array:
    """Multiplies consecutive groups of `rows`, [m, k], by their own of `matrices`, [groups, k, n].

    Rows past the last group give zero. They may hold anything, and so may the matrix of an empty
    group: neither reaches the result or a gradient, and neither is multiplied.

    Args:
        group_sizes: the number of rows in each group, which may be traced. A negative size counts
            as zero, and the groups are cut off at the end of the buffer.
        transpose_matrices: they are stored as [groups, n, k], as a `Linear`'s weights are.
        precision: of float32 on a TPU, by PyTorch's names: "highest", "high" or "medium".
        kernels: "pallas" is the kernel, interpreted off a TPU. "xla" is a loop over live tiles.
            "auto" is the kernel on a TPU, if it takes the dtype, and otherwise that loop.
    """
    rows, matrices = jnp.asarray(rows), jnp.asarray(matrices)
    layout = "[groups, n, k]" if transpose_matrices else "[groups, k, n]"
    if (rows.ndim, matrices.ndim) != (2, 3) or (
        rows.shape[1] != matrices.shape[2 if transpose_matrices else 1]
    ):
        raise ValueError(
            f"grouped_matmul needs rows of shape [m, k] and matrices of shape {layout}, "
            f"but got shapes {rows.shape} and {matrices.shape}"
        )
    if kernels == "pallas" and rows.dtype != matrices.dtype:
        raise TypeError(
            f"the Pallas grouped_matmul needs one dtype, but got {rows.dtype} and {matrices.dtype}"
        )
    dtype = jnp.promote_types(rows.dtype, matrices.dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"grouped_matmul needs floating-point operands, but their dtype is {dtype}")
    check_choice("grouped_matmul", kernels, dtype)
    check_precision(precision)

    sizes = clamp_extents("group_sizes", group_sizes, len(rows))
    if sizes.shape != matrices.shape[:1]:
        raise ValueError(
            f"grouped_matmul needs group_sizes of shape {matrices.shape[:1]}, one for each matrix, "
            f"but got {sizes.shape}"
        )
    form = Form.TRANSPOSED if transpose_matrices else Form.PLAIN
    return _dispatch(rows.astype(dtype), matrices.astype(dtype), sizes, form, precision, kernels)


@partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _dispatch(
    rows: jax.Array,
    matrices: jax.Array,
    sizes: jax.Array,
    form: Form,
    precision: str,
    kernels: Kernels,
) -> jax.Array:
    # The sum can wrap only after it has passed the buffer's end, where the maximum then keeps it.
    ends = lax.cummax(jnp.minimum(lax.cumsum(gathered(sizes)), len(rows)))
    return grouped_product(rows, matrices, ends, form=form, precision=precision, kernels=kernels)
