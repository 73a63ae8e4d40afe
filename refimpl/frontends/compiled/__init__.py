"""`refimpl.compile`: PyTorch in, PyTorch out. Start at `CompiledFunction._run`."""

# Pickles name `CompiledFunction` in this module.
from refimpl.frontends.compiled.function import CompiledFunction, compile

__all__ = ["CompiledFunction", "compile"]
