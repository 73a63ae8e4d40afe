"""Adds a jaxpr's results to running totals, touching only the elements that aren't zero.

A tile's share of an output, and of a gathered tensor's gradient, is a few rows scattered into a
buffer of zeros. Adding all that buffer would make every tile cost as much as the capacity.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from refimpl.kernels._half import is_half
from refimpl.runtime.jaxprs import Atom, variables

_PASSED_THROUGH = ("broadcast_in_dim", "convert_element_type", "pvary")
_SPARSE = ("scatter-add", "dynamic_update_slice", "pad", "jit")


def _producers(jaxpr: Jaxpr) -> dict[Atom, JaxprEqn]:
    return {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}


def only_places(jaxpr: Jaxpr, result: Any) -> bool:
    """Whether a half-precision result is rows in a buffer of zeros, which other steps leave alone.

    A scatter whose indices may repeat is in float32, and so doesn't count.
    """
    equation = None if isinstance(result, Literal) else _producers(jaxpr).get(result)
    if equation is None:
        return False
    if equation.primitive.name == "add_any":
        return all(only_places(jaxpr, x) for x in equation.invars)
    if equation.primitive.name == "jit":
        inner = equation.params["jaxpr"].jaxpr
        return only_places(inner, inner.outvars[equation.outvars.index(result)])
    return equation.primitive.name in ("scatter-add", "dynamic_update_slice")


def add_results(
    body: ClosedJaxpr, operands: Sequence[object], totals: Sequence[jax.Array]
) -> list[jax.Array]:
    evaluation = _Evaluation(body, operands)
    return list(map(evaluation.added, totals, body.jaxpr.outvars))


class _Evaluation:
    """Holds every variable's value. XLA drops the large ones, as nothing reads them."""

    def __init__(self, body: ClosedJaxpr, operands: Sequence[Any]) -> None:
        jaxpr = body.jaxpr
        self._producers = _producers(jaxpr)
        used = [x for equation in jaxpr.eqns for x in equation.invars] + list(jaxpr.outvars)
        distinct = list(dict.fromkeys(variables(used)))
        values = jax.core.eval_jaxpr(jaxpr.replace(outvars=distinct), body.consts, *operands)
        self._values = dict(zip(distinct, values, strict=True))

    def added(self, total: jax.Array, atom: Any) -> jax.Array:
        if self._is_zero(atom):
            return total
        equation = None if isinstance(atom, Literal) else self._producers.get(atom)
        if equation is None:
            return total + self._value(atom)
        sources: list[Any] = equation.invars
        params = equation.params
        values = list(map(self._value, sources))
        match equation.primitive.name:
            case "convert_element_type" if is_half(atom.aval.dtype) and (
                sources[0].aval.dtype == total.dtype
            ):
                return self.added(total, sources[0])
            case "add_any":
                return self.added(self.added(total, sources[0]), sources[1])
            case "scatter-add":
                total = self.added(total, sources[0])
                numbers = params["dimension_numbers"]
                rows = values[2].astype(total.dtype)
                return lax.scatter_add(total, values[1], rows, numbers, mode=params["mode"])
            case "dynamic_update_slice" if self._is_zero(sources[0]):
                return _added_at(total, values[1], values[2:])
            case "pad" if self._is_zero(sources[1]) and _only_extends(params["padding_config"]):
                return _added_at(total, values[0], [0] * total.ndim)
            case "jit" if _is_sparse(params["jaxpr"].jaxpr):
                inner = params["jaxpr"]
                result = inner.jaxpr.outvars[equation.outvars.index(atom)]
                return _Evaluation(inner, values).added(total, result)
        return total + self._value(atom)

    def _value(self, atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else self._values[atom]

    def _is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not np.any(atom.val)
        equation = self._producers.get(atom)
        if equation is None or equation.primitive.name not in _PASSED_THROUGH:
            return False
        return self._is_zero(equation.invars[0])


def _is_sparse(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive.name in _SPARSE for equation in jaxpr.eqns)


def _only_extends(edges: Sequence[tuple[int, int, int]]) -> bool:
    return all(before == between == 0 and after >= 0 for before, after, between in edges)


def _added_at(total: jax.Array, part: jax.Array, starts: Sequence[jax.Array | int]) -> jax.Array:
    before = lax.dynamic_slice(total, starts, part.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(total, before + part, starts, allow_negative_indices=False)
