"""The former home of the time model, which programs still import."""

from refimpl.kernels.testing import LIBTPU_VERSION, RATES, Cost, Rates, model

__all__ = ["LIBTPU_VERSION", "RATES", "Cost", "Rates", "model"]
