"""Slices at a run-time place that is never negative, so JAX needn't add ops to wrap it round."""

from functools import partial

from jax import lax

entry = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
sliced = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
updated = partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)
