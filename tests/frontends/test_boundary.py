import jax
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import refimpl
from refimpl.frontends import boundary
from tests.harness import first, scattered


@pytest.mark.parametrize("is_host_memory", [True, False], ids=["as on a CPU", "as on a TPU"])
def test_only_live_elements_are_downloaded(is_host_memory, monkeypatch):
    monkeypatch.setattr(boundary, "is_in_host_memory", lambda array: is_host_memory)
    x, fast = torch.randn(512, 8), refimpl.compile(lambda x, rows, columns: x[rows][:, columns])
    for rows, columns in [(0, 8), (1, 8), (11, 8), (5, 3), (512, 8)]:
        args = x, scattered(rows, of=512), scattered(columns, of=8)
        with refimpl.count_transfers() as moved:
            found = fast(*args)
        assert_close(found, x[args[1]][:, args[2]])
        assert moved.to_device == sum(each.nbytes for each in args)
        assert found.nbytes <= moved.to_host <= found.nbytes + 64


def test_counters_nest_and_stop():
    fast = refimpl.compile(torch.sin)
    with refimpl.count_transfers() as outer:
        fast(torch.ones(2))
        with refimpl.count_transfers() as inner:
            fast(torch.ones(2))
    fast(torch.ones(2))
    assert (outer.to_device, outer.to_host, inner.to_device, inner.to_host) == (16, 16, 8, 8)


@pytest.fixture(params=["cpu", "cuda"])
def dlpack_device(request, monkeypatch):
    """Without a GPU, the host's tensors take the way that a GPU's would."""
    if request.param == "cpu":
        monkeypatch.setattr(boundary, "by_dlpack", lambda device: True)
    elif not (torch.cuda.is_available() and jax.default_backend() == "gpu"):
        pytest.skip("needs a GPU that both torch and JAX can use")
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_cross_by_dlpack_never_touch_the_host(dlpack_device, dtype):
    layer = nn.Linear(64, 64).to(dlpack_device, dtype)

    def model(x, keep):
        return layer(x[keep])

    fast = refimpl.compile(model, dynamic_shapes=({0: Dim("rows")},) * 2)
    for rows in (20, 24):
        x = torch.randn(64, rows).to(dlpack_device, dtype).T.requires_grad_()
        args, sources = (x, first(9, of=rows).to(dlpack_device)), [x, layer.weight]
        with refimpl.count_transfers() as moved:
            found = fast(*args)
            gradients = torch.autograd.grad(found.sum(), sources)
        assert moved.to_device + moved.to_host <= 64
        assert_close(
            (found, gradients), (model(*args), torch.autograd.grad(model(*args).sum(), sources))
        )
        layer.weight.data.mul_(2)


def test_cuda_autocast_is_part_of_the_cache_key():
    fast = refimpl.compile(torch.sin)
    fast(torch.ones(2))
    torch.set_autocast_enabled("cuda", True)
    try:
        fast(torch.ones(2))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert "CUDA autocast changed" in fast.explain()
