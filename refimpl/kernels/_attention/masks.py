"""A mask may be a formula, so that no more than a block of it is ever written out."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Formula:
    """An elementwise op on integers or flags. A causal mask is `<=` of two vectors."""

    op: Callable[..., jax.Array] = field(metadata={"static": True})
    # Each array has four axes, which broadcast against the scores'.
    operands: tuple["Mask", ...]

    # Of the outermost op, which is all that the kernel sees.
    dtype = np.dtype(np.bool_)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(x.shape for x in self.operands))


Mask = jax.Array | Formula


def written_out(mask: Mask, part: Callable[[jax.Array], jax.Array] = lambda x: x) -> jax.Array:
    """The block of a mask that `part` cuts from an array."""
    if not isinstance(mask, Formula):
        return part(mask)
    # The kernel runs in 32-bit mode, and a model's positions may not fit.
    with jax.enable_x64(True):
        return mask.op(*(written_out(x, part) for x in mask.operands))
