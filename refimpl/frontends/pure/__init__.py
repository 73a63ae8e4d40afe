"""`refimpl.to_jax`: a model as a pure JAX function."""
