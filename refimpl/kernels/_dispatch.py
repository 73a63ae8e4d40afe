"""Which runs: the compiled kernel, the interpreted kernel, or its XLA reference."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import DTypeLike

from refimpl.kernels._chip import is_unknown_tpu
from refimpl.kernels._deferred import deferred

Kernels = Literal["auto", "pallas", "xla"]
# What a gradient's rules pass on to `launch`: "auto" has by then become the name of a platform.
Choice = Kernels | Literal["tpu", "cuda"]
Function = Callable[..., Any]

# Mosaic has no float16 or int32 matmul for a v5e or v6e, and no 64-bit type at all.
_DTYPES = {
    "attention": ("float32", "bfloat16"),
    "batch_norm": ("float32", "bfloat16"),
    "grouped_matmul": ("float32", "bfloat16"),
    "matmul": ("float32", "bfloat16", "int8"),
}


def supports(kernel: str, dtype: DTypeLike) -> bool:
    """Whether the Pallas kernel of this name takes operands of this type."""
    return jnp.dtype(dtype).name in _DTYPES[kernel]


def check_choice(kernel: str, kernels: str, dtype: DTypeLike) -> None:
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels must be one of {get_args(Kernels)}, but is {kernels!r}")
    if kernels == "pallas" and not supports(kernel, dtype):
        raise TypeError(
            f"the Pallas {kernel} takes {', '.join(_DTYPES[kernel])}, but not the dtype "
            f'{jnp.dtype(dtype).name}. Cast the operands, or pass kernels="auto" to use XLA.'
        )


def launch(
    kernel: Function,
    reference: Function,
    kernels: Choice,
    *args: Any,
    cuda: Function | None = None,
    gradient: tuple[Function, Function] | None = None,
) -> Any:
    """Runs whichever suits the platform that the program is lowered for. No other code chooses.

    `kernel(*args, interpret=...)` and `cuda(*args)` compute the same as `reference(*args)`.

        kernels     TPU       CUDA                   elsewhere
        "auto"      kernel    cuda, or reference     reference
        "pallas"    kernel    kernel, interpreted    kernel, interpreted
        "xla"       reference everywhere

    `gradient` holds the two rules of a `jax.custom_vjp` for `kernel` and `cuda`, while JAX
    differentiates the reference by itself. Each rule first takes the `kernels` to launch with.
    To give every platform the same rules, leave `gradient` out and call `launch` inside them.
    """

    def pallas(*args: Any, interpret: bool = False) -> Any:
        if kernels != "pallas" and is_unknown_tpu():
            return reference(*args)
        # In 64-bit mode the literals in an index map become int64, which Mosaic rejects.
        with jax.enable_x64(False):
            return kernel(*args, interpret=interpret)

    def differentiable(function: Function, choice: Choice) -> Function:
        if gradient is None:
            return function
        with_rules = jax.custom_vjp(lambda *args: function(*args))
        forward, backward = gradient
        with_rules.defvjp(partial(forward, choice), partial(backward, choice))
        return with_rules

    def back_end(platform: Literal["tpu", "cuda"]) -> Function:
        function = pallas if platform == "tpu" else cuda or reference
        return differentiable(partial(deferred, function, reference, on=platform), platform)

    if kernels == "xla":
        return reference(*args)
    if kernels == "pallas":
        interpreted = partial(pallas, interpret=True)
        either = partial(lax.platform_dependent, tpu=pallas, default=interpreted)
        return differentiable(either, kernels)(*args)
    if kernels != "auto":
        return back_end(kernels)(*args)
    reference = jax.jit(reference, inline=True)  # Traced once, for all of its uses.
    on_cuda = {"cuda": back_end("cuda")} if cuda else {}
    return lax.platform_dependent(*args, tpu=back_end("tpu"), default=reference, **on_cuda)


def vary_together(args: Any) -> Any:
    """Inside `shard_map`, marks all the arrays as varying wherever any of them does.

    JAX's own ops do this to their operands, and it sums a replicated weight's gradient.
    """
    everywhere = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(args)))

    def vary(x: jax.Array) -> jax.Array:
        missing = everywhere - jax.typeof(x).mat.varying
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(vary, args)


def unchecked(function: Function) -> Function:
    """For JAX's own kernels, which don't say how their results vary across a `shard_map`.

    JAX then takes the results not to vary. Axes that are still XLA's get a copy each.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return function
    whole = PartitionSpec()
    return jax.shard_map(function, in_specs=whole, out_specs=whole, check_vma=False)


def explicit_mesh(args: Any) -> AbstractMesh | None:
    """The mesh with explicit axes that any of the arrays lies on."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def result_type(shape: tuple[int, ...], dtype: DTypeLike, like: jax.Array) -> jax.ShapeDtypeStruct:
    """An `out_shape` that varies across a `shard_map` as `like` does."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(like).mat)
