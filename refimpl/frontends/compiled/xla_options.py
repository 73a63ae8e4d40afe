"""What XLA is told when it compiles a training step or a backward pass for a CPU."""

from functools import cache
from typing import Any

import jax
import numpy as np

# Each call allocates its temporaries anew, by default in one block. glibc keeps a freed block for
# reuse only up to 32 MiB, and a larger one's fresh pages can cost a fifth of the step.
_IN_BLOCKS, BLOCK_BYTES = "xla_multiheap_size_constraint_per_heap", 16 * 2**20

_FOR_A_CPU: dict[str, Any] = {
    # Without it, XLA copies a donated buffer whose new value is computed for two readers.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    _IN_BLOCKS: BLOCK_BYTES,
    # That pass drops the barrier before a checkpointed block's second run. XLA would then reuse
    # the first run's values, or start every block's at once.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def cpu_options(in_blocks: bool = False) -> dict[str, Any]:
    """For a `jit` that no other one calls. XLA warns of each buffer that outgrows a block."""
    names = [name for name in _FOR_A_CPU if in_blocks or name != _IN_BLOCKS]
    return {name: _FOR_A_CPU[name] for name in names if _is_known(name)}


@cache
def _is_known(name: str) -> bool:
    """XLA doesn't promise to keep an option."""
    try:
        jax.jit(jax.lax.optimization_barrier).lower(np.float32(0)).compile({name: _FOR_A_CPU[name]})
    except jax.errors.JaxRuntimeError:
        return False
    return True
