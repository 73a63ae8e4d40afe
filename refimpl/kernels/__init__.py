"""Pallas TPU kernels whose cost follows extents known only at run time. They import no torch."""

from refimpl.kernels import testing
from refimpl.kernels._attention import attention
from refimpl.kernels._batch_norm import batch_norm
from refimpl.kernels._grouped_matmul import grouped_matmul
from refimpl.kernels._matmul import matmul

__all__ = ["attention", "batch_norm", "grouped_matmul", "matmul", "testing"]
