import os

import pytest

# Set before JAX starts. The tests' programs are tiny, so compiling them is all of their cost.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0 "
    + os.environ.get("XLA_FLAGS", "")
)
# Tests patch the lowering and lower for other platforms, and a stored program would ignore both.
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def eagers_formula():
    """The CPU's fused attention ends the process on some empty operands, and has one derivative."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.fixture
def precision_flags():
    """Puts them back. Parents come first, since setting one may set its children."""
    import torch
    from torch import backends

    from refimpl.lowerings.precision import current_precision

    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    families = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv
    owners = backends, cudnn, *families
    snapshot, saved = current_precision(), [owner.fp32_precision for owner in owners]
    yield
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = True
    for owner, value in zip(owners, saved, strict=True):
        owner.fp32_precision = value
    assert current_precision() == snapshot
