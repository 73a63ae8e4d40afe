"""The op that holds a hand-written backward pass, and how torch runs it.

    custom_backward(body, name, count, sources, *values, *inputs, *saved) -> values

It returns its `count` values unchanged. Their gradients go to `body(*gradients, *values, *saved)`,
which gives one for each of the `sources` inputs. The forward pass stays outside, as ordinary ops.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refimpl._torch_compat import DispatchKey, HigherOrderOperator

# In the name of each body.
BACKWARD = "backward"


class BackwardOperands(NamedTuple):
    values: Sequence[Any]
    inputs: Sequence[Any]
    saved: Sequence[Any]

    @classmethod
    def of(cls, *args: Any) -> "BackwardOperands":
        _body, _name, count, sources, *flat = args
        return cls(flat[:count], flat[count : count + sources], flat[count + sources :])


class _CustomBackward(HigherOrderOperator):
    def __call__(self, *args: object) -> object:
        return super().__call__(*args)


custom_backward = _CustomBackward("refimpl_custom_backward")


class _InTorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        values, _, saved = BackwardOperands.of(*args)
        results = tuple(x.clone() for x in values)
        ctx.body, ctx.numbers = args[0], [None if torch.is_tensor(x) else x for x in saved]
        ctx.save_for_backward(*results, *(x if torch.is_tensor(x) else None for x in saved))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        count = len(gradients)
        pairs = zip(ctx.saved_tensors, [None] * count + ctx.numbers, strict=True)
        read = [number if x is None else x for x, number in pairs]
        with torch.enable_grad():  # The body may take a gradient itself.
            found = ctx.body(*(x.contiguous() for x in gradients), *read)
        found = found if torch.is_grad_enabled() else [x.detach() for x in found]
        return *[None] * (4 + count), *found, *[None] * len(ctx.numbers)


custom_backward.py_impl(DispatchKey.Autograd)(_InTorch.apply)
custom_backward.py_impl(DispatchKey.CompositeExplicitAutograd)(_InTorch.apply)
