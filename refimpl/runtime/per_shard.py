"""A JAX primitive that runs a function on each shard, and is a `shard_map` only once lowered.

JAX refuses a `shard_map` under a `vmap` whose `spmd_axis_name` is one of its axes, and a traced
function can't tell whether it will be mapped so. This primitive transforms the function instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, PartitionSpec

from refimpl.lowerings.dtypes import is_inexact
from refimpl.padded import replaced

# For each operand, the dimension along which it is cut into parts, unless every shard has it all.
Cuts = Sequence[int | None]


class MeshAxes(NamedTuple):
    mesh: Mesh
    axes: tuple[str, ...]


_per_shard_p = Primitive("refimpl_per_shard")
_per_shard_p.multiple_results = True


def per_shard(
    function: Callable[..., object], over: MeshAxes, cuts: Cuts, *operands: object
) -> Any:
    """Each result has a row for each shard. An operand may be a tree of arrays."""
    arrays, tree = jax.tree.flatten(operands)
    cuts = [dim for dim, x in zip(cuts, operands, strict=True) for _ in jax.tree.leaves(x)]
    inner: list[Any] = []

    def trace(*own: object) -> object:
        flat = jax.make_jaxpr(lambda *x: function(*jax.tree.unflatten(tree, x)), return_shape=True)
        inner.extend(flat(*own))
        return [jnp.zeros(x.shape, x.dtype) for x in inner[0].out_avals]

    types = tuple(jax.make_jaxpr(partial(_mapped, trace, over, cuts))(*arrays).out_avals)
    traced, results = inner
    jaxpr = traced.jaxpr.replace(
        constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars]
    )
    cuts = (*[None] * len(traced.consts), *cuts)
    found = _per_shard_p.bind(
        *traced.consts, *arrays, jaxpr=jaxpr, over=over, cuts=cuts, types=types
    )
    return jax.tree.unflatten(jax.tree.structure(results), found)


def end_to_end(parts: jax.Array, dim: int) -> jax.Array:
    count, *shape = parts.shape
    return jnp.moveaxis(parts, 0, dim).reshape(replaced(shape, dim, count * shape[dim]))


def _mapped(function: Callable[..., Any], over: MeshAxes, cuts: Cuts, *operands: Any) -> object:
    specs = (() if dim is None else (*[None] * dim, over.axes) for dim in cuts)
    # No result is replicated, so there is nothing to check, and Pallas refuses the check.
    return jax.shard_map(
        lambda *own: [jnp.asarray(x)[None] for x in function(*own)],
        mesh=over.mesh,
        in_specs=tuple(PartitionSpec(*spec) for spec in specs),
        out_specs=PartitionSpec(over.axes),
        axis_names=set(over.axes),
        check_vma=False,
    )(*operands)


def _evaluated(
    jaxpr: Jaxpr, operands: Sequence[object], changed: dict[int, jax.Array]
) -> list[jax.Array]:
    return jax.core.eval_jaxpr(jaxpr, [], *(changed.get(i, x) for i, x in enumerate(operands)))


def _run(
    *operands: object, jaxpr: Jaxpr, over: MeshAxes, cuts: Cuts, types: Sequence[type]
) -> object:
    return _mapped(partial(jax.core.eval_jaxpr, jaxpr, []), over, cuts, *operands)


def _jvp(
    primals: Any, tangents: Any, jaxpr: Jaxpr, over: MeshAxes, cuts: Cuts, types: Any
) -> object:
    given = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    moved = [i for i, x in enumerate(types) if is_inexact(x.dtype)]
    found: list[Any] = []

    def forward(*own: object) -> Any:
        def results(varied: dict[int, jax.Array]) -> Any:
            every = _evaluated(jaxpr, own, varied)
            return {i: every[i] for i in moved}, every

        _, linear, every = jax.linearize(results, {i: own[i] for i in given}, has_aux=True)
        residuals, tree = jax.tree.flatten(linear)
        # An operand is read again, or each shard would save a copy of every weight.
        places = {id(x): i for i, x in enumerate(own)}
        saved = {places.setdefault(id(x), len(own) + i): x for i, x in enumerate(residuals)}
        found.extend((tree, [places[id(x)] for x in residuals]))
        return every, {i: x for i, x in saved.items() if i >= len(own)}

    results, saved = per_shard(forward, over, cuts, *primals)
    tree, places = found

    def tangent(saved: dict[int, jax.Array], *own: Any) -> object:
        residuals = (saved[i][0] if i in saved else own[i][0] for i in places)
        return jax.tree.unflatten(tree, residuals)({i: own[i][1] for i in given})

    pairs = ((x if i in places else None, given.get(i)) for i, x in enumerate(primals))
    changes = per_shard(tangent, over, (0, *cuts), saved, *pairs)
    return results, [changes.get(i, ad.Zero(x.to_tangent_aval())) for i, x in enumerate(types)]


def _transpose(
    cotangents: Any,
    *operands: object,
    jaxpr: Jaxpr,
    over: MeshAxes,
    cuts: Cuts,
    types: Sequence[type],
) -> list[object]:
    # An unused result is left out: zero times its infinite slope would be NaN.
    used = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    linear = {i: jaxpr.invars[i].aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def transposed(used: dict[int, jax.Array], *own: object) -> object:
        def results(varied: dict[int, jax.Array]) -> dict[int, Any]:
            every = _evaluated(jaxpr, own, varied)
            return {i: every[i] for i in used}

        return jax.linear_transpose(results, linear)({i: x[0] for i, x in used.items()})[0]

    known = (None if i in linear else x for i, x in enumerate(operands))
    found = per_shard(transposed, over, (0, *cuts), used, *known)
    return [
        None if i not in found else found[i].sum(0) if dim is None else end_to_end(found[i], dim)
        for i, dim in enumerate(cuts)
    ]


def _batch(
    operands: Any,
    axes: Sequence[int | None],
    jaxpr: Jaxpr,
    over: MeshAxes,
    cuts: Cuts,
    types: Sequence[type],
) -> object:
    cuts = [
        dim if dim is None or axis is None else dim + (axis <= dim)
        for dim, axis in zip(cuts, axes, strict=True)
    ]
    function = jax.vmap(partial(jax.core.eval_jaxpr, jaxpr, []), tuple(axes))
    return per_shard(function, over, cuts, *operands), [1] * len(types)


_per_shard_p.def_impl(_run)
_per_shard_p.def_abstract_eval(lambda *operands, types, **params: types)
ad.primitive_jvps[_per_shard_p] = _jvp
ad.primitive_transposes[_per_shard_p] = _transpose
batching.primitive_batchers[_per_shard_p] = _batch
mlir.register_lowering(_per_shard_p, mlir.lower_fun(_run))
