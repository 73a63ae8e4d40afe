"""The state of a loop whose sizes change from step to step: its buffers, and their capacities."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import sympy
from torch.fx import GraphModule, Node

from refimpl.padded import GraphValue, Padded, resized
from refimpl.planning.symbols import TENSORS, expr_of, new_symbols, traced_values
from refimpl.runtime.checks import Check, CheckList
from refimpl.runtime.frame import Frame, Walk

# Once is enough for a carry that shrinks, and twice for one that is replaced by a selection.
_STEPS_TO_SETTLE = 2


class _Size(NamedTuple):
    """A dimension of the carry, which is `offset` past its group's symbol.

    `number` counts the dimensions of all the carry, one tensor after another.
    """

    position: int
    dim: int
    offset: int
    number: int


class Carry:
    """A loop's state holds a buffer for each value, and one number for each group of sizes.

    That number is the largest size of the group, which is the one that a bound applies to.
    """

    def __init__(
        self,
        frame: Frame,
        node: Node,
        body: GraphModule,
        initial: Sequence[GraphValue],
        extra: Sequence[GraphValue],
    ) -> None:
        self._frame, self._initial = frame, initial
        self._groups = _groups(node)
        self._capacities: list[int] = []
        self._limits: list[tuple[int, Check | None]] = []
        inputs = body.graph.find_nodes(op="placeholder")
        for group, at_most in zip(self._groups, self._derived(body, extra), strict=True):
            largest = group[0]
            # The body's symbol: a check after the loop says nothing of the sizes on the way.
            expr = expr_of(inputs[largest.position].meta["val"].shape[largest.dim])
            self._limits.append(
                frame.capacities.with_its_check(node, expr, at_most, largest.number)
            )
            self._capacities.append(max(self._limits[-1][0], largest.offset))

    def sizes(self, values: Sequence[Any]) -> tuple[list[jax.Array], list[jax.Array]]:
        """The numbers that go with `values`, and the status of their checks if there are any."""
        checks, sizes = CheckList(self._frame.walk.checks), []
        for (largest, *_), (capacity, check) in zip(self._groups, self._limits, strict=True):
            size = jnp.asarray(values[largest.position].sizes[largest.dim], int)
            if check:
                checks.add(size <= capacity, check, size, capacity)
            sizes.append(size)
        return sizes, [] if checks.is_empty else [checks.status()]

    def values(self, buffers: Sequence[jax.Array], sizes: Sequence[jax.Array]) -> list[GraphValue]:
        return self._laid_out(buffers, sizes, self._capacities)

    def _laid_out(
        self, buffers: Sequence[jax.Array], sizes: Sequence[jax.Array], capacities: Sequence[int]
    ) -> list[GraphValue]:
        models = {i: x for i, x in enumerate(self._initial) if isinstance(x, Padded)}
        shapes = {i: list(x.shape) for i, x in models.items()}
        extents = {i: list(x.sizes) for i, x in models.items()}
        for group, size, capacity in zip(self._groups, sizes, capacities, strict=True):
            # The clip changes only a size that has failed, and shows narrowing its range.
            size = jnp.clip(size, group[0].offset, capacity)
            for position, dim, offset, _ in group:
                shapes[position][dim] = capacity - (gap := group[0].offset - offset)
                extents[position][dim] = size - gap if capacity > gap else 0
        return [
            Padded(resized(data, shapes[i]), extents[i]) if i in models else data
            for i, data in enumerate(buffers)
        ]

    def _derived(self, body: GraphModule, extra: Sequence[GraphValue]) -> list[int | None]:
        """For each group, a capacity that the body's results fit in whenever its operands do."""
        capacities = self._capacities_of(self._initial)
        fits = [False] * len(capacities)
        for _ in range(_STEPS_TO_SETTLE):
            if all(fits):
                break
            needed = self._capacities_after(body, extra, capacities)
            fits = [after <= before for before, after in zip(capacities, needed, strict=True)]
            capacities = list(map(max, capacities, needed))
        # While one group grows, another's results may follow it past any capacity that was tried.
        return [capacity if all(fits) else None for capacity in capacities]

    def _capacities_of(self, values: Sequence[Any]) -> list[int]:
        return [
            max(values[largest.position].shape[largest.dim], largest.offset)
            for largest, *_ in self._groups
        ]

    def _capacities_after(
        self, body: GraphModule, extra: Sequence[GraphValue], capacities: Sequence[int]
    ) -> list[int]:
        frame, needed = self._frame, []
        walk = Walk(frame.options, replace(frame.walk.bounds, memory_limit=2**62))

        def step(sizes: list[jax.Array], numbers: dict[int, jax.Array]) -> None:
            buffers = [
                x.data if isinstance(x, Padded) else numbers[i] for i, x in enumerate(self._initial)
            ]
            operands = [*self._laid_out(buffers, sizes, capacities), *extra]
            results, _ = Frame(walk, None, frame.sizes).run_inner(body, operands, frame.key)
            needed.extend(self._capacities_of(results))

        number = jnp.zeros((), int)
        others = (i for i, x in enumerate(self._initial) if not isinstance(x, Padded))
        jax.eval_shape(step, [number] * len(capacities), dict.fromkeys(others, number))
        return needed


def _groups(node: Node) -> list[list[_Size]]:
    """The sizes that the loop makes, by symbol. Each group has its largest first."""
    tensors = [(i, x) for i, x in enumerate(traced_values(node)) if isinstance(x, TENSORS)]
    places = [(i, dim, expr_of(size)) for i, x in tensors for dim, size in enumerate(x.shape)]
    groups: dict[sympy.Basic, list[_Size]] = defaultdict(list)
    for number, (position, dim, expr) in enumerate(places):
        offset, symbol = expr.as_coeff_Add()
        if symbol in new_symbols(node):
            groups[symbol].append(_Size(position, dim, int(offset), number))
    return [sorted(group, key=lambda size: -size.offset) for group in groups.values()]
