"""Checks a kernel without a TPU: the real TPU compiler, run offline, and a model of its time."""

from refimpl.kernels.testing._compiler import (
    CHIPS,
    DEVICE_KINDS,
    LIBTPU,
    LIBTPU_VERSION,
    NO_COMPILER,
    Compiled,
    Program,
    compile_for_tpu,
    program,
    skips_compiling,
    targeting,
)
from refimpl.kernels.testing._time_model import RATES, Cost, Rates, model

__all__ = [
    "CHIPS",
    "DEVICE_KINDS",
    "LIBTPU",
    "LIBTPU_VERSION",
    "NO_COMPILER",
    "RATES",
    "Compiled",
    "Cost",
    "Program",
    "Rates",
    "compile_for_tpu",
    "model",
    "program",
    "skips_compiling",
    "targeting",
]
