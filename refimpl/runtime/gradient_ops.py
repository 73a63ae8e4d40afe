"""Runs the nodes that take a derivative, and those that hold a backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from torch.fx import GraphModule, Node

from refimpl.errors import RefimplError
from refimpl.padded import Padded, expect_padded, filled, resized
from refimpl.runtime import backward_status, narrowing
from refimpl.runtime.derivatives import Tap, mark, request
from refimpl.runtime.frame import GRAPH_OPS, Frame
from refimpl.tracing.origin import as_traced
from refimpl.tracing.recording.backward_op import BackwardOperands, custom_backward
from refimpl.tracing.recording.derivative_ops import derivatives, tap, tracked

Arrays = list[jax.Array]


def _tracked(frame: Frame, node: Node, x: Padded) -> jax.Array:
    source = as_traced(node)
    return mark(x.data, source) if any(x.target is derivatives for x in source.users) else x.data


def _tap(frame: Frame, node: Node, x: Padded, *_: object) -> jax.Array:
    return mark(x.data, Tap(as_traced(node)))


def _derivatives(
    frame: Frame,
    node: Node,
    outputs: Sequence[Padded],
    sources: Sequence[Padded],
    directions: Sequence[Padded],
    forward: bool,
    batch: int,
    create_graph: bool,
) -> Arrays:
    tags: Any = as_traced(node).args[1]
    *found, encoded = request(
        [x.data for x in outputs],
        [
            (Tap(tag) if tag.target is tap else tag, x.data)
            for tag, x in zip(tags, sources, strict=True)
        ],
        [filled(x, 0).data for x in directions],
        _status_carrier(frame),
        forward=forward,
        batch=batch,
        create_graph=create_graph,
    )
    if frame.walk.backward_may_fail:
        frame.checks.include(backward_status.decode(encoded))
    return found


def _status_carrier(frame: Frame) -> jax.Array:
    return (
        backward_status.carrier()
        if frame.walk.status_carrier is None
        else frame.walk.status_carrier
    )


def _custom_backward(frame: Frame, node: Node, body: GraphModule, *arguments: Any) -> Arrays:
    values, inputs, saved = BackwardOperands.of(body, *arguments)
    key, buffers, checks = frame.draw_key(), [x.data for x in values], len(frame.walk.checks)
    outer = frame
    if "body" in node.meta:
        # The node is in a loop, which has made the plan.
        outer = Frame(replace(frame.walk, planned=lambda *_: node.meta["body"]), key, frame.sizes)

    def walk(gradients: Arrays, results: Arrays) -> tuple[Arrays, jax.Array]:
        pairs = zip([*gradients, *results], [*values, *values], strict=True)
        operands = [*(Padded(data, x.sizes) for data, x in pairs), *saved]
        found, status = outer.run_inner(body, operands, key)
        buffers = (expect_padded(gradient).data for gradient in found)
        return [resized(g, x.shape) for g, x in zip(buffers, inputs, strict=True)], status

    run, captured = _staged(walk, buffers)
    may_fail = len(frame.walk.checks) > checks
    frame.walk.backward_may_fail |= may_fail

    def forward(*operands: Any) -> tuple[Arrays, Arrays]:
        # Through the rule again, since a second derivative differentiates these results too.
        results = identity(*operands)
        return results, run.residuals(operands[2], results)

    def backward(residuals: Arrays, gradients: Arrays) -> tuple[Arrays | jax.Array | None, ...]:
        *found, status = run(residuals, gradients)
        if not may_fail:
            return None, found, None, None
        # Under `jax.grad` nothing reads the status carrier's gradient.
        return (
            None,
            [jnp.where(status[0] == 0, x, jnp.nan) for x in found],
            None,
            backward_status.encode(status),
        )

    identity = jax.custom_vjp(lambda values, inputs, captured, bell: values)
    identity.defvjp(forward, backward)
    return identity(
        buffers, [x.data for x in inputs], captured, _status_carrier(frame) if may_fail else None
    )


class _Staged:
    """A backward pass as a jaxpr, which saves only what it reads. It may be just an error."""

    def __init__(self, program: ClosedJaxpr | RefimplError, reads: Sequence[bool] = ()) -> None:
        self._program, self._reads = program, reads

    def residuals(self, captured: Arrays, results: Arrays) -> Arrays:
        return [
            *captured,
            *(x for x, is_read in zip(results, self._reads, strict=False) if is_read),
        ]

    def __call__(self, residuals: Arrays, gradients: Arrays) -> Arrays:
        if isinstance(self._program, RefimplError):
            raise self._program
        return narrowing.evaluate(self._program, *residuals, *gradients)


def _staged(walk: Callable[[Arrays, Arrays], object], buffers: Arrays) -> tuple[_Staged, Arrays]:
    """It is walked now, while the sizes are at hand, and refused only if a gradient is asked."""
    try:
        traced = jax.make_jaxpr(lambda results, gradients: walk(gradients, results))(
            buffers, buffers
        )
    except RefimplError as error:
        return _Staged(error), []
    jaxpr, count = traced.jaxpr, len(traced.consts)
    jaxpr = jaxpr.replace(
        constvars=[],
        invars=[*jaxpr.constvars, *jaxpr.invars],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    kept = [False] * (count + len(buffers)) + [True] * len(buffers)
    live, reads = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), kept)
    captured = [jnp.asarray(x) for x, is_read in zip(traced.consts, reads, strict=False) if is_read]
    return _Staged(ClosedJaxpr(live, []), reads[count : count + len(buffers)]), captured


GRAPH_OPS.update(
    {tracked: _tracked, tap: _tap, derivatives: _derivatives, custom_backward: _custom_backward}
)
