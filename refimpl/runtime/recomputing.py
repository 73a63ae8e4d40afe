"""Chooses what a forward pass saves: the fewest bytes from which its residuals follow cheaply.

JAX saves every factor of every derivative, such as three tensors for one `silu`. But the residuals
may be computed again from any set of values that lies across all the ways to them from costly ops,
and the smallest such set is a minimum cut.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from scipy.sparse import csgraph, csr_array

from refimpl.kernels._half import half_product_p
from refimpl.lowerings.fusion import once_p
from refimpl.runtime.jaxprs import Atom, variables

# These may round otherwise when XLA fuses them with other ops.
_ROUNDING = {
    *("acos", "acosh", "add", "add_any", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos"),
    *("cosh", "div", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "integer_pow", "log"),
    *("log1p", "logistic", "mul", "pow", "rsqrt", "sin", "sinh", "sqrt", "square", "sub", "tan"),
    "tanh",
    # Only its result is the very value that its readers saw.
    once_p.name,
}
# These may turn a last bit's difference into a large one.
_JUMPING = {"ceil", "eq", "floor", "ge", "gt", "le", "lt", "ne", "rem", "round", "sign"}
_EXACT = {
    *("abs", "and", "broadcast_in_dim", "clamp", "complex", "concatenate", "conj", "copy"),
    *("convert_element_type", "dynamic_slice", "gather", "imag", "iota", "is_finite", "max", "min"),
    *("neg", "not", "or", "pad", "platform_index", "pvary", "real", "reduce_precision", "reshape"),
    *("rev", "select_n", "slice", "split", "squeeze", "stack", "stop_gradient", "tile"),
    *("transpose", "unstack", "xor"),
}
_CHEAP = _ROUNDING | _JUMPING | _EXACT
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_PRODUCTS = {"dot_general", half_product_p.name}

# SciPy's capacities are int32.
_UNCUTTABLE = 2**30


class _Recipe(NamedTuple):
    """How to compute a value again. With `jumps`, its `sources` must be as they were to the bit."""

    sources: list[Var]
    rounds: bool = False
    jumps: bool = False


def worth_saving(jaxpr: Jaxpr, residuals: Sequence[Atom], free: Collection[Var]) -> list[Var]:
    """The variables to save, in order, if the backward pass is given the `free` ones anyway."""
    recipes = _recipes(jaxpr, set(free), outermost=True)
    involved = _ancestors(variables(residuals), recipes)
    for jump in [recipes[x] for x in involved if x in recipes and recipes[x].jumps]:
        # The gradient of a maximum looks for the element that equals it, and must find one.
        exact = _ancestors(jump.sources, recipes, through_rounding=False)
        for source in exact:
            if source in recipes and recipes[source].rounds:
                del recipes[source]
    recipes |= dict.fromkeys(free, _Recipe([]))
    involved = _ancestors(variables(residuals), recipes)
    made = (x for equation in jaxpr.eqns for x in equation.outvars)
    ordered = [x for x in (*jaxpr.constvars, *jaxpr.invars, *made) if x in involved]
    return _least_cut(ordered, recipes, variables(residuals))


def is_cheap(equation: JaxprEqn) -> bool:
    """Whether it takes no more than a pass over its results."""
    if equation.primitive.name in _CALLS:
        return all(map(is_cheap, _bodies(equation)[0].eqns))
    return equation.primitive.name in _CHEAP


def _recipes(jaxpr: Jaxpr, fixed: set[Var], outermost: bool = False) -> dict[Var, _Recipe]:
    """Adds to `fixed` what follows from it. That is never saved, or it might be a weight's copy."""
    recipes = {}
    fixed.update(x for x in jaxpr.constvars if not outermost or _is_number(x))
    for equation in jaxpr.eqns:
        operands = variables(equation.invars)
        if equation.effects or any(map(_is_key, operands)):
            continue
        if fixed.issuperset(operands):
            found: Any = [_Recipe(operands)] * len(equation.outvars)
        else:
            found = _of_equation(equation, fixed)
        for x, recipe in zip(equation.outvars, found, strict=True):
            if outermost and _is_number(x) and not (recipe and fixed.issuperset(recipe.sources)):
                # It costs nothing to save, and then a masked weight is no more than a weight.
                fixed.add(x)
            elif recipe is not None:
                recipes[x] = recipe
                if fixed.issuperset(recipe.sources):
                    fixed.add(x)
    return recipes


def _of_equation(equation: JaxprEqn, fixed: set[Var]) -> list[_Recipe | None]:
    name, operands = equation.primitive.name, variables(equation.invars)
    if name in _CALLS or name == "cond":
        return _of_call(equation, fixed)
    recipe = None
    if name in _CHEAP:
        is_float = any(map(_is_inexact, operands))
        if name == "convert_element_type":
            truncates = not _is_inexact(equation.outvars[0])
            recipe = _Recipe(operands, jumps=is_float and truncates)
        else:
            recipe = _Recipe(
                operands, is_float and name in _ROUNDING, is_float and name in _JUMPING
            )
    elif name in _PRODUCTS and fixed.isdisjoint(operands):
        # Eager's attention doesn't save its scores either, which grow with the length squared.
        is_outer = 2 * _size(equation.outvars[0]) > sum(map(_size, operands))
        recipe = _Recipe(operands, rounds=True) if is_outer else None
    return [recipe] * len(equation.outvars)


def _of_call(equation: JaxprEqn, fixed: set[Var]) -> list[_Recipe | None]:
    """Result by result, since a derivative's `cond` gives its operands back beside its product."""
    bodies = _bodies(equation)
    choice = equation.invars[: len(equation.invars) - len(bodies[0].invars)]
    operands, sides = equation.invars[len(choice) :], []
    for body in bodies:
        outer = dict(zip(body.invars, operands, strict=True))
        given = {x for x in body.invars if isinstance(outer[x], Literal) or outer[x] in fixed}
        recipes = _recipes(body, given)
        sides.append([_in_terms_of(outer, result, recipes, body) for result in body.outvars])
    if equation.params.get("branches_platforms"):
        # A kernel costs what its reference does, and may read any operand.
        every = _Recipe(variables(operands), rounds=True)
        sides = [
            [own or (last and every) for own, last in zip(side, sides[-1], strict=True)]
            for side in sides
        ]
    return [
        _merged(each, variables(choice)) if all(each) else None for each in zip(*sides, strict=True)
    ]


def _in_terms_of(
    outer: dict[Var, Atom], result: Atom, recipes: dict[Var, _Recipe], body: Jaxpr
) -> _Recipe | None:
    involved = _ancestors(variables([result]), recipes)
    if not all(x in recipes or x in outer or x in body.constvars for x in involved):
        return None
    steps = [recipes[x] for x in involved if x in recipes]
    sources = variables([outer[x] for x in body.invars if x in involved])
    return _Recipe(sources, any(x.rounds for x in steps), any(x.jumps for x in steps))


def _merged(recipes: Sequence[Any], more: list[Any]) -> _Recipe:
    sources = [*more, *(x for recipe in recipes for x in recipe.sources)]
    return _Recipe(sources, any(x.rounds for x in recipes), any(x.jumps for x in recipes))


def _ancestors(
    values: Iterable[Var], recipes: dict[Var, _Recipe], through_rounding: bool = True
) -> set[Var]:
    found, pending = set(), list(values)
    while pending:
        if (x := pending.pop()) not in found:
            found.add(x)
            if x in recipes and (through_rounding or not recipes[x].rounds):
                pending += recipes[x].sources
    return found


def _least_cut(values: list[Any], recipes: dict[Var, _Recipe], wanted: list[Var]) -> list[Var]:
    """Each variable is an edge as wide as its bytes. Of equal cuts it gives the last."""
    entries = {x: 2 * place for place, x in enumerate(values)}
    source, sink = 2 * len(values), 2 * len(values) + 1
    sizes = [_size(x) * x.aval.dtype.itemsize for x in values]
    unit = 1 + 2 * sum(sizes) // _UNCUTTABLE
    edges = {(entries[x] + 1, sink): _UNCUTTABLE for x in wanted}
    for x, size in zip(values, sizes, strict=True):
        edges[entries[x], entries[x] + 1] = 1 + size // unit
        starts = [entries[each] + 1 for each in recipes[x].sources] if x in recipes else [source]
        edges |= {(start, entries[x]): _UNCUTTABLE for start in starts}
    ends = np.array(list(edges), np.int32).reshape(-1, 2).T
    widths = csr_array(
        (np.array(list(edges.values()), np.int32), tuple(ends)), (sink + 1, sink + 1)
    )
    is_unsaturated = (widths - csgraph.maximum_flow(widths, source, sink).flow) > 0
    beyond = set(
        csgraph.breadth_first_order(is_unsaturated.T, sink, return_predecessors=False).tolist()
    )
    return [x for x in values if entries[x] + 1 in beyond and entries[x] not in beyond]


def _bodies(equation: JaxprEqn) -> list[Jaxpr]:
    return list(jaxprs_in_params(equation.params))


def _size(x: Any) -> int:
    return x.aval.size


def _is_key(x: Any) -> bool:
    """Random bits cost far more to draw again than a mask does to hold."""
    return jnp.issubdtype(x.aval.dtype, jax.dtypes.prng_key)


def _is_number(x: Any) -> bool:
    return x.aval.shape == ()


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.aval.dtype, jnp.inexact)
