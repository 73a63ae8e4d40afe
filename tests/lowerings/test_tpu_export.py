import jax
import torch
from torch import linalg

import refimpl
from tests import harness
from tests.lowerings.selections import randn


def test_sorts_counts_transforms_and_factorisations_lower_for_a_tpu():
    def many(x, keep):
        v = x[keep]
        square = v @ v.T
        return (
            (v.topk(2, 0), v.unique(dim=0), torch.searchsorted(v[:, 0], x), v.cummax(0)),
            (torch.fft.rfft(v, dim=0), linalg.svd(v), linalg.qr(v)),
            (linalg.eigh(square), linalg.cholesky(square), linalg.solve(square, v)),
        )

    args = randn(4, 3), harness.first(3, of=4)
    net = refimpl.to_jax(many, args, kernels="xla")
    export = jax.export.export(jax.jit(net.apply), platforms=["tpu"])
    module = export({}, {}, *harness.to_jax_args(args)).mlir_module()
    assert "stablehlo.fft" in module
    assert "lapack" not in module
    assert "callback" not in module
