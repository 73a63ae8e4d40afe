"""Ops that are the identity forward, and matter only backward."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.facts import ELEMENTWISE
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded
from refimpl.tracing.recording.opaque import refusal_of

aten = torch.ops.aten


@lowers(aten.detach.default, padding="carried", dims=ELEMENTWISE, work=0)
def detach(call: Call, x: Padded) -> jax.Array:
    return lax.stop_gradient(x.data)


@lowers(torch.ops.refimpl.opaque_backward.default, padding="carried")
def opaque_backward(call: Call, value: Padded, inputs: Sequence[Padded], name: str) -> jax.Array:
    """Runs forward, and refuses a gradient that would differ from what the user's code defines."""

    @jax.custom_vjp
    def guarded(value: jax.Array, inputs: list[jax.Array]) -> jax.Array:
        return value

    def backward(residuals: None, cotangent: jax.Array) -> NoReturn:
        call.refuse(*refusal_of(name))

    guarded.defvjp(lambda value, inputs: (value, None), backward)
    return guarded(value.data, [x.data for x in inputs])
