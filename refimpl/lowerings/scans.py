"""Running totals. Padding comes after the live elements, so only gradients need it harmless."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl._torch_compat import Op
from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype
from refimpl.lowerings.facts import PASS, along
from refimpl.lowerings.registry import Padding, lowers
from refimpl.padded import Padded, positions

aten = torch.ops.aten

Scan = Callable[[jax.Array, int], jax.Array]


def scan(op: Op, function: Scan, padding: Padding) -> None:
    @lowers(op, padding=padding, dims=along, work=4 * PASS)
    def lowering(call: Call, x: Padded, dim: int, dtype: torch.dtype | None = None) -> jax.Array:
        data = cast(cast(x.data, call.dtype), computation_dtype(call.dtype))
        return function(data, dim % x.ndim) if x.ndim and data.size else data


scan(aten.cumsum.default, lax.cumsum, "zero")
scan(aten.cumprod.default, lax.cumprod, "one")
scan(aten.logcumsumexp.default, lax.cumlogsumexp, "zero")
scan(aten._logcumsumexp.default, lax.cumlogsumexp, "zero")


def running_extreme(op: Op, function: Scan) -> None:
    @lowers(op, padding="unread", dims=along, work=8 * PASS)
    def lowering(call: Call, x: Padded, dim: int) -> tuple[jax.Array, jax.Array]:
        """The index is that of the latest element to reach the extreme, or of the latest NaN."""
        if x.ndim == 0 or x.data.size == 0:
            return x.data, jnp.zeros(x.shape, int)
        dim %= x.ndim
        data = lax.stop_gradient(x.data.astype(jnp.int8) if x.dtype == bool else x.data)
        reaches = (data == function(data, dim)) | (data != data)
        index = lax.cummax(jnp.where(reaches, positions(x.shape, dim), 0), dim)
        return jnp.take_along_axis(x.data, index, dim, mode="clip"), index


running_extreme(aten.cummax.default, lax.cummax)
running_extreme(aten.cummin.default, lax.cummin)
