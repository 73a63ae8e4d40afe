"""A JAX primitive for `initial + step(0) + ... + step(count - 1)`, with a run-time count.

JAX can't reverse a loop whose length is a run-time value. But the derivative of a sum of steps is
the sum of their derivatives, so this primitive's tangent and transpose are the primitive again.
They recompute each step, and so need to save nothing for the backward pass but the operands.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from refimpl.kernels._dispatch import vary_together
from refimpl.kernels._half import is_half
from refimpl.lowerings.dtypes import computation_dtype, is_complex, is_inexact
from refimpl.runtime.channels_last import with_images_in_place
from refimpl.runtime.jaxprs import Atom
from refimpl.runtime.layer_calls import with_layers_inline
from refimpl.runtime.layer_loops import with_layers_in_loops
from refimpl.runtime.tile_sum.in_place import add_results, only_places
from refimpl.runtime.tile_sum.residuals import around_products, products, reading
from refimpl.runtime.tile_sum.scaling import scaled

Step = Callable[[jax.Array], Sequence[jax.Array]]
# A step's jaxpr takes what it captured and then its number. Beside it: where those operands are.
Body = tuple[Jaxpr, tuple[int, ...]]


class StepPlan(NamedTuple):
    """Only the steps numbered in `on_tpu` may run on a TPU, and those in `elsewhere` elsewhere.

    `most` bounds each step's count. Those in `saving` save their products for a derivative.
    With `is_checkpointed`, the forward pass keeps nothing for one.
    """

    elsewhere: tuple[int, ...]
    on_tpu: tuple[int, ...]
    most: tuple[int, ...] = ()
    saving: tuple[int, ...] = ()
    is_checkpointed: bool = False


_tile_sum_p = Primitive("refimpl_tile_sum")
_tile_sum_p.multiple_results = True


def tile_sum(
    steps: Sequence[Step],
    counts: jax.Array,
    initial: Sequence[jax.Array],
    relayed: Sequence[jax.Array] = (),
    used: StepPlan | None = None,
) -> list[jax.Array]:
    counts, initial = vary_together((counts, list(initial)))
    traced, every = [jax.make_jaxpr(step)(counts[0]) for step in steps], tuple(range(len(steps)))
    return sum_traced(traced, counts, initial, relayed, used or StepPlan(every, every))


def sum_traced(
    steps: Sequence[ClosedJaxpr],
    counts: jax.Array,
    initial: Sequence[jax.Array],
    relayed: Sequence[jax.Array],
    used: StepPlan,
) -> list[jax.Array]:
    """Runs each step its count of times. Gives the totals, and then `relayed`, unchanged.

    A step's results beyond the totals are ignored.
    If later code reads a relayed array and not the original, their gradients share one buffer.
    """
    counts, initial = vary_together((counts, list(initial)))
    captured = list(relayed)
    places = {id(array): place for place, array in enumerate(captured)}
    bodies = []
    for traced in steps:
        for array in traced.consts:
            if places.setdefault(id(array), len(captured)) == len(captured):
                captured.append(array)
        jaxpr = traced.jaxpr.replace(outvars=traced.jaxpr.outvars[: len(initial)])
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        bodies.append((jaxpr, tuple(places[id(array)] for array in traced.consts)))
    captured = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in captured]
    return _tile_sum_p.bind(
        counts,
        *initial,
        *captured,
        jaxprs=tuple(jaxpr for jaxpr, _ in bodies),
        reads=tuple(reads for _, reads in bodies),
        relays=len(relayed),
        used=used,
    )


def _parts(
    operands: Sequence[Any], jaxprs: Sequence[Jaxpr], reads: Sequence[tuple[int, ...]], **_: object
) -> tuple[Any, list[Any], list[Any], list[Body]]:
    """The counts, the initial totals, the captured arrays and the bodies."""
    counts, *rest = operands
    totals = len(jaxprs[0].outvars)
    return counts, rest[:totals], rest[totals:], list(zip(jaxprs, reads, strict=True))


def _results(
    body: Body, captured: Sequence[jax.Array], changed: dict[int, jax.Array], number: jax.Array
) -> Any:
    jaxpr, reads = body
    return jax.core.eval_jaxpr(jaxpr, [], *(changed.get(i, captured[i]) for i in reads), number)


def _run(
    *operands: Any, relays: int, platform: str | None = None, **params: Any
) -> list[jax.Array]:
    counts, initial, captured, bodies = _parts(operands, **params)
    first, _ = bodies[0]

    def widened(total: jax.Array, result: object) -> jax.Array:
        """A weight's gradient would lose a half-precision rounding's worth with every tile."""
        is_wide = computation_dtype(total.dtype) == total.dtype
        return total if is_wide or only_places(first, result) else total.astype(jnp.float32)

    totals = list(map(widened, initial, first.outvars))
    used = params["used"]
    for size in used.on_tpu if (platform or jax.default_backend()) == "tpu" else used.elsewhere:
        count, (jaxpr, reads) = counts[size], bodies[size]
        body = ClosedJaxpr(jaxpr, [])
        if platform == "cpu":
            body = with_images_in_place(with_layers_in_loops(jaxpr))

        def step(state: Any, body: ClosedJaxpr = body, reads: Sequence[int] = reads) -> Any:
            number, totals = state
            return number + 1, add_results(body, [*(captured[i] for i in reads), number], totals)

        def goes_on(state: Any, count: jax.Array = count) -> jax.Array:
            return state[0] < count

        # What XLA hoists out of a loop runs even if the loop doesn't.
        is_optional = used.most[size : size + 1] == (1,)
        with (
            set_xla_metadata(_xla_disable_loop_instr_hoisting="true")
            if is_optional
            else nullcontext()
        ):
            _, totals = lax.while_loop(goes_on, step, (count * 0, totals))
    narrowed = [total.astype(old.dtype) for total, old in zip(totals, initial, strict=True)]
    return [*narrowed, *captured[:relays]]


def _shapes(*operands: ShapedArray, relays: int, **params: Any) -> list[ShapedArray]:
    _, initial, captured, _ = _parts(operands, **params)
    return [*initial, *captured[:relays]]


def _moving_results(body: Body, moving: Sequence[int]) -> set[int]:
    """Which results may change smoothly with the captured arrays at the places `moving`."""
    jaxpr: Any = body[0]
    reads = body[1]
    reached = {x for x, place in zip(jaxpr.invars, reads, strict=False) if place in moving}

    def is_reached(atom: Atom) -> bool:
        return not isinstance(atom, Literal) and atom in reached

    for equation in jaxpr.eqns:
        if equation.primitive.name != "stop_gradient" and any(map(is_reached, equation.invars)):
            reached.update(x for x in equation.outvars if is_inexact(x.aval.dtype))
    return {place for place, result in enumerate(jaxpr.outvars) if is_reached(result)}


def _has_half(jaxpr: Jaxpr) -> bool:
    variables: list[Any] = [*jaxpr.invars, *(x for each in jaxpr.eqns for x in each.outvars)]
    inner = (each for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
    return any(is_half(x.aval.dtype) for x in variables) or any(map(_has_half, inner))


def _may_hold(gradients: Sequence[jax.Array], bodies: Sequence[Body], used: StepPlan) -> bool:
    """With few rows, the weights' gradients are larger than all that eager saves."""
    counted = zip(bodies, used.most, strict=False)
    saved = max((around_products(jaxpr) * most for (jaxpr, _), most in counted), default=0)
    return not saved or sum(x.size for x in gradients) <= 1.2 * saved


def _zeros(like: Any) -> jax.Array:
    return ad.zeros_like_aval(like.aval if ad.is_undefined_primal(like) else jax.typeof(like))


def _stacked(aval: Any, count: int) -> ShapedArray:
    return jax.make_jaxpr(lambda x: lax.broadcast(x, [count]))(aval).out_avals[0]


def _run_and_save(
    counts: jax.Array,
    initial: list[jax.Array],
    captured: list[jax.Array],
    bodies: list[Body],
    used: StepPlan,
) -> tuple[list[jax.Array], list[Body]]:
    """The totals, and bodies that read what was saved, which is appended to `captured`."""
    kept = [
        products(jaxpr) if size in used.saving else [] for size, (jaxpr, _) in enumerate(bodies)
    ]
    slots = [
        (size, _stacked(x.aval, used.most[size]))
        for size, variables in enumerate(kept)
        for x in variables
    ]

    def step(size: int, number: jax.Array) -> list[jax.Array]:
        jaxpr, reads = bodies[size]
        extended = jaxpr.replace(outvars=[*jaxpr.outvars, *kept[size]])
        results = _results((extended, reads), captured, {}, number)
        own = iter(results[len(initial) :])
        saved = [ad.zeros_like_aval(aval) for _, aval in slots]
        for i, (owner, _) in enumerate(slots):
            if owner == size:
                saved[i] = lax.dynamic_update_index_in_dim(
                    saved[i], next(own), number, 0, allow_negative_indices=False
                )
        return [*results[: len(initial)], *saved]

    steps = [partial(step, size) for size in range(len(bodies))]
    empty = [ad.zeros_like_aval(aval) for _, aval in slots]
    found = tile_sum(steps, counts, [*initial, *empty], used=used._replace(saving=()))
    rest, reading_bodies = iter(found[len(initial) :]), []
    for (jaxpr, reads), variables in zip(bodies, kept, strict=True):
        saved = [next(rest) for _ in variables]
        places = range(len(captured), len(captured) + len(saved))
        captured += saved
        reading_bodies.append((reading(jaxpr, variables, saved), (*places, *reads)))
    return found[: len(initial)], reading_bodies


def _jvp(primals: Any, tangents: Any, relays: int, **params: Any) -> tuple[object, object]:
    counts, initial, captured, bodies = _parts(primals, **params)
    if params["used"].saving or set(params["used"].most) != {1}:
        # Tiles save their products, and add up half-precision gradients before they are rounded.
        bodies = [(with_layers_inline(jaxpr), reads) for jaxpr, reads in bodies]
    _, changes, of_captured, _ = _parts(tangents, **params)
    given = {i: x for i, x in enumerate(of_captured) if not isinstance(x, ad.Zero)}
    moved = sorted(set().union(*(_moving_results(body, list(given)) for body in bodies)))
    at = {i: captured[i] for i in given}
    relayed, used = of_captured[:relays], params["used"]._replace(saving=())

    def value_and_gradient(body: Body, number: jax.Array) -> list[jax.Array]:
        def loss(varied: dict[int, jax.Array]) -> Any:
            results = _results(body, captured, varied, number)
            return results[moved[0]].reshape(()), results

        gradients, results = jax.grad(loss, has_aux=True)(at)
        return [*results, *(gradients[i] for i in given)]

    def tangent(body: Body, number: jax.Array) -> list[jax.Array]:
        def results(varied: dict[int, jax.Array]) -> list[jax.Array]:
            every = _results(body, captured, varied, number)
            return [every[i] for i in moved]

        return jax.jvp(results, (at,), (given,))[1]

    involved = [*(initial[i] for i in moved), *at.values()]
    is_loss = len(moved) == 1 and involved[0].size == 1 and not used.is_checkpointed
    is_loss = is_loss and not any(is_complex(x.dtype) for x in involved)
    is_loss = is_loss and not any(_has_half(jaxpr) for jaxpr, _ in bodies)
    if is_loss and _may_hold(list(at.values()), bodies, used):
        # The backward pass can only scale a loss's gradient, so one pass finds value and gradient.
        # In half precision the scale must come first, or the gradient overflows or vanishes.
        steps = [partial(value_and_gradient, body) for body in bodies]
        found = tile_sum(steps, counts, [*initial, *map(_zeros, at.values())], used=used)
        totals, gradients, loss = found[: len(initial)], found[len(initial) :], involved[0]
        change = sum(
            scaled(gradient, direction).sum().astype(loss.dtype)
            for gradient, direction in zip(gradients, given.values(), strict=True)
        )
        changes[moved[0]] = ad.add_tangents(changes[moved[0]], jnp.reshape(change, loss.shape))
        return [*totals, *captured[:relays]], [*changes, *relayed]

    totals, bodies = _run_and_save(counts, initial, captured, bodies, params["used"])
    if moved:
        passed = [i for i in range(relays) if i in given]
        before = [ad.instantiate_zeros(changes[i]) for i in moved]
        steps = [partial(tangent, body) for body in bodies]
        after = iter(tile_sum(steps, counts, before, [given[i] for i in passed], used))
        for results, places in ((changes, moved), (relayed, passed)):
            for place in places:
                results[place] = next(after)
    return [*totals, *captured[:relays]], [*changes, *relayed]


def _transpose(cotangents: Any, *operands: object, relays: int, **params: Any) -> list[object]:
    counts, initial, captured, bodies = _parts(operands, **params)
    of_totals, of_relayed = cotangents[: len(initial)], cotangents[len(initial) :]
    # An unused result is left out: zero times its infinite slope would be NaN.
    used = {i: x for i, x in enumerate(of_totals) if not isinstance(x, ad.Zero)}
    linear = {i: _zeros(x) for i, x in enumerate(captured) if ad.is_undefined_primal(x)}

    def transposed(body: Body, number: jax.Array) -> list[jax.Array]:
        def results(varied: dict[int, jax.Array]) -> dict[int, jax.Array]:
            every = _results(body, captured, varied, number)
            return {i: every[i] for i in used}

        (gradients,) = jax.linear_transpose(results, linear)(used)
        return [gradients[i] for i in linear]

    gradients = [ad.instantiate_zeros(of_relayed[i]) if i < relays else linear[i] for i in linear]
    if used and linear:
        steps = [partial(transposed, body) for body in bodies]
        gradients = tile_sum(steps, counts, gradients, used=params["used"])
    of_captured = dict(zip(linear, gradients, strict=True))
    of_initial = [
        cotangent if ad.is_undefined_primal(x) else None
        for x, cotangent in zip(initial, of_totals, strict=True)
    ]
    return [None, *of_initial, *map(of_captured.get, range(len(captured)))]


def _batch(
    operands: Any, axes: Sequence[int | None], relays: int, **params: Any
) -> tuple[object, object]:
    """One example after another, so that each pays for its own live tiles alone."""
    totals = len(params["jaxprs"][0].outvars)
    batched = {
        i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def one(example: dict[int, jax.Array]) -> list[jax.Array]:
        chosen = (example.get(i, shared) for i, shared in enumerate(operands))
        return _tile_sum_p.bind(*chosen, relays=0, **params)

    relayed = slice(1 + totals, 1 + totals + relays)
    return [*lax.map(one, batched), *operands[relayed]], [*[0] * totals, *axes[relayed]]


_tile_sum_p.def_impl(_run)
_tile_sum_p.def_abstract_eval(_shapes)
ad.primitive_jvps[_tile_sum_p] = _jvp
ad.primitive_transposes[_tile_sum_p] = _transpose
batching.primitive_batchers[_tile_sum_p] = _batch
for _platform in (None, "cpu", "tpu"):
    _rule = mlir.lower_fun(partial(_run, platform=_platform or "another"))
    mlir.register_lowering(_tile_sum_p, _rule, platform=_platform)
