"""cuDNN's fused attention, which takes the live lengths and skips what lies beyond them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.kernels._attention.reference import Positions, Sequences, Settings, Softmax
from refimpl.kernels._half import is_half


def takes(x: Sequences, settings: Settings) -> bool:
    """Only what every cuDNN 9 takes on every GPU since Ampere: a refusal comes too late to heed.

    A mask would go in as a bias, which gives no zeros to a query that sees no key.
    """
    (_, _, queries, width), (_, _, keys, value_width) = x.q.shape, x.v.shape
    return (
        is_half(x.q.dtype)
        and x.mask is None
        and width == value_width <= 128
        and width % 8 == 0
        and min(queries, keys) > 1
        and (queries == keys or not settings.causal)
        and _has_a_recent_gpu()
    )


def _has_a_recent_gpu() -> bool:
    """JAX asks the installed cuDNN for its version, so a program exported from a CPU has none."""
    device = jax.local_devices()[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= 8


def forward(x: Sequences, settings: Settings) -> tuple[jax.Array, Softmax]:
    """JAX rounds the logsumexp that it returns to 16 bits, so nothing is saved."""
    unknown = lax.full_like(x.q, np.nan, np.float32, (*x.q.shape[:3], 1))
    return _attention(x, settings), Softmax(unknown, unknown)


def backward(
    x: Sequences, out: jax.Array, softmax: Softmax, d_out: jax.Array, settings: Settings
) -> dict[str, jax.Array]:
    at = {"q": x.q, "k": x.k, "v": x.v}
    return jax.vjp(lambda at: _attention(x._replace(**at), settings), at)[1](d_out)[0]


def _attention(x: Sequences, settings: Settings) -> jax.Array:
    """cuDNN is given clean padding and no length of 0, and its own padding is never read."""
    rows, columns = Positions.of(x.q, x.queries), Positions.of(x.k, x.keys)
    out = jax.nn.dot_product_attention(
        *map(_laid_out, (rows.only(x.q), columns.only(x.k), columns.only(x.v))),
        scale=settings.scale,
        is_causal=settings.causal,
        query_seq_lengths=_lengths(x.q, x.queries),
        key_value_seq_lengths=_lengths(x.k, x.keys),
        implementation="cudnn",
    )
    return rows.only(out.swapaxes(1, 2)[:, :, : x.q.shape[2]])


def _laid_out(x: jax.Array) -> jax.Array:
    """[batch, length, heads, width]. JAX refuses to differentiate a buffer of odd length."""
    return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, x.shape[2] % 2), (0, 0), (0, 0)))


def _lengths(x: jax.Array, live: jax.Array | None) -> jax.Array | None:
    if live is None:
        return jnp.full(len(x), x.shape[2], np.int32) if x.shape[2] % 2 else None
    return jnp.broadcast_to(jnp.maximum(live.ravel(), 1), len(x))
