"""Adds to a leaf's `.grad`, even where only the data knows whether a gradient reaches it."""

import torch
from torch import SymBool, Tensor

from refimpl.tracing.calls.optimisers import as_tensor
from refimpl.tracing.recording.recorder import Recorder


def accumulate(recorder: Recorder, leaf: Tensor, gradient: Tensor, reached: bool | SymBool) -> None:
    """`gradient` is all zeros unless it has `reached` the leaf. No path is taken either way."""
    held = recorder.aliases.gradients
    if id(leaf) in held.sparse:
        raise recorder.refusal(
            "backward() reaches a table with sparse=True, and a graph can't make a sparse gradient",
            "Leave sparse=True out, or compile only the model and call backward() outside.",
        )
    with held.without_asking():
        old = leaf.grad
    was_there = old is not None and held.is_there(leaf)
    total = gradient.clone() if old is None else old + gradient
    if isinstance(was_there, SymBool):
        total = torch.where(as_tensor(was_there), total, gradient)
    # With `create_graph`, eager leaves the old gradient's tensor as it is.
    if old is not None and not torch.is_grad_enabled():
        total = old.copy_(total)
    leaf.grad = total
    if isinstance(reached, SymBool) and was_there is not True:
        held.put(leaf, total, reached | was_there if isinstance(was_there, SymBool) else reached)
