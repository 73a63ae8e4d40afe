"""Run unedited PyTorch models with data-dependent shapes on JAX and TPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from refimpl.errors import BoundError, CheckError, RefimplError, TraceError, UnsupportedError

if _TYPE_CHECKING:
    from refimpl import kernels
    from refimpl.decomps import decomposition_table, transcribes
    from refimpl.frontends.boundary import count_transfers
    from refimpl.frontends.compiled import compile
    from refimpl.frontends.device.placing import to_device
    from refimpl.frontends.pure.net import to_jax
    from refimpl.lowerings import lowers
    from refimpl.padded import Padded
    from refimpl.tracing import trace

__all__ = [
    "BoundError",
    "CheckError",
    "Padded",
    "RefimplError",
    "TraceError",
    "UnsupportedError",
    "compile",
    "count_transfers",
    "decomposition_table",
    "kernels",
    "lowers",
    "to_device",
    "to_jax",
    "trace",
    "transcribes",
]

# Loaded on first use, so that tracing needs no JAX and the kernels need no torch.
_HOMES = {
    # Through effects, which registers all that a deserialised program returns.
    "Padded": "refimpl.effects",
    "compile": "refimpl.frontends.compiled",
    "count_transfers": "refimpl.frontends.boundary",
    "decomposition_table": "refimpl.decomps",
    "lowers": "refimpl.lowerings",
    "to_device": "refimpl.frontends.device.placing",
    "to_jax": "refimpl.frontends.pure.net",
    "trace": "refimpl.tracing",
    "transcribes": "refimpl.decomps",
}


def __getattr__(name: str) -> object:
    if name == "kernels":
        return _import_module("refimpl.kernels")
    if name in _HOMES:
        return getattr(_import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'refimpl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
