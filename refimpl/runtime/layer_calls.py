"""The calls of a repeated layer's function in a jaxpr."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from refimpl.runtime.jaxprs import Atom, renamed

_NAME = "repeated_layer"
_Result = TypeVar("_Result")


def as_layer(function: Callable[..., _Result]) -> Callable[..., _Result]:
    named: Any = partial(function)
    named.__name__ = _NAME
    return jax.jit(named)


def layer_called_by(equation: JaxprEqn) -> Any:
    is_layer = equation.primitive.name == "jit" and equation.params["name"] == _NAME
    return equation.params["jaxpr"] if is_layer else None


def with_layers_inline(jaxpr: Jaxpr) -> Jaxpr:
    """For a pass that must see each op."""

    def layer(equation: JaxprEqn) -> ClosedJaxpr | None:
        called = layer_called_by(equation)
        return None if called is None or called.consts else called

    if not any(map(layer, jaxpr.eqns)):
        return jaxpr
    return with_calls_inline(jaxpr, layer)[0]


def with_calls_inline(
    jaxpr: Jaxpr, body_of: Callable[[JaxprEqn], ClosedJaxpr | None]
) -> tuple[Jaxpr, list[object]]:
    """Opens each call for which `body_of` gives a closed jaxpr. Their constants come last."""
    equations: list[JaxprEqn] = []
    constants: dict[Var, object] = {}

    def add(inner: Jaxpr, names: dict[Any, Any]) -> list[Atom]:
        for equation in inner.eqns:
            operands, body = renamed(equation.invars, names), body_of(equation)
            if body is None:
                if inner is not jaxpr:
                    names |= {x: Var(x.aval) for x in equation.outvars}
                results = renamed(equation.outvars, names)
                equations.append(equation.replace(invars=operands, outvars=results))
                continue
            own = {x: Var(x.aval) for x in body.jaxpr.constvars}
            constants.update(zip(own.values(), body.consts, strict=True))
            own |= zip(body.jaxpr.invars, operands, strict=True)
            names.update(zip(equation.outvars, add(body.jaxpr, own), strict=True))
        return renamed(inner.outvars, names)

    results = add(jaxpr, {})
    flat = jaxpr.replace(constvars=[*jaxpr.constvars, *constants], eqns=equations, outvars=results)
    return flat, list(constants.values())
