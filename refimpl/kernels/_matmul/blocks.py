"""Block sizes for the tiled kernel."""

from typing import NamedTuple

import numpy as np

from refimpl.kernels._matmul.reference import Live, Product


class Blocks(NamedTuple):
    m: int
    k: int
    n: int


def choose_blocks(product: Product, dtype: np.dtype, live: Live) -> Blocks:
    return Blocks(min(product.m, 512), min(product.k, 512), min(product.n, 512))


def beats_xla(product: Product, dtype: np.dtype, live: Live) -> bool:
    return any(extent is not None for extent in live)
