"""Pallas TPU kernels whose cost follows extents known only at run time. They import no torch."""

from refimpl.kernels._batch_norm import batch_norm
from refimpl.kernels._matmul import matmul

__all__ = ["batch_norm", "matmul"]
