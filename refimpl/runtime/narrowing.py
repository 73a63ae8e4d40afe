"""Keeps int64 values in 32 bits wherever their range allows, since a TPU emulates 64.

A jaxpr is run again with a range beside each value. A primitive whose operands and results all fit
runs on int32. A value is widened only for a reader that needs it so, such as an output.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from refimpl.kernels._attention.masks import Formula, Mask
from refimpl.runtime.checkpoints import is_checkpoint
from refimpl.runtime.expressions import Interval
from refimpl.runtime.jaxprs import Atom
from refimpl.runtime.layer_calls import layer_called_by
from refimpl.runtime.ranges import (
    COMPARISONS,
    MOVES,
    RULES,
    hull,
    is_within,
    range_of_constant,
    range_of_dtype,
    result_ranges,
)

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_ALL_OF_INT32 = range_of_dtype(_INT32)
# Without its ends, which stand for every value beyond them.
_INSIDE_INT32 = Interval(_ALL_OF_INT32.low + 1, _ALL_OF_INT32.high - 1)

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# A tile adds in place only what one of these makes, and a conversion after it would hide it.
_TILE_WRITES = ("scatter-add", "dynamic_update_slice", "pad")

ENABLED = True


@contextmanager
def switched_off() -> Iterator[None]:
    """For tests. It affects what is traced meanwhile."""
    global ENABLED
    before, ENABLED = ENABLED, False
    try:
        yield
    finally:
        ENABLED = before


def evaluate(program: ClosedJaxpr, *operands: jax.Array) -> list[jax.Array]:
    """The results of `program`, in their own dtypes."""
    if not (ENABLED and jax.dtypes.canonicalize_dtype(int) == _INT64):
        return jax.core.eval_jaxpr(program.jaxpr, program.consts, *operands)
    return [x.exact for x in _run(program, list(map(_given, operands)))]


class _Bounded:
    """A value of `dtype` within `bounds`. `array` may hold an int64 one as int32."""

    def __init__(self, array: Any, dtype: Any, bounds: Interval) -> None:
        self.array, self.dtype, self.bounds = array, dtype, bounds
        self.fits = dtype == _INT64 and is_within(bounds, _ALL_OF_INT32)
        self.is_wide = dtype == _INT64 and not self.fits
        # If it only repeats or moves another value's elements: that one, and the way from there.
        self.source: tuple[_Bounded, Callable[[Any], Any]] | None = None

    @cached_property
    def exact(self) -> jax.Array:
        return _as(self.array, _INT64) if self.fits else self.array

    @cached_property
    def small(self) -> jax.Array:
        """As int32, if it is an int64 that fits."""
        return _as(self.array, _INT32) if self.fits else self.array

    @cached_property
    def saturated(self) -> jax.Array:
        """As int32, with the nearest value for one that doesn't fit."""
        if not self.is_wide:
            return self.small
        if self.source:
            return self.source[1](self.source[0].saturated)
        low, high = map(np.int64, _ALL_OF_INT32)
        return _as(lax.clamp(low, self.array, high), _INT32)

    @property
    def distinct(self) -> int:
        return (
            min(self.source[0].distinct, np.size(self.array))
            if self.source
            else np.size(self.array)
        )


def _is_constant(array: object) -> bool:
    return not isinstance(array, jax.Array)


def _as(array: jax.Array, dtype: jnp.dtype) -> Any:
    if jax.typeof(array).dtype == dtype:
        return array
    if not _is_constant(array):
        return lax.convert_element_type(array, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(dtype)[()]


def _given(array: ArrayLike) -> _Bounded:
    dtype = jax.typeof(array).dtype
    bounds = range_of_constant(array) if _is_constant(array) else range_of_dtype(dtype)
    return _Bounded(array, dtype, bounds)


def _run(
    program: ClosedJaxpr, operands: Sequence[_Bounded], kept_wide: Collection[str] = ()
) -> list[_Bounded]:
    inputs = [*program.jaxpr.constvars, *program.jaxpr.invars]
    values = dict(zip(inputs, [*map(_given, program.consts), *operands], strict=True))

    def read(atom: Atom) -> _Bounded:
        return _given(atom.val) if isinstance(atom, Literal) else values[atom]

    layers: dict[object, object] = {}
    for equation in program.jaxpr.eqns:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names):
            given = list(map(read, equation.invars))
            if layer_called_by(equation):
                results = _layer(equation, given, layers)
            else:
                results = _step(equation, given, kept_wide)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, program.jaxpr.outvars))


def _step(
    equation: JaxprEqn, operands: list[_Bounded], kept_wide: Collection[str]
) -> list[_Bounded]:
    name, dtypes = equation.primitive.name, _dtypes(equation.outvars)
    if name in _CALLS and _is_worth_opening(equation):
        return _run(equation.params[_CALLS[name]], operands, kept_wide)
    if is_checkpoint(equation) and _has_64_bits(equation):
        return _checkpoint(equation, operands)
    if name in _WITH_BODIES and _has_64_bits(equation):
        return _WITH_BODIES[name](equation, operands)

    bounds = result_ranges(equation, [x.bounds for x in operands])
    fitting = [
        is_within(x, _ALL_OF_INT32) for x, t in zip(bounds, dtypes, strict=True) if t == _INT64
    ]
    if name == "convert_element_type":
        arrays = [_converted(equation, operands[0], _INT32 if any(fitting) else dtypes[0])]
    elif name in COMPARISONS and _compares_few_wide_with_many(equation, operands):
        arrays = _bind(equation, [x.saturated for x in operands])
    elif name in RULES and name not in kept_wide and all(fitting) and not _any_wide(operands):
        changes = _for_int32(equation.params) if fitting else {}
        arrays = _bind(equation, [x.small for x in operands], **changes)
    else:
        arrays = _bind(equation, [x.exact for x in operands])
    results = list(map(_Bounded, arrays, dtypes, bounds))
    if name in MOVES and results[0].is_wide:
        results[0].source = operands[0], lambda array: _bind(equation, [array])[0]
    return results


def _dtypes(atoms: Sequence[Any]) -> list[Any]:
    return [getattr(x.aval, "dtype", None) for x in atoms]


def _any_wide(operands: Sequence[_Bounded]) -> bool:
    return any(x.is_wide for x in operands)


def _bind(equation: JaxprEqn, arrays: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changes))
    return results if primitive.multiple_results else [results]


def _for_int32(params: dict[str, Any]) -> dict[str, object]:
    """The parameters that name a result's dtype, or that hold a scatter's way of combining."""
    changes: dict[str, object] = {
        key: _INT32 for key, x in params.items() if isinstance(x, np.dtype) and x == _INT64
    }
    if (update := params.get("update_jaxpr")) is not None:
        combine = partial(jax.core.eval_jaxpr, update, params["update_consts"])
        changes["update_jaxpr"] = jax.make_jaxpr(combine)(np.int32(0), np.int32(0)).jaxpr
    return changes


def _converted(equation: JaxprEqn, x: _Bounded, dtype: jnp.dtype) -> jax.Array:
    """A Python scalar enters as 64 bits. Converting it now keeps that type out of the program."""
    if _is_constant(x.array) and np.ndim(x.array) == 0 and np.can_cast(x.dtype, dtype, "same_kind"):
        return _as(x.array, dtype)
    if jax.typeof(x.small).dtype == dtype != x.dtype:
        return x.small
    return _bind(equation, [x.small], new_dtype=dtype)[0]


def _compares_few_wide_with_many(equation: JaxprEqn, operands: Sequence[_Bounded]) -> bool:
    """As in `positions < lengths[:, None]`, where cutting the lengths down changes no answer."""
    narrow, wide = sorted(operands, key=lambda x: x.is_wide)
    compared = equation.outvars[0].aval.size  # type: ignore[attr-defined]
    return wide.is_wide and is_within(narrow.bounds, _INSIDE_INT32) and wide.distinct < compared


def _has_64_bits(equation: JaxprEqn) -> bool:
    dtypes = _dtypes([*equation.invars, *equation.outvars])
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return any(x in (_INT64, np.float64) for x in dtypes) or any(map(_has_64_bits, inner))


def _is_worth_opening(equation: JaxprEqn) -> bool:
    """Opening a call shows its ranges, but would lose a custom derivative."""
    if not any(jnp.issubdtype(x, jnp.inexact) for x in _dtypes(equation.outvars)):
        return True
    return equation.primitive.name == "jit" and _has_64_bits(equation)


def _narrowed(
    body: ClosedJaxpr, known: dict[int, _Bounded], kept_wide: Collection[str] = ()
) -> tuple[ClosedJaxpr, list[Interval]]:
    """`body`, taking the operands in `known` as `small` has them. Also its results' ranges.

    It gives each result twice: first they all come `exact`, and then `small`.
    """
    found: list[Interval] = []

    def run(*arrays: jax.Array) -> list[Any]:
        operands = list(map(_given, arrays))
        for place, x in known.items():
            operands[place] = _Bounded(arrays[place], x.dtype, x.bounds)
        results = _run(body, operands, kept_wide)
        found.extend(x.bounds for x in results)
        return [*(x.exact for x in results), *(x.small for x in results)]

    avals: list[ShapedArray] = list(body.in_avals)
    for place, x in known.items():
        avals[place] = avals[place].update(dtype=_INT32) if x.fits else avals[place]
    return jax.make_jaxpr(run)(*avals), found


def _giving(both: ClosedJaxpr, small: Collection[int] = ()) -> ClosedJaxpr:
    """A body from `_narrowed` with each result once: `exact`, unless its place is in `small`."""
    count = len(both.out_avals) // 2
    chosen = [both.jaxpr.outvars[place + count * (place in small)] for place in range(count)]
    info = both.jaxpr.debug_info._replace(result_paths=None)
    jaxpr = both.jaxpr.replace(outvars=chosen, debug_info=info)
    return ClosedJaxpr(dce_jaxpr(jaxpr, [True] * count, instantiate=True)[0], both.consts)


def _results(
    equation: JaxprEqn, arrays: Sequence[jax.Array], bounds: Sequence[Interval]
) -> list[_Bounded]:
    return list(map(_Bounded, arrays, _dtypes(equation.outvars), bounds))


def _passed(operands: Sequence[_Bounded], exact: Collection[int]) -> list[Any]:
    return [x.exact if place in exact else x.small for place, x in enumerate(operands)]


def _cond(equation: JaxprEqn, operands: list[_Bounded]) -> list[_Bounded]:
    known = dict(enumerate(operands[1:]))
    bodies, ranges = zip(*(_narrowed(x, known) for x in equation.params["branches"]), strict=True)
    bounds = [hull(*each) for each in zip(*ranges, strict=True)]
    small = [place for place, each in enumerate(bounds) if is_within(each, _ALL_OF_INT32)]
    branches = tuple(_giving(body, small) for body in bodies)
    return _results(equation, _bind(equation, _passed(operands, ()), branches=branches), bounds)


def _layer(
    equation: JaxprEqn, operands: list[_Bounded], narrowed: dict[Any, Any]
) -> list[_Bounded]:
    """Calls whose integers have the same ranges go on sharing a function."""
    layer = layer_called_by(equation)
    known = {i: x for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.signedinteger)}
    key = layer, tuple(x.bounds for x in known.values())
    if key not in narrowed:
        both, bounds = _narrowed(layer, known)
        small = [place for place, each in enumerate(bounds) if is_within(each, _ALL_OF_INT32)]
        narrowed[key] = _giving(both, small), bounds
    body, bounds = narrowed[key]
    return _results(equation, _bind(equation, _passed(operands, ()), jaxpr=body), bounds)


def _checkpoint(equation: JaxprEqn, operands: list[_Bounded]) -> list[_Bounded]:
    both, bounds = _narrowed(ClosedJaxpr(equation.params["jaxpr"], []), dict(enumerate(operands)))
    small = [place for place, each in enumerate(bounds) if is_within(each, _ALL_OF_INT32)]
    body = _giving(both, small)
    inputs = [*body.jaxpr.constvars, *body.jaxpr.invars]
    info = body.jaxpr.debug_info.with_unknown_names()
    jaxpr = body.jaxpr.replace(constvars=[], invars=inputs, debug_info=info)
    arrays = _bind(equation, [*body.consts, *_passed(operands, ())], jaxpr=jaxpr)
    return _results(equation, arrays, bounds)


def _while(equation: JaxprEqn, operands: list[_Bounded]) -> list[_Bounded]:
    """Nothing bounds a loop's state, so that stays as it is."""
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    bodies = {
        key: _giving(_narrowed(params[key], dict(enumerate(captured)))[0])
        for key, captured in (
            ("cond_jaxpr", operands[:middle]),
            ("body_jaxpr", operands[middle:end]),
        )
    }
    arrays = _bind(equation, _passed(operands, range(end, len(operands))), **bodies)
    return list(map(_given, arrays))


def _unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(x.aval.ndim == aval.ndim for x, aval in zip(outside, inside, strict=True))


def _scan(equation: JaxprEqn, operands: list[_Bounded]) -> list[_Bounded]:
    """The state is told by its rank, since JAX's releases count it in different parameters."""
    carried = _unstacked(equation.outvars, equation.params["jaxpr"].out_avals)
    end = _unstacked(equation.invars, equation.params["jaxpr"].in_avals)
    state = range(end - carried, end)
    known = {place: x for place, x in enumerate(operands) if place not in state}
    body, bounds = _narrowed(equation.params["jaxpr"], known)
    stacked = range(carried, len(bounds))
    arrays = _bind(equation, _passed(operands, state), jaxpr=_giving(body, stacked))
    return [*map(_given, arrays[:carried]), *_results(equation, arrays, bounds)[carried:]]


def _tile_sum(equation: JaxprEqn, operands: list[_Bounded]) -> list[_Bounded]:
    jaxprs, first = [], 1 + len(equation.params["jaxprs"][0].outvars)
    for jaxpr, reads in zip(equation.params["jaxprs"], equation.params["reads"], strict=True):
        known = {place: operands[first + read] for place, read in enumerate(reads)}
        jaxprs.append(_giving(_narrowed(ClosedJaxpr(jaxpr, []), known, _TILE_WRITES)[0]).jaxpr)
    return list(map(_given, _bind(equation, _passed(operands, range(first)), jaxprs=tuple(jaxprs))))


def _attention(equation: JaxprEqn, operands: list[_Bounded]) -> list[_Bounded]:
    """A mask's formula runs for each pair, in whatever width its vectors come."""
    given = equation.params["tree"].unflatten(operands)
    parts = jax.tree.leaves(given, is_leaf=lambda x: isinstance(x, Formula))
    return list(map(_given, _bind(equation, jax.tree.leaves([_term(x)[0] for x in parts]))))


def _term(term: Any) -> tuple[Mask, _Bounded]:
    """Part of a formula, on vectors as narrow as it allows, and the range of its values."""
    if not isinstance(term, Formula):
        return term.small, term
    narrow, operands = zip(*map(_term, term.operands), strict=True)
    body = jax.make_jaxpr(term.op)(*(ShapedArray((), x.dtype) for x in operands))
    (bounds,) = _narrowed(body, dict(enumerate(operands)))[1]
    result = _Bounded(None, body.out_avals[0].dtype, bounds)
    if result.is_wide:
        return jax.tree.map(lambda x: x.exact, term), result
    compares = any(x.primitive.name in COMPARISONS for x in body.eqns)
    if compares and any(is_within(x.bounds, _INSIDE_INT32) for x in operands):
        pairs = zip(narrow, operands, strict=True)
        narrow = tuple(part if isinstance(part, Formula) else x.saturated for part, x in pairs)
    return Formula(term.op, narrow), result


_WITH_BODIES = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "refimpl_tile_sum": _tile_sum,
    **{f"refimpl_attention{kind}": _attention for kind in ("", "_tangent", "_backward")},
}
