"""Runs a graph's `derivatives` nodes: JAX differentiates the equations that the walk has made.

The walk leaves a mark at each source and a request at each such node. A pass over its jaxpr then
replaces the equations between the two with their `jax.vjp`, so the forward pass runs once.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir
from torch.fx import Node

from refimpl.errors import UnsupportedError
from refimpl.padded import resized
from refimpl.runtime.checkpoints import with_checkpoints
from refimpl.runtime.checks import located
from refimpl.runtime.jaxprs import Atom, renamed, through_jaxpr, variables
from refimpl.tracing.recording.opaque import refusal_of

_Result = TypeVar("_Result")

# `mark(x)` is `x`. With a second operand, that one's tangent is added to its own.
_mark_p = Primitive("refimpl_mark")
_mark_p.def_abstract_eval(lambda x, *nudge, tag: x)
_request_p = Primitive("refimpl_derivatives")
_request_p.multiple_results = True
_request_p.def_abstract_eval(lambda *operands, results, **_: list(results))


def _mark_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array], tag: Hashable
) -> tuple[jax.Array, jax.Array]:
    change = tangents[0] if len(tangents) == 1 else ad.add_tangents(*tangents)
    return _mark_p.bind(primals[0], tag=tag), change


ad.primitive_jvps[_mark_p] = _mark_jvp
# For those inside a checkpoint, which `finished` doesn't reach.
batching.defvectorized(_mark_p)
mlir.register_lowering(_mark_p, lambda context, x, *nudge, tag: [x])


class Tap(NamedTuple):
    """The tag of a mark that outlasts the walk, for `with_taps`. A status carrier has no node."""

    node: Node | None


def mark(x: jax.Array, tag: Hashable) -> jax.Array:
    return _mark_p.bind(x, tag=tag)


def request(
    outputs: Sequence[jax.Array],
    sources: Sequence[tuple[Hashable, jax.Array]],
    directions: Sequence[jax.Array],
    status_carrier: jax.Array,
    *,
    forward: bool,
    batch: int,
    create_graph: bool,
) -> list[jax.Array]:
    """The products, and last the gradient of `status_carrier`. Each source has its mark's tag."""
    leading = directions[0].shape[:batch]
    ends = map(jax.typeof, outputs if forward else [x for _, x in sources])
    results = [x.update(shape=(*leading, *x.shape)) for x in ends]
    return _request_p.bind(
        status_carrier,
        *outputs,
        *directions,
        tags=tuple(tag for tag, _ in sources),
        results=(*results, jax.typeof(status_carrier)),
        forward=forward,
        batch=batch,
        create_graph=create_graph,
    )


def with_derivatives(function: Callable[[], _Result]) -> _Result:
    """`function()`, with its requests answered."""

    def answered(traced: ClosedJaxpr) -> list[jax.Array]:
        rewriting = _Rewriting(traced.jaxpr, traced.consts)
        return jax.core.eval_jaxpr(rewriting.finished(), list(rewriting.constants.values()))

    return through_jaxpr(function, answered)


def with_taps(
    function: Callable[..., _Result], operands: Sequence[jax.Array], taps: Sequence[Tap]
) -> tuple[Callable[..., _Result], list[jax.Array]]:
    """`function`, with one more operand for each of the taps that it has, and zeros for those.

    The gradient of such an operand is the tap's.
    """
    if not taps:
        return function, []
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    equations, nudges = _nudged(traced.jaxpr.eqns, set(taps))
    added = [nudges[tap] for tap in taps if tap in nudges]
    jaxpr = traced.jaxpr.replace(
        invars=[*traced.jaxpr.invars, *added],
        eqns=equations,
        debug_info=traced.jaxpr.debug_info.with_unknown_names(),
    )
    for tap in taps:
        if tap.node is not None and tap not in nudges:
            raise UnsupportedError(located(tap.node, *refusal_of(str(tap.node.args[2]))))

    def run(*arrays: jax.Array) -> _Result:
        results = jax.core.eval_jaxpr(jaxpr, traced.consts, *arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run, [ad.zeros_like_aval(x.aval) for x in added]


def _nudged(
    equations: Sequence[JaxprEqn], tags: set[Hashable]
) -> tuple[list[JaxprEqn], dict[Hashable, Var]]:
    """With a new variable as the second operand of each mark that has one of the `tags`."""
    nudges = {_tag(x): Var(x.outvars[0].aval) for x in equations if _tag(x) in tags}
    changed = [
        x.replace(invars=[*x.invars, nudges[_tag(x)]]) if _tag(x) in nudges else x
        for x in equations
    ]
    return changed, nudges


class _Rewriting:
    def __init__(self, jaxpr: Jaxpr, constants: Sequence[jax.Array]) -> None:
        self._jaxpr, self.constants = jaxpr, dict(zip(jaxpr.constvars, constants, strict=True))
        self._done: list[JaxprEqn] = []
        for equation in jaxpr.eqns:
            if equation.primitive is _request_p:
                self._answer(equation)
            else:
                self._done.append(equation)

    def finished(self) -> Jaxpr:
        """With no marks left but the taps."""
        same: dict[Atom, Atom] = {}
        equations = []
        for equation in self._done:
            if equation.primitive is _mark_p and not isinstance(_tag(equation), Tap):
                same[equation.outvars[0]] = renamed(equation.invars, same)[0]
            else:
                equations.append(equation.replace(invars=renamed(equation.invars, same)))
        outvars = renamed(self._jaxpr.outvars, same)
        return self._jaxpr.replace(constvars=list(self.constants), eqns=equations, outvars=outvars)

    def _answer(self, request: JaxprEqn) -> None:
        options = request.params
        count = len(options["results"]) - 1 if options["forward"] else len(request.invars) // 2
        status_carrier, outputs = request.invars[0], request.invars[1 : 1 + count]
        directions = request.invars[1 + count :]
        span = self._between(outputs, set(options["tags"]))
        made = [x for equation in span for x in equation.outvars]
        read = variables([*(x for equation in span for x in equation.invars), *outputs])
        others = {*made, status_carrier}
        given = [x for x in dict.fromkeys(read) if x not in others]
        part, nudged = self._as_jaxpr(
            span, [status_carrier, *given], [*outputs, *made], options["tags"]
        )
        operands = [status_carrier, *given, *directions]
        answer = jax.make_jaxpr(partial(_products, part, nudged, count, options))
        traced = answer(*(x.aval for x in operands))
        inner = traced.jaxpr
        self.constants.update(zip(inner.constvars, traced.consts, strict=True))
        outer = dict(zip(inner.invars, operands, strict=True))
        equations = [x.replace(invars=renamed(x.invars, outer)) for x in inner.eqns]
        equations += [
            request.replace(primitive=_mark_p, params={"tag": None}, invars=[x], outvars=[y])
            for x, y in zip(renamed(inner.outvars, outer), [*request.outvars, *made], strict=True)
        ]
        # A direction may be computed from what the span makes.
        inside = set(map(id, span))
        early, late = _split([x for x in self._done if id(x) not in inside], made)
        forward, backward = _split(equations, [*made, *(x for each in late for x in each.outvars)])
        self._done = [*early, *forward, *late, *backward]

    def _between(self, outputs: Sequence[Atom], tags: set[Hashable]) -> list[JaxprEqn]:
        needed, leading = set(variables(outputs)), []
        for equation in reversed(self._done):
            if not needed.isdisjoint(equation.outvars):
                needed.update(variables(equation.invars))
                leading.append(equation)
        moving: set[Var] = set()
        span = []
        for equation in reversed(leading):
            if _tag(equation) in tags or not moving.isdisjoint(variables(equation.invars)):
                moving.update(equation.outvars)
                span.append(equation)
        return span

    def _as_jaxpr(
        self, span: list[JaxprEqn], given: list[Any], results: list[Atom], tags: Sequence[Hashable]
    ) -> tuple[Jaxpr, dict[Hashable, Var]]:
        """It takes a nudge for each mark that has one of the `tags`, and then `given`."""
        equations, nudged = _nudged(span, set(tags))
        part = self._jaxpr.replace(
            constvars=[],
            invars=[*nudged.values(), *given],
            eqns=equations,
            outvars=results,
            debug_info=self._jaxpr.debug_info.with_unknown_names(),
        )
        return with_checkpoints(part), nudged


def _products(
    part: Jaxpr, nudged: dict[Hashable, Var], count: int, options: Any, *operands: jax.Array
) -> list[jax.Array]:
    """The results of a request, and then the value of each variable that `part` makes."""
    split = len(part.invars) - len(nudged)
    (status_carrier, *given), directions = operands[:split], list(operands[split:])
    zeros = [ad.zeros_like_aval(x.aval) for x in nudged.values()]

    def run(nudges: list[jax.Array], status_carrier: jax.Array) -> tuple[list[Any], list[Any]]:
        results = jax.core.eval_jaxpr(part, [], *nudges, status_carrier, *given)
        return results[:count], results[count:]

    outputs, linear, made = jax.vjp(run, zeros, status_carrier, has_aux=True)
    if not options["create_graph"]:
        linear, directions = lax.stop_gradient((linear, directions))

    def push(vectors: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        """The transpose of `pull`, since JAX has no forward mode through a `custom_vjp`."""
        by_tag = dict(zip(options["tags"], vectors, strict=True))
        changes = [resized(by_tag[tag], x.shape) for tag, x in zip(nudged, zeros, strict=True)]
        _, transposed = jax.vjp(lambda x: linear(x)[0], list(map(jnp.zeros_like, outputs)))
        return transposed(changes)[0], jnp.zeros_like(status_carrier)

    def pull(vectors: list[jax.Array]) -> tuple[list[jax.Array | None], jax.Array]:
        # PyTorch's complex gradients are the conjugates of JAX's.
        pairs = zip(vectors, outputs, strict=True)
        found, encoded = linear([resized(jnp.conj(x), like.shape) for x, like in pairs])
        by_tag = dict(zip(nudged, map(jnp.conj, found), strict=True))
        return list(map(by_tag.get, options["tags"])), encoded

    product: Any = push if options["forward"] else pull
    for _ in range(options["batch"]):
        product = jax.vmap(product)
    found, encoded = product(directions)
    results = [
        ad.zeros_like_aval(like) if x is None else resized(x, like.shape)
        for x, like in zip(found, options["results"], strict=False)
    ]
    return [*results, encoded.sum(tuple(range(options["batch"]))), *made]


def _split(
    equations: Sequence[JaxprEqn], awaited: Sequence[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """Those that can run before the `awaited` variables are made, and the others."""
    waiting = set(awaited)
    early, late = [], []
    for equation in equations:
        if waiting.isdisjoint(variables(equation.invars)):
            early.append(equation)
        else:
            waiting.update(equation.outvars)
            late.append(equation)
    return early, late


def _tag(equation: JaxprEqn) -> Hashable:
    return equation.params["tag"] if equation.primitive is _mark_p else None
