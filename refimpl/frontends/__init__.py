"""The ways in: `compile`, `to_jax`, `to_device` and the `torch.compile` backend."""
