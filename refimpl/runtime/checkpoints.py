"""Makes the backward pass compute a checkpointed block again, from the block's operands alone.

A block can't be walked under `jax.checkpoint`, as the sizes and the checks that it finds outlive
it. So the walk names the block's equations, and a pass over the jaxpr wraps them.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from refimpl.runtime.jaxprs import variables

BlockIds = tuple[int, ...]

_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "cond": "branches", "shard_map": "jaxpr"}


class _Scope(str):
    blocks: BlockIds


def inside(blocks: BlockIds) -> AbstractContextManager[None]:
    """The equations that are made meanwhile belong to these nested blocks."""
    if not blocks:
        return nullcontext()
    scope = _Scope("checkpointed")
    scope.blocks = blocks
    return jax.named_scope(scope)


def is_checkpoint(equation: JaxprEqn) -> bool:
    return equation.primitive is _example().primitive


def with_checkpoints(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, with one `jax.checkpoint` for each run of a block's equations."""

    # Calls of a repeated layer go on sharing their function.
    @cache
    def rewritten(body: Any, depth: int) -> Any:
        if isinstance(body, tuple):
            return tuple(rewritten(each, depth) for each in body)
        inner = body if isinstance(body, Jaxpr) else body.jaxpr
        equations = list(wrapped(inner, depth))
        if equations == list(inner.eqns):
            return body
        inner = inner.replace(eqns=equations)
        return inner if isinstance(body, Jaxpr) else ClosedJaxpr(inner, body.consts)

    def wrapped(jaxpr: Jaxpr, depth: int) -> Iterator[JaxprEqn]:
        last_reader = {x: i for i, each in enumerate(jaxpr.eqns) for x in variables(each.invars)}
        last_reader |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
        end = 0
        for block, run in groupby(_owners(jaxpr.eqns, depth)):
            start, end = end, end + len(list(run))
            equations = jaxpr.eqns[start:end]
            if block is None:
                yield from (opened(each, depth) for each in equations)
                continue
            made = dict.fromkeys(x for each in equations for x in each.outvars)
            read = dict.fromkeys(x for each in equations for x in variables(each.invars))
            body = Jaxpr(
                [],
                [x for x in read if x not in made],
                [x for x in made if last_reader.get(x, 0) >= end],
                equations,
                frozenset().union(*(each.effects for each in equations)),
                jaxpr.debug_info.with_unknown_names(),
            )
            yield _checkpoint(rewritten(body, depth + 1))

    def opened(equation: JaxprEqn, depth: int) -> JaxprEqn:
        key = _key_of_bodies(equation)
        if (
            key is None
            or (bodies := rewritten(equation.params[key], depth)) == equation.params[key]
        ):
            return equation
        return equation.replace(params=equation.params | {key: bodies})

    return rewritten(jaxpr, 0)


def _key_of_bodies(equation: JaxprEqn) -> str | None:
    """Other loops compute each step again anyway, but one bucket may hold a whole model."""
    if equation.primitive.name == "refimpl_tile_sum":
        return "jaxprs" if set(equation.params["used"].most) == {1} else None
    return _BODIES.get(equation.primitive.name)


def _owners(equations: Sequence[JaxprEqn], depth: int) -> list[int | None]:
    """Each equation's block at `depth`. One that has none joins a block that surrounds it."""
    owners: list[int | None] = []
    previous = None
    for place, equation in enumerate(equations):
        names = (entry.name for entry in reversed(equation.source_info.name_stack.stack))
        blocks = next((x.blocks for x in names if isinstance(x, _Scope)), ())
        owners.append(blocks[depth] if len(blocks) > depth else None)
        if owners[-1] is not None:
            if previous is not None and owners[previous] == owners[-1]:
                owners[previous:] = owners[-1:] * (place + 1 - previous)
            previous = place
    return owners


def _checkpoint(body: Jaxpr) -> JaxprEqn:
    results: list[Any] = list(body.outvars)
    return _example().replace(
        invars=list(body.invars),
        outvars=results,
        params=_example().params | {"jaxpr": body},
        effects=body.effects,
        ctx=body.eqns[0].ctx,
    )


@cache
def _example() -> JaxprEqn:
    """JAX exports neither the primitive nor its parameters."""
    (equation,) = jax.make_jaxpr(jax.checkpoint(jax.lax.neg))(np.float32(0)).eqns
    return equation.replace(source_info=source_info_util.new_source_info())
