"""Makes XLA compute a value just once on a CPU, where it would fuse it into each of its readers.

That backend drops an `optimization_barrier` before it fuses, but leaves a call that says so.
"""

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

once_p = Primitive("refimpl_once")


def computed_once(x: jax.Array) -> jax.Array:
    return once_p.bind(x)


def _through_a_call(x: jax.Array) -> jax.Array:
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(x), inlineable="false")


once_p.def_impl(lambda x: x)
once_p.def_abstract_eval(lambda x: x)
ad.defjvp(once_p, lambda tangent, x: tangent)
ad.primitive_transposes[once_p] = lambda cotangent, x: [cotangent]
batching.defvectorized(once_p)
mlir.register_lowering(once_p, lambda context, x: [x])
mlir.register_lowering(once_p, mlir.lower_fun(_through_a_call, False), platform="cpu")
