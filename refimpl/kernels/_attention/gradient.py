"""Attention's derivatives, as three primitives: the function, its tangent, and that transposed.

A `custom_vjp` has no forward mode, and JAX can't reverse a loop with run-time bounds. So the
tangent is a primitive that is linear in the operands' changes, and whose transpose is the backward
pass. Second derivatives are those of the plain formula, so only they write out the scores.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from refimpl.kernels._attention import back_ends
from refimpl.kernels._attention.masks import Formula
from refimpl.kernels._attention.reference import Sequences, Settings, Softmax, reference
from refimpl.kernels._deferred import is_partitioned
from refimpl.kernels._matmul.reference import accumulator

# For some of "q", "k", "v" and "mask", an array of its shape.
Changes = dict[str, jax.Array]
# The forward pass's results. They follow from the operands, so no derivative passes through them.
Saved = tuple[jax.Array, Softmax]
# What stands for the tangent of an operand that has none.
_Constant = ad.Zero | Formula | None


def differentiable(x: Sequences, settings: Settings) -> jax.Array:
    return _bind(_forward_p, x, settings=settings)[0]


def _bind(primitive: Primitive, *args: object, **params: object) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(args)
    return primitive.bind(*leaves, tree=tree, **params)


def _primitive(name: str, run: Callable[..., object], shapes: Callable[..., Any]) -> Primitive:
    """One whose operands are the leaves of `tree`. `run` also learns whether one CPU runs it."""
    primitive = Primitive(f"refimpl_{name}")
    primitive.multiple_results = True

    def lower(on_cpu: bool, context: Any, *operands: object, tree: Any, **params: object) -> Any:
        def on_leaves(*leaves: jax.Array) -> list[jax.Array]:
            # Indices then have 32 bits, whatever mode the program is lowered in.
            with jax.enable_x64(leaves[0].dtype.itemsize == 8):
                on_one_cpu = on_cpu and not is_partitioned(context)
                return jax.tree.leaves(run(*tree.unflatten(leaves), on_cpu=on_one_cpu, **params))

        return mlir.lower_fun(on_leaves)(context, *operands)

    def batch(args: Sequence[jax.Array], axes: Sequence[int | None], **params: object) -> Any:
        """One example after another, so that each pays for its own live blocks alone."""

        def one(own: dict[int, jax.Array]) -> list[jax.Array]:
            return primitive.bind(*(own.get(i, x) for i, x in enumerate(args)), **params)

        moved = {i: jnp.moveaxis(args[i], at, 0) for i, at in enumerate(axes) if at is not None}
        results = lax.map(one, moved)
        return results, [0] * len(results)

    @partial(jax.jit, static_argnums=1)
    def eagerly(args: Sequence[jax.Array], params: Any) -> list[jax.Array]:
        return primitive.bind(*args, **dict(params))

    def impl(*args: jax.Array, **params: object) -> list[jax.Array]:
        with jax.disable_jit(False):
            return eagerly(args, tuple(params.items()))

    primitive.def_impl(impl)
    primitive.def_abstract_eval(
        lambda *avals, tree, **params: shapes(*tree.unflatten(avals), **params)
    )
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, partial(lower, False))
    mlir.register_lowering(primitive, partial(lower, True), platform="cpu")
    return primitive


def _forward_shapes(x: Sequences, *_: object, settings: Settings) -> list[Any]:
    q: Any = x.q
    column = q.update(shape=(*q.shape[:3], 1), dtype=accumulator(q.dtype), weak_type=False)
    return [column.update(shape=(*q.shape[:3], x.v.shape[3]), dtype=q.dtype), column, column]


def _backward_shapes(x: Sequences, *_: object, settings: Settings, names: Sequence[str]) -> Any:
    return [getattr(x, name) for name in names]


_forward_p = _primitive("attention", back_ends.forward, _forward_shapes)
_tangent_p = _primitive(
    "attention_tangent", back_ends.tangent, lambda x, *_, **params: _forward_shapes(x, **params)[:1]
)
_backward_p = _primitive("attention_backward", back_ends.backward, _backward_shapes)


def _forward_jvp(primals: Any, tangents: Any, *, tree: Any, settings: Settings) -> Any:
    (x,), (given,) = tree.unflatten(primals), tree.unflatten(tangents)
    changes = {n: d for n, d in given._asdict().items() if not isinstance(d, _Constant)}
    changes = {name: d for name, d in changes.items() if d.dtype != jax.dtypes.float0}
    out, *softmax = _bind(_forward_p, x, settings=settings)
    zeros = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in (out, *softmax)]
    if not changes:
        return [out, *softmax], zeros
    (d_out,) = _bind(_tangent_p, x, (out, Softmax(*softmax)), changes, settings=settings)
    return [out, *softmax], [d_out, *zeros[1:]]


def _tangent_transposed(d_out: Any, *leaves: Any, tree: Any, settings: Settings) -> list[Any]:
    x, saved, changes = tree.unflatten(leaves)
    names = tuple(name for name in sorted(changes) if ad.is_undefined_primal(changes[name]))
    found = {}
    if not isinstance(d_out[0], ad.Zero):
        gradients = _bind(_backward_p, x, saved, d_out[0], settings=settings, names=names)
        found = dict(zip(names, gradients, strict=True))
    return [*[None] * (len(leaves) - len(changes)), *map(found.get, sorted(changes))]


def _backward_transposed(
    given: Any, *leaves: Any, tree: Any, settings: Settings, names: Sequence[str]
) -> list[Any]:
    x, saved, _ = tree.unflatten(leaves)
    changes = dict(zip(names, map(ad.instantiate_zeros, given), strict=True))
    return [*[None] * (len(leaves) - 1), *_bind(_tangent_p, x, saved, changes, settings=settings)]


def _plain_tangent(x: Sequences, _: Saved, changes: Changes, settings: Settings) -> list[jax.Array]:
    at = {name: getattr(x, name) for name in changes}
    return [jax.jvp(lambda at: reference(x._replace(**at), settings), (at,), (changes,))[1]]


def _plain_backward(
    x: Sequences, _: Saved, d_out: jax.Array, settings: Settings, names: Sequence[str]
) -> list[jax.Array]:
    at = {name: getattr(x, name) for name in names}
    (gradients,) = jax.vjp(lambda at: reference(x._replace(**at), settings), at)[1](d_out)
    return [gradients[name] for name in names]


def _jvp_of(
    plain: Callable[..., Any], primals: Any, tangents: Any, tree: Any, **params: Any
) -> Any:
    moving = {i: d for i, d in enumerate(tangents) if not isinstance(d, ad.Zero)}

    def function(at: dict[int, jax.Array]) -> list[jax.Array]:
        return plain(*tree.unflatten([at.get(i, x) for i, x in enumerate(primals)]), **params)

    return jax.jvp(function, ({i: primals[i] for i in moving},), (moving,))


ad.primitive_jvps[_forward_p] = _forward_jvp
ad.primitive_jvps[_tangent_p] = partial(_jvp_of, _plain_tangent)
ad.primitive_jvps[_backward_p] = partial(_jvp_of, _plain_backward)
ad.primitive_transposes[_tangent_p] = _tangent_transposed
ad.primitive_transposes[_backward_p] = _backward_transposed
