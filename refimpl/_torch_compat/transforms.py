"""The wrappers and the levels of `torch.func`, of forward mode, and of autograd's older `vmap`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

# The older `vmap` allows no more.
_OLD_LEVELS = 64

is_func_wrapper = _functorch.is_functorch_wrapped_tensor
# Untyped, as torch's stubs have no class for a layer.
_pop_layer = getattr(_functorch, "pop_dynamic_layer_stack")  # noqa: B009
_push_layer = getattr(_functorch, "push_dynamic_layer_stack")  # noqa: B009


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_functionalized() -> bool:
    kind = _functorch.TransformType.Functionalize
    return any(each.key() == kind for each in _functorch.get_interpreter_stack() or ())


def is_batched(tensor: Tensor) -> bool:
    """By either `vmap`, at any level."""
    while is_func_wrapper(tensor) and not _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return is_func_wrapper(tensor) or _functorch.is_legacy_batchedtensor(tensor)


def first_example(tensor: Tensor) -> tuple[Tensor, bool]:
    """The plain tensor under all wrappers, at the start of each batch, and whether any level of it
    requires a gradient. Call it with the transforms suspended."""
    if not is_func_wrapper(tensor):
        return tensor.detach(), tensor.requires_grad
    plain, requires_grad = first_example(_functorch.get_unwrapped(tensor))
    if _functorch.is_batchedtensor(tensor):
        dim = _functorch.maybe_get_bdim(tensor)
        plain = plain.select(dim, 0) if plain.shape[dim] else plain.sum(dim, dtype=plain.dtype)
    return plain, requires_grad or tensor.requires_grad


class Suspension:
    """Sets the running `torch.func` transforms aside while it is entered."""

    def __enter__(self) -> "Suspension":
        self._layers = [_pop_layer() for _ in _functorch.get_interpreter_stack() or ()]
        return self

    def __exit__(self, *error: object) -> None:
        while self._layers:
            _push_layer(self._layers.pop())

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


def old_batch_level(tensor: Tensor) -> int:
    """The innermost at which `is_grads_batched` has batched it, or 0."""
    levels = reversed(range(1, _OLD_LEVELS)) if _functorch.is_legacy_batchedtensor(tensor) else ()
    return next((x for x in levels if torch._remove_batch_dim(tensor, x, 0, 0).shape[0]), 0)


def without_old_batch(tensor: Tensor, level: int) -> Tensor:
    """With its batch at that level as its first dimension."""
    return torch._remove_batch_dim(tensor, level, 0, 0)


def with_old_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)
