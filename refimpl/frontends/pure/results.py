"""Turns a walk's results into what `net.apply` returns, where a failure can't pass for a result."""

from collections import OrderedDict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from refimpl._torch_compat import pytree
from refimpl.effects import NamedOutputs
from refimpl.lowerings.dtypes import is_complex, is_inexact
from refimpl.padded import Padded, filled, is_static, padded_dims, resized

_LARGE = 2**18


def _public(x: Padded) -> jax.Array | Padded:
    if not padded_dims(x):
        return x.data
    sizes = [
        size if is_static(size) else jnp.clip(size, 0, capacity)
        for size, capacity in zip(x.sizes, x.shape, strict=True)
    ]
    return filled(Padded(x.data, sizes), 0)


@jax.custom_jvp
def _spoilt_unless(ok: jax.Array, data: jax.Array) -> jax.Array:
    if data.size < _LARGE:
        return jnp.where(ok, data, jnp.nan)
    # A loop of no steps leaves a buffer in place, where a select would read and write all of it.
    return lax.fori_loop(0, (~ok).astype(jnp.int32), lambda _, data: data * jnp.nan, data)


# A product, where a select would give a failed step a plausible gradient of zero.
_spoilt_unless.defjvps(
    None, lambda change, _, ok, data: change * jnp.where(ok, jnp.ones((), data.dtype), jnp.nan)
)


def to_output(ok: jax.Array | None, result: object) -> object:
    if not isinstance(result, Padded | jax.Array):
        return result
    result = result if isinstance(result, Padded) else Padded(result)
    data = result.data
    if ok is not None and is_complex(data.dtype):
        data = jnp.where(ok, data, jnp.nan)
    elif ok is not None and is_inexact(data.dtype):
        data = _spoilt_unless(ok, data)
    return _public(Padded(data, result.sizes))


def kept_or_updated(ok: jax.Array | None, old: Padded, new: Padded) -> jax.Array | Padded:
    data = resized(new.data, old.shape)
    return _public(Padded(data if ok is None else jnp.where(ok, data, old.data), old.sizes))


def to_jax_tree(spec: pytree.TreeSpec, leaves: Sequence[object]) -> object:
    """Rebuilds torch's pytree from containers that JAX knows. A string is no array, so it goes."""
    remaining = iter(leaves)

    def build(spec: pytree.TreeSpec) -> object:
        if spec.is_leaf():
            leaf = next(remaining)
            return leaf if isinstance(leaf, Padded | jax.Array | int | float | complex) else None
        children = [build(child) for child in spec.children()]
        if spec.type in (tuple, list):
            return spec.type(children)
        if spec.type in (dict, OrderedDict):
            return spec.type(zip(spec.context, children, strict=True))
        one_level = pytree.TreeSpec(
            spec.type, spec.context, [pytree.treespec_leaf()] * len(children)
        )
        container = one_level.unflatten(children)
        names = getattr(container, "_fields", None) or getattr(container, "__match_args__", None)
        if pytree.tree_is_leaf(container):
            names = list(getattr(container, "__dict__", ()))
        elif not isinstance(container, tuple):
            paths = pytree.tree_flatten_with_path(container, is_leaf=lambda x: x is not container)[
                0
            ]
            names = [str(getattr(key, "name", getattr(key, "key", key))) for (key,), _ in paths]
        return NamedOutputs.tree_unflatten(names or (), children)

    return build(spec)
