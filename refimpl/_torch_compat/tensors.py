"""A tensor's memory, dispatch keys and private attributes, and those of a fake."""

from typing import Any

import torch

from refimpl._torch_compat.names import DispatchKey, DispatchKeySet, FakeTensor, storage_address

PARAMETER_MARK = "_is_param"
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# The attributes in which a fake remembers the sizes and values that ops made from it.
FAKE_MEMOS = ("nonzero_memo", "item_memo", "unique_memo", "unique_consecutive_memo")
_MARKS = ("_is_", "_dynamo", "_has_dynamo")
_OF_FAKES = {*FakeTensor.__annotations__, "_debug_trace"}

# No kernel has this key, and it lies below the Python one. `plain.data = tensor` copies every key
# but that one, and calls no hook: with this key, ops on such a tensor raise rather than read it.
_NO_KERNEL = DispatchKeySet(torch._C._dispatch_key_parse("CustomRNGKeyId"))
_ABOVE_KERNELS = (
    _NO_KERNEL | DispatchKeySet(DispatchKey.Python) | DispatchKeySet(DispatchKey.ADInplaceOrView)
)
no_torch_function = torch._C._disabled_torch_function_impl


def on_storage() -> Any:
    """A context in which ops on a tensor subclass run torch's own kernels on its storage."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


def subclass_over(cls: Any, plain: torch.Tensor) -> Any:
    """An instance of `cls`, which has a `__torch_dispatch__`, over the storage of `plain`."""
    tensor = torch.Tensor._make_wrapper_subclass(
        cls, (), dtype=plain.dtype, _extra_dispatch_keys=_NO_KERNEL
    )
    with on_storage():
        tensor.set_(plain.untyped_storage(), plain.storage_offset(), plain.shape, plain.stride())
    return with_bits_of(plain, tensor)


def subclass_view(cls: Any, view: torch.Tensor) -> object:
    """The same for a view that was taken of such an instance `on_storage`, and so has its keys."""
    return torch.Tensor._make_subclass(cls, view)


def with_bits_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, lazily conjugated or negated if `model` is."""
    if model.is_conj() or model.is_neg():
        torch._C._set_conj(tensor, model.is_conj())
        torch._C._set_neg(tensor, model.is_neg())
    return tensor


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """`isinstance(tensor, nn.Parameter)` then holds, whatever its class."""
    setattr(tensor, PARAMETER_MARK, True)


def copy_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for name in TENSOR_HOOKS:
        if (hooks := getattr(source, name)) is not None:
            setattr(target, name, hooks)


def attributes_of(tensor: torch.Tensor) -> dict[str, object]:
    """Those that a model has set: not a fake's own, nor the marks of torch and transformers."""
    is_fake = isinstance(tensor, FakeTensor)
    return {
        name: value
        for name, value in vars(tensor).items()
        if not (name.startswith(_MARKS) or (is_fake and (name in _OF_FAKES or "_memo" in name)))
    }


def address_of(tensor: torch.Tensor) -> int:
    """`data_ptr()` without its side effects, such as giving a lazy clone memory of its own."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1


def has_symbolic_layout(fake: FakeTensor) -> bool:
    return fake._has_symbolic_sizes_strides
