"""Between complex numbers and their parts."""

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.pointwise import pointwise
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, resized

aten = torch.ops.aten


def _polar(length: jax.Array, angle: jax.Array) -> jax.Array:
    """Eager's slope by the length has the length's sign."""
    plain = lax.stop_gradient(length)
    length = jnp.where(jnp.isfinite(plain), plain + jnp.sign(plain) * (length - plain), length)
    return lax.complex(length * jnp.cos(angle), length * jnp.sin(angle))


pointwise(
    {
        aten.complex: lax.complex,
        aten.polar: _polar,
        aten._conj_physical: jnp.conj,
    },
    in_operands_dtype=True,
)


@lowers(aten.view_as_real.default, padding="carried", dims="... -> ..._", work=0)
def view_as_real(call: Call, x: Padded) -> jax.Array:
    return jnp.stack([x.data.real, x.data.imag], -1)


@lowers(aten.view_as_complex.default, padding="carried", dims="..._ -> ...", work=0)
def view_as_complex(call: Call, x: Padded) -> jax.Array:
    pairs = resized(x.data, (*x.shape[:-1], 2)).astype(jnp.finfo(call.dtype).dtype)
    return lax.complex(pairs[..., 0], pairs[..., 1])
