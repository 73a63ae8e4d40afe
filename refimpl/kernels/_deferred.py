"""Holds a back end's place in a program, and traces it only if it is lowered for its platform.

`lax.platform_dependent` traces every branch, so each CPU program would pay for choosing blocks and
tracing kernels that it then drops. Lowering is also the first moment at which it is known that XLA
will partition the program, which it can't do to a Pallas kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Flat = Callable[..., Sequence[jax.Array]]

_deferred_p = Primitive("refimpl_kernel")
_deferred_p.multiple_results = True


def deferred(kernel: Callable[..., Any], reference: Callable[..., Any], *args: Any, on: str) -> Any:
    """`kernel(*args)` where it can run, and elsewhere `reference(*args)`. It has no derivative."""
    leaves, structure = jax.tree.flatten(args)
    # The program may be lowered after the `enable_x64` block in which it is traced has ended.
    is_64_bit = jax.enable_x64.value

    def flat(function: Callable[..., Any]) -> Flat:
        def on_leaves(*leaves: Any) -> Any:
            with jax.enable_x64(is_64_bit):
                return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

        return on_leaves

    reference = jax.jit(reference)  # Traced once, for both the structure and the shapes.
    results = _deferred_p.bind(*leaves, kernel=flat(kernel), reference=flat(reference), on=on)
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(reference, *args)), results)


def _shapes(*avals: Any, reference: Flat, **_: Any) -> Sequence[Any]:
    return jax.make_jaxpr(reference)(*avals).out_avals


def _batch(
    args: Sequence[jax.Array], axes: Sequence[int | None], on: str, **functions: Flat
) -> Any:
    mapped = {name: jax.vmap(function, tuple(axes)) for name, function in functions.items()}
    # A CPU's kernel may be a loop over scalars, and batching would make each step a scatter.
    results = (
        mapped["reference"](*args) if on == "cpu" else _deferred_p.bind(*args, on=on, **mapped)
    )
    return results, [0] * len(results)


def _lower(
    platform: str | None, context: Any, *args: Any, kernel: Flat, reference: Flat, on: str
) -> Any:
    if platform != on:
        return mlir.lower_fun(reference)(context, *args)
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # Inside a shard_map, which may leave some axes to XLA.
        partitioned = set(axes.mesh.axis_names) - axes.manual_axes - set(axes.mesh.manual_axes)
    else:
        partitioned = axes.num_devices > 1
    return mlir.lower_fun(reference if partitioned else kernel)(context, *args)


_deferred_p.def_impl(
    lambda *args, kernel, reference, on: (reference if on == "cpu" else kernel)(*args)
)
_deferred_p.def_abstract_eval(_shapes)
batching.primitive_batchers[_deferred_p] = _batch
for _platform in (None, "cpu", "cuda", "tpu"):
    mlir.register_lowering(_deferred_p, partial(_lower, _platform), platform=_platform)
