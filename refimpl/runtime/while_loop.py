"""A while loop with a reverse derivative, which JAX's own lacks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from refimpl.lowerings.dtypes import is_inexact
from refimpl.runtime import narrowing

# The backward pass keeps this many states, and recomputes those in between.
_SNAPSHOTS = 16
_NO_STEPS = np.int32(0)


def closed(
    function: Callable[..., object], *examples: object
) -> tuple[Callable[..., Any], object, object]:
    """Traces `function` once: gives `run(captured, *args)`, `captured` and the results' shapes."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)

    def run(captured: list[jax.Array], *args: object) -> Any:
        results = narrowing.evaluate(ClosedJaxpr(jaxpr.jaxpr, captured), *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run, [jnp.asarray(value) for value in jaxpr.consts], shapes


def staged(function: Callable[..., object], *examples: object) -> tuple[Callable[..., Any], Any]:
    """`function` and its results' shapes. Its Python, which records checks, runs just once."""
    run, captured, shapes = closed(function, *examples)
    return lambda *args: run(captured, *args), shapes


def differentiable_while(step: Callable[[Any], Any], go_on: jax.Array, state: Any) -> Any:
    """Repeats `go_on, state = step(state)` while `go_on` holds.

    Each loop in its derivative is such a loop again, so that has a derivative too.
    """
    run, captured, _ = closed(step, state)

    @jax.custom_vjp
    def loop(captured: list[jax.Array], go_on: jax.Array, state: Any) -> tuple[Any, Any]:
        def counted(loop: Any) -> Any:
            _, state, steps = loop
            return *run(captured, state), steps + 1

        return lax.while_loop(lambda loop: loop[0], counted, (go_on, state, _NO_STEPS))[1:]

    def forward(captured: list[jax.Array], go_on: jax.Array, state: object) -> tuple[Any, Any]:
        last, steps = loop(captured, go_on, state)
        return (last, steps), (captured, state, steps)

    def backward(residuals: Any, cotangents: Any) -> Any:
        captured, first, steps = residuals
        stride = (steps + _SNAPSHOTS - 1) // _SNAPSHOTS

        def advanced(state: Any, count: jax.Array) -> Any:
            return _repeated(count, lambda _, state: run(captured, state)[1], state)

        def snapshot(slot: jax.Array, pair: Any) -> tuple[object, object]:
            state = advanced(pair[0], stride)
            return state, jax.tree.map(lambda kept, x: kept.at[slot + 1].set(x), pair[1], state)

        slots = jax.tree.map(lambda x: lax.broadcast(x, [_SNAPSHOTS]), first)
        _, snapshots = _repeated((steps - 1) // jnp.maximum(stride, 1), snapshot, (first, slots))

        def step_back(done: jax.Array, gradients: Any) -> Any:
            slot, since = jnp.divmod(steps - 1 - done, jnp.maximum(stride, 1))
            before = advanced(jax.tree.map(lambda x: x[slot], snapshots), since)
            _, pull = jax.vjp(lambda *args: _floats(run(*args)[1]), captured, before)
            of_captured, of_state = map(_floats, pull(gradients[1]))
            return jax.tree.map(jnp.add, gradients[0], of_captured), of_state

        zeros = jax.tree.map(jnp.zeros_like, _floats(captured))
        of_captured, of_state = _repeated(steps, step_back, (zeros, _floats(cotangents[0])))
        return of_captured, None, of_state

    loop.defvjp(forward, backward)
    return loop(captured, go_on, state)[0]


def _repeated(count: jax.Array, step: Callable[[jax.Array, object], object], state: Any) -> Any:
    """`lax.fori_loop` from 0."""

    def counted(loop: Any) -> Any:
        done, state = loop
        return done + 1 < count, (done + 1, step(done, state))

    return differentiable_while(counted, count > 0, (jnp.zeros_like(count), state))[1]


def _floats(tree: object) -> Any:
    """`tree` with None for each leaf that has no derivative."""
    return jax.tree.map(lambda x: x if is_inexact(x.dtype) else None, tree)
