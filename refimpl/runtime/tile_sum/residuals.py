"""Lets the backward pass read a step's products, where it would otherwise compute them again."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var

from refimpl.kernels._half import half_product_p
from refimpl.lowerings.dtypes import is_inexact
from refimpl.runtime.jaxprs import Atom

# A product that may run on a kernel is a `cond` on the platform, or has a derivative of its own.
_PRODUCTS = ("dot_general", "conv_general_dilated", "cond", "custom_vjp_call", half_product_p.name)


def products(jaxpr: Jaxpr) -> list[Var]:
    made: list[Any] = [x for e in jaxpr.eqns if e.primitive.name in _PRODUCTS for x in e.outvars]
    read = {x for equation in jaxpr.eqns for x in equation.invars if isinstance(x, Var)}
    return [x for x in made if x in read and is_inexact(x.aval.dtype)]


def around_products(jaxpr: Jaxpr) -> int:
    """How many elements a step makes for its products, and by them. Eager saves about as many."""
    made = {x for equation in jaxpr.eqns for x in equation.outvars}
    heavy = [each for each in jaxpr.eqns if each.primitive.name in _PRODUCTS]
    atoms: list[Atom] = [x for each in heavy for x in (*each.invars, *each.outvars)]
    own: set[Any] = made.intersection(x for x in atoms if isinstance(x, Var))
    return sum(x.aval.size for x in own)


@jax.custom_jvp
def _remembered(computed: jax.Array, saved: jax.Array, number: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(saved, number, 0, False, allow_negative_indices=False)


@_remembered.defjvp
def _remembered_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _remembered(*primals), tangents[0]


def reading(jaxpr: Jaxpr, variables: Sequence[Var], saved: Sequence[jax.Array]) -> Jaxpr:
    """`jaxpr`, with each step's values of `variables` as leading inputs. Tangents stay its own."""
    number, given = (
        jaxpr.invars[-1],
        {x: Var(jax.typeof(y)) for x, y in zip(variables, saved, strict=True)},
    )
    swaps = {
        x: jax.make_jaxpr(_remembered)(x.aval, given[x].aval, number.aval)
        .eqns[0]
        .replace(outvars=[x])
        for x in variables
    }
    equations = []
    for equation in jaxpr.eqns:
        renamed = {x: Var(x.aval) for x in equation.outvars if x in swaps}
        equations.append(equation.replace(outvars=[renamed.get(x, x) for x in equation.outvars]))
        equations += [
            swaps[x].replace(invars=[new, given[x], number]) for x, new in renamed.items()
        ]
    return jaxpr.replace(invars=[*given.values(), *jaxpr.invars], eqns=equations)
