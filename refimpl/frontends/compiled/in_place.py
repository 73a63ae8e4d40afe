"""On a CPU, lets a program that writes to its operands do so with no fresh pages or extra copies.

A page that is touched for the first time costs several times what a pass over it does.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from refimpl.frontends.compiled.executable import Roles
from refimpl.frontends.compiled.report import ForwardOutputs, JitOperand, Seed
from refimpl.frontends.compiled.xla_options import cpu_options

# The allocator itself reuses the memory of anything smaller.
_LEAST_SPARE = 64 * 1024

_programs: "weakref.WeakKeyDictionary[Any, Callable[..., Any]]" = weakref.WeakKeyDictionary()


class Spares:
    """XLA can't write to torch's memory, so each new value is copied there from XLA's buffer.

    The buffers of one call are kept for the next to overwrite.
    """

    def __init__(self) -> None:
        self._kept: dict[Any, list[jax.Array]] = {}

    def take(self, operands: Sequence[Any]) -> list[jax.Array]:
        """One for each of the `operands` that is worth it."""
        kinds = [(x.shape, x.dtype) for x in operands if _is_worth_it(x)]
        kept = {kind: self._kept.pop(kind, []) for kind in set(kinds)}
        return [kept[kind].pop() if kept[kind] else _fresh(*kind) for kind in kinds]

    def keep(self, results: Sequence[Any]) -> None:
        kept = defaultdict(list)
        for result in filter(_is_worth_it, results):
            kept[result.shape, result.dtype].append(result)
        self._kept = kept


def run_in_place(
    forward: Callable[..., ForwardOutputs],
    roles: Roles,
    arrays: list[JitOperand],
    donated: list[jax.Array],
    seed: Seed,
    spares: Sequence[jax.Array] = (),
) -> ForwardOutputs:
    """What an executable's `forward` gives, in the `donated` buffers and the `spares`."""
    if forward not in _programs:
        _programs[forward] = _program(weakref.proxy(forward), in_blocks=True)
    try:
        return _programs[forward](roles, arrays, donated, seed, spares)
    except _OutgrowsABlock:
        _programs[forward] = _program(weakref.proxy(forward), in_blocks=False)
    return _programs[forward](roles, arrays, donated, seed, spares)


class _OutgrowsABlock(Exception):
    """`jit` takes its options before it traces, and only the trace shows which suit."""


def _program(
    forward: Callable[..., ForwardOutputs], in_blocks: bool
) -> Callable[..., ForwardOutputs]:
    def in_place(
        roles: Roles,
        arrays: list[JitOperand],
        donated: list[jax.Array],
        seed: Seed,
        spares: Sequence[jax.Array],
    ) -> ForwardOutputs:
        _, _, report, _ = outputs = forward(roles, arrays, donated, seed)
        if in_blocks and not report.fits_blocks:
            raise _OutgrowsABlock
        return outputs

    return jax.jit(
        in_place,
        static_argnums=0,
        donate_argnums=(2, 4),
        keep_unused=True,
        compiler_options=cpu_options(in_blocks),
    )


def _is_worth_it(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and x.nbytes >= _LEAST_SPARE


def _fresh(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return jax.numpy.empty(shape, dtype)
