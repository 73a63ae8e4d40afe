"""What refimpl raises. Each message names the op, the user's source line and the way out."""


class RefimplError(Exception):
    """The base of every error that refimpl raises."""


class TraceError(RefimplError):
    """The model's Python can't be captured as a graph."""


class UnsupportedError(RefimplError):
    """The graph holds something that has no lowering to JAX."""


class BoundError(RefimplError):
    """A run-time size has no bound, has passed it, or would need too much memory."""


class CheckError(RefimplError, RuntimeError):
    """Eager PyTorch would have raised at run time on these inputs."""
