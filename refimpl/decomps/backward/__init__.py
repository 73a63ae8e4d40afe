"""ATen's backward ops, which hand-written backward passes and `torch.nn.grad` call.

JAX differentiates a model, so a graph holds one of these only where the model called it by name.
"""

from refimpl.decomps.backward import formulas, norms  # noqa: F401
