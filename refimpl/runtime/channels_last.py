"""Keeps images channels-last from one convolution to the next, on a CPU.

A convolution's lowering transposes its operand and its result. XLA chooses layouts for a TPU or a
GPU, so there these cost nothing, but for a CPU it carries out each one. So the program is replayed
with its transposes put off: an op that can work in any order of dimensions takes its operand as it
is stored, and the transposes between two convolutions cancel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from torch.fx import GraphModule

from refimpl.lowerings.fusion import once_p
from refimpl.runtime.checkpoints import is_checkpoint
from refimpl.runtime.jaxprs import Atom

_ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "clamp", "convert_element_type", "cos", "div", "eq", "erf"),
    *("erfc", "exp", "expm1", "ge", "gt", "integer_pow", "le", "log", "log1p", "logistic", "lt"),
    *("max", "min", "mul", "ne", "neg", "not", "or", "pow", "rsqrt", "select_n", "sign", "sin"),
    *("sqrt", "square", "stop_gradient", "sub", "tanh", once_p.name),
}
_WINDOWS = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
# For each op that takes any order, its parameters that hold an entry for each dimension.
_PER_DIMENSION = dict.fromkeys(_ELEMENTWISE, ()) | {
    "concatenate": (),
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "reduce_window_max": _WINDOWS,
    "reduce_window_sum": _WINDOWS,
}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}
_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class _Transposed(NamedTuple):
    """A value whose dimension `order[i]` is dimension `i` of `array`."""

    array: Any
    order: tuple[int, ...]

    def in_order(self, order: Sequence[int]) -> jax.Array:
        if not self.order or self.order == tuple(order):
            return self.array
        return lax.transpose(self.array, [self.order.index(dim) for dim in order])

    def plain(self) -> jax.Array:
        return self.in_order(sorted(self.order))


def _plain(array: jax.Array) -> _Transposed:
    return _Transposed(array, tuple(range(jnp.ndim(array))))


def has_images_on_cpu(module: GraphModule) -> bool:
    """Whether replaying would repay the time that it adds to compiling."""
    convolutions = module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution.default
    )
    return bool(convolutions) and jax.default_backend() == "cpu"


def with_lazy_transposes(function: Callable[..., object]) -> Callable[..., Any]:
    """For `jit` with a static first argument. Differentiate first: custom derivatives are lost."""

    def replayed(static: object, *args: object) -> object:
        program, shapes = jax.make_jaxpr(partial(function, static), return_shape=True)(*args)
        results = _replay(program, [_plain(leaf) for leaf in jax.tree.leaves(args)])
        return jax.tree.unflatten(jax.tree.structure(shapes), [each.plain() for each in results])

    return replayed


def with_images_in_place(jaxpr: Jaxpr) -> ClosedJaxpr:
    """For the body of a loop that is being lowered for a CPU."""
    if not _convolves(jaxpr):
        return ClosedJaxpr(jaxpr, [])

    def replayed(*operands: jax.Array) -> list[object]:
        results = _replay(ClosedJaxpr(jaxpr, []), list(map(_plain, operands)))
        return [each.plain() for each in results]

    return jax.make_jaxpr(replayed)(*(x.aval for x in jaxpr.invars))


def _convolves(jaxpr: Jaxpr) -> bool:
    inner = (each for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
    is_own = any(x.primitive is lax.conv_general_dilated_p for x in jaxpr.eqns)
    return is_own or any(map(_convolves, inner))


def _replay(program: ClosedJaxpr, operands: Sequence[_Transposed]) -> list[_Transposed]:
    inputs = [*program.jaxpr.constvars, *program.jaxpr.invars]
    values = dict(zip(inputs, [*map(_plain, program.consts), *operands], strict=True))

    def read(atom: Atom) -> _Transposed:
        return _plain(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in program.jaxpr.eqns:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names):
            results = _step(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, program.jaxpr.outvars))


def _step(equation: JaxprEqn, operands: list[_Transposed]) -> list[_Transposed]:
    name, params = equation.primitive.name, equation.params
    if name in _BODIES:
        return _replay(params[_BODIES[name]], operands)
    if is_checkpoint(equation):
        if params["differentiated"]:
            # Without it XLA would see the forward pass's own ops, and keep their results.
            arrays = lax.optimization_barrier([each.array for each in operands])
            operands = [x._replace(array=array) for x, array in zip(operands, arrays, strict=True)]
        return _replay(ClosedJaxpr(params["jaxpr"], []), operands)
    if platforms := params.get("branches_platforms"):
        branch = next(i for i, each in enumerate(platforms) if each is None or "cpu" in each)
        return _replay(params["branches"][branch], operands[1:])
    if name == "conv_general_dilated":
        return [_convolved(equation, *operands)]
    if name == "transpose":
        array, order = operands[0]
        return [_Transposed(array, tuple(params["permutation"].index(dim) for dim in order))]

    permuted = [each for each in operands if list(each.order) != sorted(each.order)]
    if permuted:
        array, order = max(permuted, key=lambda each: jnp.size(each.array))
        if name in _PER_DIMENSION and jnp.size(array) == max(jnp.size(x.array) for x in operands):
            changed = {
                key: params[key] and tuple(params[key][dim] for dim in order)
                for key in _PER_DIMENSION[name]
            }
            if name == "concatenate":
                changed["dimension"] = order.index(params["dimension"])
            result = _bind(equation, [each.in_order(order) for each in operands], **changed)
            return [_Transposed(result, order)]
        if name in _REDUCTIONS:
            kept = [dim for dim in order if dim not in params["axes"]]
            result = _bind(equation, [array], axes=tuple(sorted(map(order.index, params["axes"]))))
            return [_Transposed(result, tuple(map(sorted(kept).index, kept)))]
        if name == "reshape" and params["dimensions"] is None:
            return [_reshaped(operands[0], params["new_sizes"])]
    result = _bind(equation, [each.plain() for each in operands])
    return list(map(_plain, result if equation.primitive.multiple_results else [result]))


def _convolved(equation: JaxprEqn, x: _Transposed, filters: _Transposed) -> _Transposed:
    """In the one layout that has fast code. In a loop XLA would run any other ten times slower."""
    (batch, channel, *image), (output, input, *window), result = equation.params[
        "dimension_numbers"
    ]
    last = len(result) - 1
    images = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)
    operands = x.in_order([batch, *image, channel]), filters.in_order([*window, input, output])
    convolved = _bind(equation, operands, dimension_numbers=numbers)
    return _Transposed(convolved, (result[0], *result[2:], result[1]))


def _bind(equation: JaxprEqn, arrays: Sequence[jax.Array], **changed: object) -> Any:
    params = equation.primitive.get_bind_params(equation.params | changed)
    with equation.ctx.manager:
        return equation.primitive.bind(*arrays, **params)


def _reshaped(x: _Transposed, shape: Sequence[int]) -> _Transposed:
    """Splitting a dimension moves nothing, nor does merging those that are stored in a row."""
    old = [x.array.shape[x.order.index(dim)] for dim in range(len(x.order))]
    if x.array.size > 1:
        stored = [dim for dim in x.order if old[dim] != 1]
        runs = sorted(_runs(old, shape), key=lambda run: stored.index(run[0][0]))
        if [dim for sources, _ in runs for dim in sources] == stored:
            order = [dim for _, targets in runs for dim in targets]
            order = [dim for dim in range(len(shape)) if dim not in order] + order
            return _Transposed(x.array.reshape([shape[dim] for dim in order]), tuple(order))
    return _plain(x.plain().reshape(shape))


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new dimensions that hold the same elements, without ones."""
    sources, targets = (iter([i for i, n in enumerate(each) if n != 1]) for each in (old, new))
    for first in sources:
        a, b = [first], [next(targets)]
        while (held := math.prod(old[i] for i in a)) != (made := math.prod(new[i] for i in b)):
            if held < made:
                a.append(next(sources))
            else:
                b.append(next(targets))
        yield a, b
