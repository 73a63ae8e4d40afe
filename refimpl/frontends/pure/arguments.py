"""Checks a JAX call's arguments against what was traced."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from refimpl._torch_compat import Args, pytree
from refimpl.errors import RefimplError, TraceError
from refimpl.frontends.boundary import to_narrowed
from refimpl.frontends.lowered import Lowered
from refimpl.lowerings.dtypes import jax_dtype
from refimpl.padded import Padded, is_static
from refimpl.planning.symbols import TracedValue


def checked_tensor(name: str, value: object, traced: torch.Tensor) -> Padded:
    if not isinstance(value, Padded):
        if not isinstance(value, jax.Array | np.ndarray | np.generic | torch.Tensor | int | float):
            raise RefimplError(f"{name} was traced as a tensor, but is a {type(value).__name__}")
        value = Padded(value if isinstance(value, jax.Array) else to_narrowed(name, value))
    dtype = jax_dtype(traced.dtype)
    # int32 stands for int64, and float32 for float64, in arrays made outside x64 mode.
    narrowed = traced.dtype.itemsize >= 8 and value.dtype.kind == dtype.kind
    if value.dtype != dtype and not narrowed:
        raise RefimplError(f"{name} was traced as {traced.dtype}, but is {value.dtype}")
    fits = value.ndim == traced.ndim and all(
        not is_static(size) or not is_static(given) or size == given
        for size, given in zip(traced.shape, value.sizes, strict=True)
    )
    if not fits:
        raise RefimplError(
            f"{name} was traced with the shape {tuple(traced.shape)}, but has {value.shape}\n"
            "Name the dimensions that may vary in dynamic_shapes."
        )
    return Padded(value.data.astype(dtype), value.sizes)


def reject_hidden_arrays(args: Args, kwargs: object) -> None:
    """Tracing would take these for constants, and `apply` could never vary them."""
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, np.ndarray | jax.Array):
            raise TraceError(f"an example is a {type(leaf).__name__}: give to_jax torch tensors")
        parts = vars(leaf).values() if dataclasses.is_dataclass(leaf) else ()
        if any(isinstance(part, torch.Tensor) for part in parts):
            raise TraceError(
                f"an example is a {type(leaf).__name__} that holds tensors: pass them in a tuple "
                "or a dict, or register the class with torch.export.register_dataclass"
            )


def checked_names(kind: str, given: Mapping[str, object], expected: Sequence[str]) -> None:
    missing, unknown = sorted({*expected} - {*given}), sorted({*given} - {*expected})
    if missing or unknown:
        raise RefimplError(
            f"{kind} doesn't match the model's: missing {missing}, unknown {unknown}"
        )


class Arguments:
    """The model's own arguments, as the leaves that the graph takes."""

    def __init__(self, lowered: Lowered) -> None:
        self._spec = lowered.exported.call_spec.in_spec
        self._ranges = lowered.exported.range_constraints
        nodes = [lowered.placeholders[position] for position in lowered.user_inputs]
        self.names = [node.name for node in nodes]
        self._traced = [node.meta.get("val") for node in nodes]

    def examples(self) -> list[object]:
        """Abstract inputs for a first walk, with a dynamic dimension at its example's size."""
        return [
            Padded(jax.ShapeDtypeStruct(self._example_shape(x), jax_dtype(x.dtype)))  # type: ignore[arg-type]
            if isinstance(x, torch.Tensor)
            else jax.ShapeDtypeStruct((), jax_dtype(torch.int64))
            if isinstance(x, torch.SymInt)
            else None
            for x in self._traced
        ]

    def flattened(self, args: Args, kwargs: Mapping[str, object]) -> list[object]:
        """A `Padded` for each tensor. A Python value is part of the trace, and may be omitted."""
        traced_args, traced_kwargs = self._spec.unflatten(self._traced)
        if len(args) < len(traced_args) and len(args) == sum(map(_varies, traced_args)):
            given = iter(args)
            args = [next(given) if _varies(each) else each for each in traced_args]
        fixed = {name: each for name, each in traced_kwargs.items() if not _varies(each)}
        try:
            leaves = self._spec.flatten_up_to((tuple(args), fixed | dict(kwargs)))
        except (ValueError, TypeError) as error:
            raise RefimplError(
                f"the arguments aren't those that were traced ({', '.join(self.names)}): {error}"
            ) from None
        return list(map(_checked_leaf, self.names, leaves, self._traced))

    def _example_shape(self, traced: torch.Tensor) -> list[int]:
        hints = (
            size.node.hint if isinstance(size, torch.SymInt) else size for size in traced.shape
        )
        return [2 if hint is None else int(hint) for hint in hints]


def _varies(traced: TracedValue) -> bool:
    return any(isinstance(x, torch.Tensor | torch.SymInt) for x in pytree.tree_leaves(traced))


def _checked_leaf(name: str, value: object, traced: TracedValue) -> object:
    if isinstance(traced, torch.Tensor):
        return checked_tensor(name, value, traced)
    if isinstance(traced, torch.SymInt) or isinstance(value, jax.core.Tracer):
        # The runtime checks a traced value against the constant that it stands for.
        return jnp.asarray(value)
    if value is not traced and value != traced:
        raise RefimplError(
            f"{name} was traced as {traced!r}, but is {value!r}: pass it as a tensor to vary it"
        )
    return None
