"""The ways in: `compile`, `to_jax` and the `torch.compile` backend."""
