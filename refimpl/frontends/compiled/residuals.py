"""Differentiates a program so that what the forward pass saves holds no copy of a weight.

Whatever follows from the weights and from scalars alone, such as a transpose or a cast of one, is
computed again by the backward pass, which is given the weights themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Linear:
    """Puts the derivative together from what was saved, and the weights at the places `reads`."""

    reads: tuple[int, ...]
    _structure: Any
    _is_saved: tuple[bool, ...]
    _rest: ClosedJaxpr

    def __call__(self, saved: Sequence[jax.Array], weights: Sequence[jax.Array]) -> Any:
        count = sum(self._is_saved)
        computed = iter(_evaluate(self._rest, *weights, *saved[count:]))
        stored = iter(saved)
        leaves = [next(stored if is_saved else computed) for is_saved in self._is_saved]
        return jax.tree.unflatten(self._structure, leaves)


def linearised(
    function: Callable[..., tuple[Any, Any]], weights: dict[int, jax.Array]
) -> tuple[Any, Linear, list[jax.Array]]:
    """`function(weights)` gives results and a linear map. Returns those, the map in two parts."""
    closed, (results, linear) = jax.make_jaxpr(function, return_shape=True)(weights)
    jaxpr, count = closed.jaxpr, len(jax.tree.leaves(results))
    residuals = jaxpr.outvars[count:]
    # The other operands are constants of this trace.
    fixed = [x for x, value in zip(jaxpr.constvars, closed.consts, strict=True) if _is_known(value)]
    known = {*jaxpr.invars, *fixed}
    scalars = _propagate(jaxpr, known, saving_scalars=True)
    is_saved = tuple(not _is_among(x, known) for x in residuals)

    cut = set(scalars)
    equations = [
        each.replace(outvars=[Var(x.aval) if x in cut else x for x in each.outvars])
        for each in jaxpr.eqns
    ]
    others = [x for x in jaxpr.constvars if x not in cut]
    rest = jaxpr.replace(
        constvars=[],
        invars=[*jaxpr.invars, *scalars, *others],
        eqns=equations,
        outvars=[x for x, saved in zip(residuals, is_saved, strict=True) if not saved],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    pruned, is_used = dce_jaxpr(rest, [True] * len(rest.outvars))
    used = {x for x, is_read in zip(rest.invars, is_used, strict=True) if is_read}
    reads = tuple(
        place for place, x in zip(sorted(weights), jaxpr.invars, strict=True) if x in used
    )
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    read_constants = [x for x in others if x in used]
    split = len(pruned.invars) - len(read_constants)
    pruned = pruned.replace(
        constvars=pruned.invars[split:], invars=pruned.invars[:split],
        debug_info=pruned.debug_info.with_unknown_names(),
    )  # fmt: skip
    saved = [x for x, saved in zip(residuals, is_saved, strict=True) if saved]
    outputs = [*jaxpr.outvars[:count], *saved, *(x for x in scalars if x in used)]
    forward = jaxpr.replace(outvars=outputs, debug_info=jaxpr.debug_info.with_unknown_names())
    values = _evaluate(ClosedJaxpr(forward, closed.consts), *jax.tree.leaves(weights))
    again = ClosedJaxpr(pruned, [constants[x] for x in read_constants])
    return (
        jax.tree.unflatten(jax.tree.structure(results), values[:count]),
        Linear(reads, jax.tree.structure(linear), is_saved, again),
        values[count:],
    )


def _evaluate(closed: ClosedJaxpr, *operands: Any) -> list[Any]:
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands)


def _is_known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _is_among(atom: Any, known: set[Any]) -> bool:
    return isinstance(atom, Literal) or atom in known


def _propagate(jaxpr: Jaxpr, known: set[Any], saving_scalars: bool = False) -> list[Any]:
    """Adds to `known` all that follows from it. Gives the scalars that had to be added as well."""
    scalars = []

    def save_scalars(variables: Sequence[Any]) -> None:
        if saving_scalars:
            found = [x for x in variables if x not in known and x.aval.shape == ()]
            scalars.extend(found)
            known.update(found)

    save_scalars(jaxpr.constvars)
    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, [_is_among(x, known) for x in equation.invars]
        if equation.effects:
            follows = [False] * len(equation.outvars)
        elif name in _CALLS and any(given) and not all(given):
            follows = _results_known(equation.params[_CALLS[name]], given)
        elif name == "cond" and given[0]:
            sides = (_results_known(each, given[1:]) for each in equation.params["branches"])
            follows = list(map(all, zip(*sides, strict=True)))
        else:
            follows = [all(given)] * len(equation.outvars)
        known.update(x for x, is_known in zip(equation.outvars, follows, strict=True) if is_known)
        save_scalars(equation.outvars)
    return scalars


def _results_known(closed: Any, given: Sequence[bool]) -> list[bool]:
    jaxpr = closed.jaxpr
    known = {
        *jaxpr.constvars,
        *(x for x, is_given in zip(jaxpr.invars, given, strict=True) if is_given),
    }
    _propagate(jaxpr, known)
    return [_is_among(x, known) for x in jaxpr.outvars]


def pull_back(linear: Any, layouts: Sequence[Any], cotangents: dict[int, jax.Array]) -> list[Any]:
    """Outputs with no cotangent are left out: zero times their infinite slope would be NaN."""

    def used(*tangents: jax.Array) -> dict[int, jax.Array]:
        outputs = linear(*tangents)
        return {slot: outputs[slot] for slot in cotangents}

    transposed = jax.linear_transpose(used, *(jax.ShapeDtypeStruct(*each) for each in layouts))
    # PyTorch's complex gradients are the conjugates of JAX's.
    return list(map(jnp.conj, transposed(jax.tree.map(jnp.conj, cotangents))))
