"""Where torch keeps the backward passes and the hooks that users write."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Function

from refimpl._torch_compat.names import OpOverload

Hook = Callable[..., Any]


def backward_of(function: type[Function]) -> Hook:
    written = function.backward if function.vjp is Function.vjp else function.vjp
    if getattr(function, "boxed_grads_call", False):
        return lambda context, *gradients: written(context, list(gradients))
    return written


def is_once_differentiable(backward: Hook) -> bool:
    code = getattr(backward, "__code__", None)
    return code is not None and code.co_qualname.startswith("once_differentiable.")


def registered_backward(op: OpOverload) -> tuple[Hook | None, Hook] | None:
    """The `setup_context` and the `backward` of the last `register_autograd` for `op`."""
    name = f"GeneratedBackwardFor_{op.namespace}_{op._opname}_{op._overloadname}"
    for function in reversed(Function.__subclasses__()):
        if function.__name__ == name:
            held = inspect.getclosurevars(function.backward).nonlocals
            if "orig_backward" in held:
                held = inspect.getclosurevars(held["orig_backward"]).nonlocals
            info = held["info"]
            return info._backward_fn and (info._setup_context_fn, info._backward_fn)
    return None


def gradient_hooks_of(tensor: torch.Tensor) -> tuple[list[Hook], list[Hook]]:
    """Those that are given its gradient, and those that run once `.grad` has it."""
    with torch._C.DisableTorchFunction():
        before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def has_old_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._get_backward_hooks()[1])
