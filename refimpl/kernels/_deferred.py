"""Holds a back end's place in a program, and traces it only if it is lowered for its platform.

`lax.platform_dependent` traces every branch, so each CPU program would pay for choosing blocks and
tracing kernels that it then drops. Lowering is also the first moment at which it is known that XLA
will partition the program, which it can't do to a Pallas kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
    runs = platform == on and not is_partitioned(context)
    if runs and on == "cuda":
        # `jax.export` refuses cuDNN's calls, which have no stable form.
        runs = not context.module_context.lowering_parameters.for_export
        context = _with_a_device(context)
    return mlir.lower_fun(kernel if runs else reference)(context, *args)


def _with_a_device(context: Any) -> Any:
    """cuDNN's ops count the devices, which JAX lists only if it saw such an op while tracing."""
    module = context.module_context
    if getattr(module.axis_context, "device_assignment", ()) is not None:
        return context
    axes = replace(module.axis_context, device_assignment=(jax.local_devices()[0],))
    return context.replace(module_context=module.replace(axis_context=axes))


def is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """Whether XLA may split what is being lowered over several devices."""
    axes: Any = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # Inside a shard_map, which may leave some axes to XLA.
        return bool(set(axes.mesh.axis_names) - axes.manual_axes - set(axes.mesh.manual_axes))
    return axes.num_devices > 1


_deferred_p.def_impl(
    lambda *args, kernel, reference, on: (reference if on == "cpu" else kernel)(*args)
)
_deferred_p.def_abstract_eval(_shapes)
batching.primitive_batchers[_deferred_p] = _batch
for _platform in (None, "cpu", "cuda", "tpu"):
    mlir.register_lowering(_deferred_p, partial(_lower, _platform), platform=_platform)
