"""What a TPU or a GPU can't run. It is refused as JAX lowers, once the platform is known."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jax.interpreters.mlir import LoweringRuleContext
from torch.fx import Node

from refimpl.errors import UnsupportedError
from refimpl.runtime.checks import located
from refimpl.runtime.jaxprs import Atom
from refimpl.tracing.origin import origin_of

_NAMES = {"tpu": "a TPU", "cuda": "a CUDA GPU"}

# The primitives that JAX lowers for a CPU, and not for this platform.
NO_RULE = {
    "tpu": ("eig", "geqp3", "hessenberg", "schur", "tridiagonal"),
    "cuda": ("hessenberg", "schur"),
}
# What JAX lowers, and XLA then rejects: for a primitive (or None, for all), the dtypes.
_NO_DTYPE: dict[str, dict[str | None, tuple[str, ...]]] = {
    "tpu": {
        None: ("complex128",),
        "lu": ("float64",),
        "dot_general": ("int64", "uint64"),
        "conv_general_dilated": ("int64", "uint64"),
    },
    "cuda": {"conv_general_dilated": ("int16", "int32", "int64")},
}


class NodeScope(str):
    """A name for `jax.named_scope`, which leads from the equations in that scope to their node."""

    node: Node

    @classmethod
    def of(cls, node: Node) -> "NodeScope":
        scope = cls(node.name)
        scope.node = node
        return scope


def with_refusals(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, which now raises an UnsupportedError when it is lowered where it can't run."""
    equations = []
    for equation in jaxpr.eqns:
        messages = {
            platform: message
            for platform in _NAMES
            if (message := next(_refusals(equation, platform, None), None))
        }
        equations += _guarded(equation, tuple(messages.items())) if messages else [equation]
    return jaxpr if len(equations) == len(jaxpr.eqns) else jaxpr.replace(eqns=equations)


def _refusals(equation: JaxprEqn, platform: str, node: Node | None) -> Iterator[str]:
    scopes = [entry.name for entry in equation.source_info.name_stack.stack]
    node = next((x.node for x in reversed(scopes) if isinstance(x, NodeScope)), node)
    if node is not None and (obstacle := _obstacle(equation, platform)):
        cause, way_out = obstacle
        what = f"{origin_of(node).place} can't run on {_NAMES[platform]}: {cause}"
        yield located(node, what, way_out)
    bodies = list(jaxprs_in_params(equation.params))
    if choices := equation.params.get("branches_platforms"):
        bodies = [
            next(x for x, on in zip(bodies, choices, strict=True) if platform in (on or [platform]))
        ]
    for body in bodies:
        for inner in body.eqns:
            yield from _refusals(inner, platform, node)


def _obstacle(equation: JaxprEqn, platform: str) -> tuple[str, str] | None:
    name, lacking = equation.primitive.name, _NO_DTYPE[platform]
    if name in NO_RULE[platform]:
        return f"JAX has no {name} there", "Run this line outside the model, or on the CPU."
    atoms: list[Atom] = [*equation.invars, *equation.outvars]
    for dtype in (*lacking.get(None, ()), *lacking.get(name, ())):
        if any(getattr(x.aval, "dtype", None) == np.dtype(dtype) for x in atoms):
            what = f"{dtype} {name}" if dtype in lacking.get(name, ()) else dtype
            return f"XLA has no {what} there", "Use another dtype, or run the model on the CPU."
    return None


def _guarded(equation: JaxprEqn, messages: tuple[tuple[str, str], ...]) -> list[JaxprEqn]:
    """Operands pass through the guard, so that it is lowered first, and is dead if the op is."""

    def guard(source: Any, target: Var) -> JaxprEqn:
        return equation.replace(
            invars=[source],
            outvars=[target],
            primitive=_guard_p,
            params={"messages": messages},
            effects=frozenset(),
        )

    if not equation.invars:
        made = [Var(x.aval) for x in equation.outvars]
        return [equation.replace(outvars=made), *map(guard, made, equation.outvars)]
    passed: list[Any] = [Var(x.aval) for x in equation.invars]
    return [*map(guard, equation.invars, passed), equation.replace(invars=passed)]


def _lower(
    context: LoweringRuleContext, x: object, *, messages: tuple[tuple[str, str], ...]
) -> list[Any]:
    platforms = context.platforms or context.module_context.platforms
    for platform, message in messages:
        if platform in platforms:
            raise UnsupportedError(message)
    return [x]


_guard_p = Primitive("refimpl_refusal")
_guard_p.def_impl(lambda x, messages: x)
_guard_p.def_abstract_eval(lambda x, messages: x)
ad.deflinear2(_guard_p, lambda cotangent, x, messages: [cotangent])
batching.defvectorized(_guard_p)
mlir.register_lowering(_guard_p, _lower)
