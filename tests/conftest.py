import os

import pytest

# Set before JAX starts. The tests' programs are tiny, so compiling them is all of their cost.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0 "
    + os.environ.get("XLA_FLAGS", "")
)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
