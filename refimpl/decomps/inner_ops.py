"""Ops that a transcription calls for the runtime's sake, where ATen has none to say the same.

Only a table that keeps one by name leaves it in a graph, so `trace` gives none of them.
"""

import torch
from torch import Tensor

from refimpl._torch_compat import OpOverload
from refimpl.decomps.registry import Rule, shape_rule, transcribes

_LIBRARY = torch.library.Library("refimpl", "FRAGMENT")

INNER_OPS: set[OpOverload] = set()


def inner_op(schema: str, meaning: Rule) -> OpOverload:
    """Defines an op with no effect and no randomness. `meaning` computes it from ATen's ops."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, meaning, "CompositeImplicitAutograd")
    # Autocast has dealt with the op that the user called, and would otherwise open this one.
    for key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    op = getattr(torch.ops.refimpl, name).default
    transcribes(op)(meaning)
    INNER_OPS.add(op)
    return op


# `x` itself. `explain()` lists the user's op under `text`.
noted = inner_op("noted(Tensor x, str text) -> Tensor", lambda x, text: x)


@shape_rule(noted)
def noted_shape(x: Tensor, text: str) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride())
