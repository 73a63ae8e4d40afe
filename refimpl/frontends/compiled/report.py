"""What a compiled forward pass returns beside its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from refimpl.frontends.compiled.residuals import Linear
from refimpl.padded import Padded
from refimpl.runtime.checks import Check
from refimpl.runtime.frame import Walk


class CacheRecord(NamedTuple):
    """For a stored program: its key, the `capacities` that it grew to, and its jaxpr's outline."""

    key: str
    capacities: dict[str, int]
    outline: str


@jax.tree_util.register_static
@dataclass(eq=False)
class Report:
    """Rides out of `jit` with the results, so each compilation's status meets its own checks.

    `reads` are the weights that the backward pass needs, and `given` is what the forward pass was
    traced with, beside the `capacities` that grew. A program that another process lowered has no
    `walk` and no `linear`.
    """

    checks: Sequence[Check]
    reads: tuple[int, ...]
    walk: Walk | None = None
    linear: Linear | None = None
    record: CacheRecord | None = None
    given: tuple[Any, ...] = ()
    capacities: dict[str, int] = field(default_factory=dict)
    # Each large input that is itself a residual, and its place among those.
    copies: Sequence[Sequence[int]] = ()
    # Whether every operand, and every op's result, fits in a block of temporaries.
    fits_blocks: bool = False


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constant:
    """An output that tracing fixed, such as a string, which `jit` can't return as an array."""

    value: Any


# A jitted program's operand: a tensor, whole or padded; a run-time int; or None for a constant.
JitOperand = jax.Array | np.ndarray | Padded | np.int64 | None
JitResult = jax.Array | Padded | Constant
Seed = jax.Array | np.ndarray | None
# A forward pass gives its results, a status if it has checks, a report, and what it has saved.
ForwardOutputs = tuple[list[JitResult], jax.Array | None, Report, list[jax.Array] | None]
