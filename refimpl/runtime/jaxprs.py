"""What the passes over a JAX program have in common."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, Var
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

# An operand of an equation.
Atom = Var | Literal
_Result = TypeVar("_Result")


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def renamed(atoms: Iterable[Atom], names: Mapping[Atom, Atom]) -> list[Any]:
    return [x if isinstance(x, Literal) else names.get(x, x) for x in atoms]


def through_jaxpr(
    function: Callable[[], _Result], evaluate: Callable[[ClosedJaxpr], Iterable[ArrayLike]]
) -> _Result:
    """`function()`, with the arrays that `evaluate` makes of their jaxpr."""
    leaves: list[object] = []
    structure: PyTreeDef = None

    def arrays() -> list[jax.Array]:
        nonlocal leaves, structure
        leaves, structure = jax.tree.flatten(function())
        return [x for x in leaves if isinstance(x, jax.Array)]

    results = map(jnp.asarray, evaluate(jax.make_jaxpr(arrays)()))
    merged = [next(results) if isinstance(x, jax.Array) else x for x in leaves]
    return jax.tree.unflatten(structure, merged)
