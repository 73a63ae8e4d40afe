"""`refimpl.compile`: PyTorch in, PyTorch out. Start at `CompiledFunction.__call__`."""

# Pickles name `CompiledFunction` in this module.
from refimpl.frontends.compiled.function import CompiledFunction, compile

__all__ = ["CompiledFunction", "compile"]
