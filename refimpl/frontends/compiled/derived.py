"""A traced path as a pure function of arrays, and all that JAX's transformations make of it.

Each function runs the path again from its operands. So it needs nothing that an earlier one saved,
and can be transformed in its turn.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params
from jax.stages import Traced
from jax.typing import ArrayLike

from refimpl.frontends.compiled.report import Report
from refimpl.padded import Padded
from refimpl.runtime import backward_status
from refimpl.runtime.channels_last import with_lazy_transposes
from refimpl.runtime.derivatives import Tap, with_taps

Places = tuple[int, ...]
Arrays = Sequence[jax.Array]


class Fixed(NamedTuple):
    """What no transformation touches: some operands' buffers, and the sizes that vary."""

    buffers: Mapping[int, Any]
    sizes: Mapping[int, Sequence[ArrayLike]]


class Notes(NamedTuple):
    """The status, and for each result of a forward pass its live sizes, or itself if no tensor."""

    status: jax.Array | None
    results: list[Any]


Function = Callable[[Fixed, Arrays], tuple[list[Any], Notes]]


class Derived:
    """`run(fixed, arrays)` gives a list of arrays, and notes."""

    def __init__(self, function: Function, has_images: bool) -> None:
        self._function, self._has_images = function, has_images
        self._made: dict[Hashable, Derived] = {}

        def run(_: None, fixed: Fixed, arrays: Arrays) -> object:
            return function(fixed, arrays)

        self.run = jax.jit(partial(with_lazy_transposes(run) if has_images else run, None))

    def vjp(self, varied: Places, given: Places) -> "Derived":
        """From the arrays, and the cotangents of the results `given`, to the `varied` gradients."""
        return self._derive(_vjp, varied, given)

    def jvp(self, varied: Places, wanted: Places) -> "Derived":
        """From the arrays, and the tangents of those `varied`, to those of the `wanted` results."""
        return self._derive(_jvp, varied, wanted)

    def vmap(self, batched: Places, shared: Places) -> "Derived":
        """Over the first axis of the `batched` arrays, on which no `shared` result depends."""
        return self._derive(_vmap, batched, shared)

    def _derive(self, rule: Callable[..., Any], *places: Places) -> "Derived":
        if (rule, places) not in self._made:
            function = partial(rule, self._function, *places)
            self._made[rule, places] = Derived(function, self._has_images)
        return self._made[rule, places]


class PureForward:
    """A forward pass that saves nothing. Its last operand is the seed. `results` are shapes."""

    def __init__(self, traced: Traced, is_tensor: Sequence[bool], has_images: bool) -> None:
        (arrays, _, seed), _ = traced.args_info
        self._program: ClosedJaxpr = traced.jaxpr
        self._outputs = jax.tree.structure(traced.out_info)
        self._is_tensor, self._has_images = is_tensor, has_images
        self._made: dict[Places, Derived] = {}
        self._operands: list[Any] = [*arrays, seed]
        self.results: list[Any] = traced.out_info[0]
        self.report: Report = traced.out_info[2]

    def of(self, places: Places) -> Derived:
        """As a function of the operands at `places`."""
        if places not in self._made:
            self._made[places] = Derived(partial(self._run, places), self._has_images)
        return self._made[places]

    def buffer_shapes(self, places: Places) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """The shapes of the buffers of the operands at `places`, and of the results."""
        operands = [self._operands[i].shape for i in places]
        return operands, [getattr(x, "shape", ()) for x in self.results]

    def _run(
        self, places: Places, fixed: Fixed, arrays: Arrays
    ) -> tuple[list[jax.Array | None], Notes]:
        buffers, leaves = {**fixed.buffers, **dict(zip(places, arrays, strict=True))}, []
        for position, operand in enumerate(self._operands):
            for like in jax.tree.leaves(operand)[:1]:
                # One that the call has overwritten is missing if no gradient depends on it.
                is_given = position in buffers
                leaves.append(buffers[position] if is_given else jnp.zeros(like.shape, like.dtype))
                leaves += fixed.sizes.get(position, ())
        outputs = jax.core.eval_jaxpr(self._program.jaxpr, self._program.consts, *leaves)
        results, status, *_ = jax.tree.unflatten(self._outputs, outputs)
        pairs = [
            (x.data, jax.tree.leaves(x)[1:]) if isinstance(x, Padded)
            else (x, []) if is_tensor else (None, x)
            for x, is_tensor in zip(results, self._is_tensor, strict=True)
        ]  # fmt: skip
        return [data for data, _ in pairs], Notes(status, [note for _, note in pairs])


def _restricted(
    function: Function, fixed: Fixed, arrays: Arrays, varied: Places, results: Places
) -> tuple[Callable[[Arrays], list[jax.Array]], list[jax.Array]]:
    """Other results are left out: zero times their infinite slope would be NaN."""

    def restricted(values: Arrays) -> list[jax.Array]:
        changed = dict(zip(varied, values, strict=True))
        outputs, _ = function(fixed, [changed.get(i, x) for i, x in enumerate(arrays)])
        return [outputs[i] for i in results]

    return restricted, [arrays[i] for i in varied]


def _vjp(
    function: Function, varied: Places, given: Places, fixed: Fixed, arrays: Arrays
) -> tuple[list[jax.Array], Notes]:
    count = len(arrays) - len(given)
    restricted, at = _restricted(function, fixed, arrays[:count], varied, given)
    tapped, carriers = with_taps(lambda *values: restricted(values), at, [Tap(None)])
    _, pull = jax.vjp(tapped, *at, *carriers)
    # PyTorch's complex gradients are the conjugates of JAX's.
    gradients = pull(list(map(jnp.conj, arrays[count:])))
    status = backward_status.decode(gradients[-1]) if carriers else None
    return list(map(jnp.conj, gradients[: len(at)])), Notes(status, [])


def _jvp(
    function: Function, varied: Places, wanted: Places, fixed: Fixed, arrays: Arrays
) -> tuple[list[jax.Array], Notes]:
    count = len(arrays) - len(varied)
    restricted, at = _restricted(function, fixed, arrays[:count], varied, wanted)
    if not _has_reverse_only(jax.make_jaxpr(restricted)(at).jaxpr):
        return jax.jvp(restricted, (at,), (list(arrays[count:]),))[1], Notes(None, [])
    # A backward pass is linear, and so its own backward pass is the forward derivative.
    results, pull = jax.vjp(restricted, at)
    _, push = jax.vjp(pull, list(map(jnp.zeros_like, results)))
    return push((list(arrays[count:]),))[0], Notes(None, [])


def _has_reverse_only(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name == "custom_vjp_call"
        or any(map(_has_reverse_only, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _vmap(
    function: Function, batched: Places, shared: Places, fixed: Fixed, arrays: Arrays
) -> tuple[list[jax.Array], Notes]:
    axes = [0 if i in batched else None for i in range(len(arrays))]
    outputs, notes = jax.vmap(partial(function, fixed), (axes,))(list(arrays))
    return [x[0] if i in shared else x for i, x in enumerate(outputs)], notes
