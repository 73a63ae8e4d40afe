"""What the model does to the autograd state of its caller's tensors, which each call repeats."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from refimpl.tracing.autograd.deferring import packed_callable
from refimpl.tracing.autograd.hooks import TensorHooks
from refimpl.tracing.inputs import Input
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.objects import Packer, Parts

Update = tuple[Tensor, bool | None, Sequence[Any]]


def updates(recorder: Recorder, leaves: Sequence[Input]) -> list[Update]:
    """Each tensor, with its new `requires_grad` or None, and its new hooks."""
    stand_ins = (x for x in leaves if x.first is not None)
    flags = ((x, recorder.flags.get(id(x.value), x.example.requires_grad)) for x in stand_ins)
    found: list[Update] = [
        (x.value, flag, ()) for x, flag in flags if flag != x.example.requires_grad
    ]
    for each in recorder.tape.hooks.values():
        if isinstance(each, TensorHooks) and each.are_callers and each.hooks:
            found.append((each.tensor, None, list(each.hooks.values())))
    return found


def with_updates(outputs: object, found: Sequence[Update], packer: Packer) -> Parts:
    packed = [
        (packer.pack(x), flag, [packed_callable(packer, hook) for hook in hooks])
        for x, flag, hooks in found
    ]
    return Parts([outputs, packed], _update)


def _update(values: Any) -> object:
    outputs, found = values
    for tensor, flag, hooks in found:
        if flag is not None:
            tensor.requires_grad_(flag)
        for hook in hooks:
            tensor.register_hook(hook)
    return outputs
