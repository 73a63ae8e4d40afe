"""For ops that have no derivative in eager PyTorch either, or none that is right."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax

from refimpl.lowerings.call import Call

_NONE = "a gradient is asked of it, and PyTorch defines none"


def without_derivative(
    call: Call, function: Callable[..., object], *operands: jax.Array, reason: str = _NONE
) -> Any:
    """Runs forward even while JAX linearises, and refuses only a gradient that reaches it."""

    def backward(residuals: None, cotangents: object) -> NoReturn:
        call.refuse(reason)

    guarded = jax.custom_vjp(lambda *operands: function(*operands))
    # What this leaves behind may be differentiated again, so it is guarded too.
    guarded.defvjp(lambda *operands: (guarded(*operands), None), backward)
    return guarded(*operands)


def refusing_gradient(call: Call, operand: jax.Array, reason: str) -> jax.Array:
    """One operand of an op whose others have a gradient."""
    return without_derivative(call, lambda x: x, operand, reason=reason)
