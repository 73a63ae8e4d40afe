"""The grouped products as one JAX primitive, whose derivatives are the primitive again.

JAX can reverse neither a kernel nor a loop of run-time length. But each form is linear in both
operands, and its two transposes are other forms. So one small table gives forward mode, reverse
mode and every order of each, on every platform, where a `custom_vjp` would give only reverse mode.
"""

from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from refimpl.kernels._chip import multiplies
from refimpl.kernels._dispatch import Kernels, explicit_mesh, launch, supports, vary_together
from refimpl.kernels._grouped_matmul.blocks import MOST_ROWS
from refimpl.kernels._grouped_matmul.reference import Form, reference
from refimpl.kernels._grouped_matmul.tpu import grouped_on_tpu

_Arrays = TypeVar("_Arrays")

# For `c = form(a, b)`: the form and the operands that give a's gradient, and then b's.
_TRANSPOSES = {
    Form.PLAIN: ((Form.TRANSPOSED, "cb"), (Form.OUTER, "ac")),
    Form.TRANSPOSED: ((Form.PLAIN, "cb"), (Form.OUTER, "ca")),
    Form.OUTER: ((Form.TRANSPOSED, "bc"), (Form.PLAIN, "ac")),
}

# It runs its `body`, and takes its derivatives from its `product`.
grouped_p = Primitive("refimpl_grouped_matmul")


class GroupedProduct(NamedTuple):
    form: Form
    precision: str
    kernels: Kernels


def grouped_product(
    a: jax.Array, b: jax.Array, ends: jax.Array, *, form: Form, precision: str, kernels: Kernels
) -> jax.Array:
    """`a` and `b` have one dtype. `ends` is int32, never decreases and stays inside the buffer."""
    a, b, ends = vary_together(gathered((a, b, ends)))
    if not (a.size and b.size and ends.size):
        return lax.full_like(a, 0, shape=form.result_shape(a.shape, b.shape, len(ends)))
    kernels = kernels if supports("grouped_matmul", a.dtype) else "xla"
    return _bind(a, b, ends, GroupedProduct(form, precision, kernels))


def gathered(arrays: _Arrays) -> _Arrays:
    """On a mesh with explicit axes, each device gets all of each: any row may need any matrix."""
    mesh = explicit_mesh(arrays)
    return jax.reshard(arrays, NamedSharding(mesh, PartitionSpec())) if mesh else arrays


def _bind(a: jax.Array, b: jax.Array, ends: jax.Array, product: GroupedProduct) -> jax.Array:
    with jax.enable_x64(a.dtype.itemsize == 8):
        body = jax.make_jaxpr(_launch, static_argnums=3)(*map(jax.typeof, (a, b, ends)), product)
    return grouped_p.bind(a, b, ends, body=body, product=product)


def _launch(a: jax.Array, b: jax.Array, ends: jax.Array, product: GroupedProduct) -> jax.Array:
    form, precision, kernels = product
    xla = partial(reference, form=form, precision=precision)

    def kernel(a: jax.Array, b: jax.Array, ends: jax.Array, interpret: bool) -> jax.Array:
        if len(a) > MOST_ROWS or (kernels == "auto" and not multiplies(a.dtype)):
            return xla(a, b, ends)
        return grouped_on_tpu(a, b, ends, form, precision, interpret)

    return launch(kernel, xla, kernels, a, b, ends)


def _run(*operands: jax.Array, body: ClosedJaxpr, product: GroupedProduct) -> jax.Array:
    # The program may be lowered after the `enable_x64` block in which it is traced has ended.
    with jax.enable_x64(operands[0].dtype.itemsize == 8):
        return jax.core.eval_jaxpr(body.jaxpr, body.consts, *operands)[0]


def _transpose(
    c: Any, a: Any, b: Any, ends: jax.Array, *, product: GroupedProduct, **_: Any
) -> list[Any]:
    gradients: list[Any] = [None] * 3
    if not isinstance(c, ad.Zero):
        side = 0 if ad.is_undefined_primal(a) else 1
        form, names = _TRANSPOSES[product.form][side]
        left, right = ({"a": a, "b": b, "c": c}[name] for name in names)
        gradients[side] = _bind(left, right, ends, product._replace(form=form))
    return gradients


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    """One example after another, so that each pays for its own live rows alone."""
    batched = {
        i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def one(example: dict[int, jax.Array]) -> jax.Array:
        return grouped_p.bind(*(example.get(i, x) for i, x in enumerate(operands)), **params)

    return lax.map(one, gathered(batched)), 0


grouped_p.def_impl(jax.jit(_run, static_argnames=("body", "product")))
grouped_p.def_effectful_abstract_eval(lambda *_, body, product: (body.out_avals[0], body.effects))
ad.defjvp(
    grouped_p,
    lambda change, a, b, ends, **params: grouped_p.bind(change, b, ends, **params),
    lambda change, a, b, ends, **params: grouped_p.bind(a, change, ends, **params),
    None,
)
ad.primitive_transposes[grouped_p] = _transpose
batching.primitive_batchers[grouped_p] = _batch
mlir.register_lowering(grouped_p, mlir.lower_fun(_run, multiple_results=False))
