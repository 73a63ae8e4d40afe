"""The calls of a repeated layer's function in a jaxpr, and a loop that can take their place.

XLA inlines each call, and so compiles a layer as often as it is repeated. It compiles a loop's body
once. A loop can't choose among buffers, though, and must copy each layer's weights as it gets to
them. So calls become a loop only where that copy is little beside the layer's products, and only
after differentiation, since a loop would also copy all that the backward pass reads.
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
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

_NAME = "repeated_layer"
_FEWEST_STEPS = 4
# A loop must do this many multiply-adds for each element that it copies.
LEAST_WORK = 64


def as_layer(function: Callable[..., Any]) -> Callable[..., Any]:
    named: Any = partial(function)
    named.__name__ = _NAME
    return jax.jit(named)


def layer_called_by(equation: JaxprEqn) -> Any:
    is_layer = equation.primitive.name == "jit" and equation.params["name"] == _NAME
    return equation.params["jaxpr"] if is_layer else None


def with_layers_inline(jaxpr: Jaxpr) -> Jaxpr:
    """For a pass that must see each op."""
    if not any(map(layer_called_by, jaxpr.eqns)):
        return jaxpr
    equations: list[JaxprEqn] = []
    names: dict[Any, Any] = {}

    def read(atoms: Sequence[Any], names: dict[Any, Any]) -> list[Any]:
        return [x if isinstance(x, Literal) else names.get(x, x) for x in atoms]

    for equation in jaxpr.eqns:
        operands, layer = read(equation.invars, names), layer_called_by(equation)
        if layer is None or layer.consts:
            equations.append(equation.replace(invars=operands))
            continue
        own = dict(zip(layer.jaxpr.invars, operands, strict=True))
        for inner in layer.jaxpr.eqns:
            own |= {x: Var(x.aval) for x in inner.outvars}
            atoms = {"invars": read(inner.invars, own), "outvars": read(inner.outvars, own)}
            equations.append(inner.replace(**atoms))
        names.update(zip(equation.outvars, read(layer.jaxpr.outvars, own), strict=True))
    return jaxpr.replace(eqns=equations, outvars=read(jaxpr.outvars, names))


def with_layers_in_loops(jaxpr: Jaxpr) -> Jaxpr:
    """For a CPU, where a step of a loop costs next to nothing."""
    atoms = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    reads = Counter(x for x in atoms if isinstance(x, Var))
    equations: list[JaxprEqn] = []
    for layer, group in groupby(jaxpr.eqns, key=layer_called_by):
        calls = list(group)
        loop = _Loop(calls, reads) if layer and len(calls) >= _FEWEST_STEPS else None
        equations += [loop.equation()] if loop and loop.pays() else calls
    return jaxpr if len(equations) == len(jaxpr.eqns) else jaxpr.replace(eqns=equations)


class _Loop:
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
        if any(x in made for x in picked if not isinstance(x, Literal)):
            return False
        if any(layer.in_avals[i] != layer.out_avals[slot] for i, slot in self._carried.items()):
            return False
        copied = sum(layer.in_avals[place].size for place in self._picked)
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

        def step(carried: dict[int, jax.Array], number: jax.Array) -> Any:
            own = carried | lax.switch(number, [partial(dict, each) for each in choices])
            operands = (own.get(place, shared) for place, shared in enumerate(first))
            results = jax.core.eval_jaxpr(layer.jaxpr, layer.consts, *operands)
            passed = {place: results[slot] for place, slot in self._carried.items()}
            return passed, [results[slot] for slot in self._stacked]

        start = {place: first[place] for place in self._carried}
        last, stacks = lax.scan(step, start, jnp.arange(steps, dtype=jnp.int32))
        return [*(x for stack in stacks for x in stack), *map(last.get, self._last_only().values())]


def _products(jaxpr: Jaxpr) -> float:
    """In multiply-adds. A convolution is slow in a loop, and so rules one out."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive is lax.conv_general_dilated_p:
            return -math.inf
        if equation.primitive is lax.dot_general_p:
            left, result = (x.aval.shape for x in (equation.invars[0], equation.outvars[0]))
            (summed, _), _ = equation.params["dimension_numbers"]
            total += math.prod(result) * math.prod(left[dim] for dim in summed)
        inner = list(map(_products, jaxprs_in_params(equation.params)))
        total += -math.inf if -math.inf in inner else max(inner, default=0)
    return total
