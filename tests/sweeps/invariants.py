"""What to compare of results that mathematics, and PyTorch's documentation, leave open.

Singular vectors and eigenvectors are fixed only up to a phase, and eigenvalues up to their order.
"""

import torch
from torch.utils import _pytree as pytree


def _singular(left, values, right):
    k = values.shape[-1]
    product = (left[..., :k] * values.unsqueeze(-2)) @ right[..., :k, :]
    # A gradient through the vectors past the first k would depend on which ones were chosen.
    grams = left.mH @ left, right @ right.mH
    return values, product, *(x[..., :k, :k] for x in grams), *(x.detach() for x in grams)


def _hermitian(values, vectors):
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors


def _unordered(values):
    # Conjugate pairs tie in their real parts, so the key takes in some of the imaginary part.
    return values.gather(-1, (values.real + values.imag / torch.pi).argsort())


def _general(values, vectors):
    product = (vectors * values.unsqueeze(-2)) @ vectors.inverse()
    return _unordered(values), product, vectors.norm(dim=-2)


_INVARIANTS = {
    "linalg.eig": _general,
    "linalg.eigh": _hermitian,
    "linalg.eigvals": _unordered,
    "linalg.svd": _singular,
    "svd": lambda left, values, right: _singular(left, values, right.mH),
}


def comparable(name, results):
    return _INVARIANTS[name](*pytree.tree_leaves(results)) if name in _INVARIANTS else results
