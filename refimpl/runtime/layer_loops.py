"""Puts one loop in the place of a repeated layer's calls, for a CPU.

XLA inlines each call, and so compiles a layer as often as it is repeated. It compiles a loop's body
once. But a loop can't index a list of buffers, and to stack the weights, or to pick one by a
`switch`, would copy them on every run. So the `switch` goes around the op that reads a weight.
That op is nearly always a library's product, which costs little to compile for each layer.

This comes after differentiation, since a loop would copy all that the backward pass reads.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from refimpl.runtime.jaxprs import Atom, variables
from refimpl.runtime.layer_calls import layer_called_by

_FEWEST_STEPS = 4
# A loop does at least this many multiply-adds for each element that it must copy.
LEAST_WORK = 256
# A `switch` takes as long as the copy of this many elements.
_SWITCH = 1024
# XLA folds these into the product that reads them, so they go into its `switch`.
_VIEWS = {"transpose", "reshape", "slice", "squeeze", "broadcast_in_dim", "convert_element_type"}


def with_layers_in_loops(jaxpr: Jaxpr) -> Jaxpr:
    atoms = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    reads = Counter(x for x in atoms if isinstance(x, Var))
    equations: list[JaxprEqn] = []
    for layer, group in groupby(jaxpr.eqns, key=layer_called_by):
        calls = list(group)
        loop = _LayerLoop(calls, reads) if layer and len(calls) >= _FEWEST_STEPS else None
        equations += [loop.equation()] if loop and loop.pays() else calls
    return jaxpr if len(equations) == len(jaxpr.eqns) else jaxpr.replace(eqns=equations)


class _LayerLoop:
    """An operand is the same for all calls, is `_carried` from the call before, or is `_picked`.

    A result that is read otherwise than by the next call is `_stacked`.
    """

    def __init__(self, calls: Sequence[JaxprEqn], reads: Counter[Var]) -> None:
        self._calls, self._layer = calls, layer_called_by(calls[0])
        self._carried: dict[int, int] = {}
        self._picked: list[int] = []
        for place, atoms in enumerate(zip(*(call.invars for call in calls), strict=True)):
            slot = next((i for i, x in enumerate(calls[0].outvars) if x is atoms[1]), None)
            if slot is not None and all(
                before.outvars[slot] is call.invars[place] for before, call in pairwise(calls)
            ):
                self._carried[place] = slot
            elif any(x is not atoms[0] for x in atoms):
                self._picked.append(place)
        passed_on = Counter(self._carried.values())
        self._stacked = [
            slot
            for slot in range(len(calls[0].outvars))
            if not passed_on[slot]
            or any(reads[x.outvars[slot]] > passed_on[slot] for x in calls[:-1])
        ]

    def pays(self) -> bool:
        layer, made = self._layer, {x for call in self._calls for x in call.outvars}
        picked = (call.invars[place] for call in self._calls for place in self._picked)
        if not made.isdisjoint(variables(picked)):
            return False
        if any(layer.in_avals[i] != layer.out_avals[slot] for i, slot in self._carried.items()):
            return False
        if not all(x.sharding.mesh.empty for x in layer.in_avals):
            return False
        avals = [layer.in_avals[place] for place in self._picked]
        copied = sum(_SWITCH if _is_matrix(x) else x.size for x in avals)
        copied += 2 * sum(layer.out_avals[slot].size for slot in self._stacked)
        return not layer.effects and _products(layer.jaxpr) >= LEAST_WORK * max(copied, 1)

    def equation(self) -> JaxprEqn:
        first, *others = self._calls
        atoms = [*first.invars, *(call.invars[i] for call in others for i in self._picked)]
        (equation,) = jax.make_jaxpr(jax.jit(self._run))(*(x.aval for x in atoms)).eqns
        results = [call.outvars[slot] for slot in self._stacked for call in self._calls]
        results += [others[-1].outvars[slot] for slot in self._last_only()]
        return equation.replace(invars=atoms, outvars=results)

    def _last_only(self) -> dict[int, int]:
        return {slot: i for i, slot in self._carried.items() if slot not in self._stacked}

    def _run(self, *arrays: jax.Array) -> list[jax.Array]:
        layer, steps = self._layer, len(self._calls)
        first, rest = arrays[: len(layer.in_avals)], iter(arrays[len(layer.in_avals) :])
        choices = [{place: first[place] for place in self._picked}]
        choices += [{place: next(rest) for place in self._picked} for _ in range(steps - 1)]
        matrices = {
            place: _Choice([partial(each.get, place) for each in choices])
            for place in self._picked
            if _is_matrix(first[place])
        }
        vectors = [{i: x for i, x in each.items() if i not in matrices} for each in choices]

        def step(carried: dict[int, jax.Array], number: jax.Array) -> Any:
            own = carried | lax.switch(number, [partial(dict, each) for each in vectors]) | matrices
            results = _evaluated(layer, number, [own.get(i, x) for i, x in enumerate(first)])
            passed = {place: results[slot] for place, slot in self._carried.items()}
            return passed, [results[slot] for slot in self._stacked]

        start = {place: first[place] for place in self._carried}
        last, stacks = lax.scan(step, start, jnp.arange(steps, dtype=jnp.int32))
        return [x for stack in stacks for x in stack] + [
            last[i] for i in self._last_only().values()
        ]


class _Choice(list[Callable[[], Any]]):
    """A value that isn't made until an op reads it: for each step, a function that makes it."""


def _evaluated(
    layer: ClosedJaxpr, number: jax.Array, operands: Sequence[object]
) -> list[jax.Array]:
    jaxpr = layer.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*layer.consts, *operands], strict=True))

    def read(atoms: Sequence[Atom]) -> list[object]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    def chosen(function: Callable[..., object], given: Sequence[object]) -> Any:
        steps = next((len(x) for x in given if isinstance(x, _Choice)), 0)
        branches = [partial(_at_step, step, function, given) for step in range(steps)]
        return lax.switch(number, branches) if branches else function(*given)

    for equation in jaxpr.eqns:
        given, function = read(equation.invars), partial(_bind, equation)
        if equation.primitive.name in _VIEWS and isinstance(given[0], _Choice):
            views = (partial(_at_step, step, function, given) for step in range(len(given[0])))
            results = _Choice(views)
        else:
            results = chosen(function, given)
        listed = results if equation.primitive.multiple_results else [results]
        values.update(zip(equation.outvars, listed, strict=True))
    return [chosen(lambda x: x, [x]) for x in read(jaxpr.outvars)]


def _at_step(step: int, function: Callable[..., object], given: Sequence[object]) -> object:
    return function(*(x[step]() if isinstance(x, _Choice) else x for x in given))


def _bind(equation: JaxprEqn, *arrays: jax.Array) -> jax.Array:
    with equation.ctx.manager:
        return equation.primitive.bind(
            *arrays, **equation.primitive.get_bind_params(equation.params)
        )


def _is_matrix(x: Any) -> bool:
    return x.ndim > 1


def _products(jaxpr: Jaxpr) -> float:
    """In multiply-adds. A convolution is slow in a loop, and so rules one out."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive is lax.conv_general_dilated_p:
            return -math.inf
        if equation.primitive is lax.dot_general_p:
            left: Any = equation.invars[0].aval
            result: Any = equation.outvars[0].aval
            (summed, _), _ = equation.params["dimension_numbers"]
            total += result.size * math.prod(left.shape[dim] for dim in summed)
        inner = list(map(_products, jaxprs_in_params(equation.params)))
        total += -math.inf if -math.inf in inner else max(inner, default=0)
    return total
