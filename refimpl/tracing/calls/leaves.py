"""Adds to a leaf's `.grad`, even where only the data knows whether a gradient reaches it."""

import torch
from torch import SymBool, Tensor

from refimpl.tracing.calls.optimisers import as_tensor
from refimpl.tracing.recording.recorder import Recorder


def accumulate(recorder: Recorder, leaf: Tensor, gradient: Tensor, reached: bool | SymBool) -> None:
    """`gradient` is all zeros unless it has `reached` the leaf. No path is taken either way."""
    held = recorder.aliases.gradients
    with torch.no_grad(), held.without_asking():
        old = leaf.grad
        was_there = old is not None and held.is_there(leaf)
        if old is not None and was_there is True:
            old += gradient
            return
        if old is not None:
            gradient = old.copy_(torch.where(as_tensor(was_there), old + gradient, gradient))
        leaf.grad = gradient
    if reached is not True:
        held.put(leaf, gradient, reached if was_there is False else reached | was_there)
