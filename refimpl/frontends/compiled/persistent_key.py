"""Describes what, beside its graph, a lowered program depends on, alike in every process."""

import hashlib
import sys
from collections.abc import Container
from pathlib import Path

import jax
import jaxlib
import numpy as np
import sympy
import torch
from jax.extend.backend import get_backend
from torch.fx.node import Target

from refimpl.lowerings import BUILT_IN
from refimpl.lowerings.registry import LOWERINGS
from refimpl.planning.machines import is_enabled, machine_for
from refimpl.runtime import layer_loops, narrowing, repeated_layers

# These say where things are kept or logged, and differ between processes that lower alike.
_WITHOUT_EFFECT = ("cache", "_log", "dump")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


# Read on import, since the files may be edited while this process still runs the old code.
_SOURCE = digest(*map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))


def surroundings() -> list[object]:
    flags, backend = jax.config.values.items(), get_backend()
    return [
        (_SOURCE, sys.version, [x.__version__ for x in (jax, jaxlib, np, sympy, torch)]),
        (backend.platform, backend.platform_version, jax.devices()[0].device_kind),
        sorted((name, repr(x)) for name, x in flags if not any(map(name.count, _WITHOUT_EFFECT))),
        (is_enabled(), machine_for(backend.platform), narrowing.ENABLED),
        (torch.get_default_dtype(), repeated_layers.LEAST_SAVED, layer_loops.LEAST_WORK),
    ]


def lowered_by_user(used: Container[Target]) -> list[Target]:
    """Such a lowering may read anything, so no key could tell when it has changed.

    One that replaces the library's counts even if it isn't `used`: planning brings in other ops.
    """
    changed = (op for op, lowering in LOWERINGS.items() if lowering is not BUILT_IN.get(op))
    return [op for op in changed if op in used or op in BUILT_IN]
