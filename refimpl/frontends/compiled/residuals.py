"""Differentiates a program so that its forward pass saves little, and no copy of a weight.

The backward pass is given the weights themselves, and computes the residuals again from them and
from what `runtime/recomputing.py` chose to save.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef

from refimpl.runtime.jaxprs import Atom
from refimpl.runtime.layer_calls import layer_called_by, with_calls_inline
from refimpl.runtime.recomputing import is_cheap, worth_saving


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Linear:
    """Puts the derivative together from what was saved, and the weights at the places `reads`."""

    reads: tuple[int, ...]
    _structure: PyTreeDef
    _again: ClosedJaxpr

    def __call__(self, saved: Sequence[jax.Array], weights: Sequence[jax.Array]) -> Any:
        return jax.tree.unflatten(self._structure, _evaluate(self._again, *weights, *saved))


def linearised(
    function: Callable[..., tuple[Any, Any]], weights: dict[int, jax.Array]
) -> tuple[Any, Linear, list[jax.Array]]:
    """`function(weights)` gives results and a linear map. Returns those, the map in two parts."""
    closed, (results, linear) = jax.make_jaxpr(function, return_shape=True)(weights)
    jaxpr, more = with_calls_inline(closed.jaxpr, _body_to_open)
    values, count = [*closed.consts, *more], len(jax.tree.leaves(results))
    # The other operands are constants of this trace too, but tracers of the one around it.
    pairs = zip(jaxpr.constvars, values, strict=True)
    constants = {x: value for x, value in pairs if not isinstance(value, jax.core.Tracer)}
    saved = worth_saving(jaxpr, jaxpr.outvars[count:], [*jaxpr.invars, *constants])

    inputs = [*constants, *jaxpr.invars, *saved]
    again, is_used = _between(jaxpr, inputs, jaxpr.outvars[count:])
    used = set(compress(inputs, is_used))
    held = [value for x, value in constants.items() if x in used]
    again = _changed(again, constvars=again.invars[: len(held)], invars=again.invars[len(held) :])
    reads = tuple(i for i, x in zip(sorted(weights), jaxpr.invars, strict=True) if x in used)

    forward = _changed(jaxpr, outvars=[*jaxpr.outvars[:count], *(x for x in saved if x in used)])
    forward, _ = dce_jaxpr(forward, [True] * len(forward.outvars), instantiate=True)
    found = _evaluate(ClosedJaxpr(forward, values), *jax.tree.leaves(weights))
    return (
        jax.tree.unflatten(jax.tree.structure(results), found[:count]),
        Linear(reads, jax.tree.structure(linear), ClosedJaxpr(again, held)),
        found[count:],
    )


def _body_to_open(equation: JaxprEqn) -> ClosedJaxpr | None:
    """What is best saved may lie inside a call."""
    is_costly = equation.primitive.name == "jit" and not is_cheap(equation)
    return equation.params["jaxpr"] if is_costly else layer_called_by(equation)


def _between(jaxpr: Jaxpr, inputs: list[Var], outputs: Sequence[Atom]) -> tuple[Jaxpr, list[bool]]:
    """The part that leads from `inputs` to `outputs`, and which of the inputs it takes."""
    given = set(inputs)
    equations = [
        each.replace(outvars=[Var(x.aval) if x in given else x for x in each.outvars])
        for each in jaxpr.eqns
        if not each.effects
    ]
    part = _changed(jaxpr, constvars=[], invars=inputs, eqns=equations, outvars=list(outputs))
    return dce_jaxpr(part, [True] * len(outputs))


def _changed(jaxpr: Jaxpr, **parts: object) -> Jaxpr:
    return jaxpr.replace(**parts, debug_info=jaxpr.debug_info.with_unknown_names())


def _evaluate(closed: ClosedJaxpr, *operands: jax.Array) -> list[jax.Array]:
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands)


def pull_back(
    linear: Callable[..., Sequence[jax.Array]],
    layouts: Sequence[tuple[tuple[int, ...], jnp.dtype]],
    cotangents: dict[int, jax.Array],
) -> list[jax.Array]:
    """Outputs with no cotangent are left out: zero times their infinite slope would be NaN."""

    def used(*tangents: jax.Array) -> dict[int, jax.Array]:
        outputs = linear(*tangents)
        return {slot: outputs[slot] for slot in cotangents}

    transposed = jax.linear_transpose(used, *(jax.ShapeDtypeStruct(*each) for each in layouts))
    # PyTorch's complex gradients are the conjugates of JAX's.
    return list(map(jnp.conj, transposed(jax.tree.map(jnp.conj, cotangents))))
