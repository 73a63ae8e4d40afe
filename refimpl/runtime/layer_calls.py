"""The calls of a repeated layer's function in a jaxpr."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

_NAME = "repeated_layer"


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
