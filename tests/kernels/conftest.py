import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests spend their time compiling interpreted kernels, and almost none running them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
