"""ATen ops as JAX functions on padded buffers. Importing a family registers its ops."""

import importlib
import pkgutil

from refimpl.lowerings.registry import BUILT_IN, LOWERINGS, lowers

__all__ = ["lowers"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

BUILT_IN.update(LOWERINGS)
