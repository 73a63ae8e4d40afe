"""For ops that have no derivative in eager PyTorch either."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax

from refimpl.lowerings.call import Call


def without_derivative(call: Call, function: Callable[..., Any], *operands: jax.Array) -> Any:
    """Runs forward even while JAX linearises, and refuses only a gradient that reaches it."""

    def backward(residuals: None, cotangents: Any) -> NoReturn:
        call.refuse("a gradient is asked of it, and PyTorch defines none")

    guarded = jax.custom_vjp(lambda *operands: function(*operands))
    guarded.defvjp(lambda *operands: (function(*operands), None), backward)
    return guarded(*operands)
