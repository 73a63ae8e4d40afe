"""ATen ops restated so that they trace with sizes that only the data knows."""

from refimpl.decomps import (  # noqa: F401
    broadcasting,
    einsum,
    families,
    matmul,
    predicates,
    slicing,
    views,
)
from refimpl.decomps.registry import transcribes
from refimpl.decomps.table import decomposition_table

__all__ = ["decomposition_table", "transcribes"]
