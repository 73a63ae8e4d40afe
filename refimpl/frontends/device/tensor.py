"""The class of device tensors, with each of torch's ways to reach a tensor's values."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jax.sharding import Sharding
from torch import Tensor, nn

from refimpl._torch_compat import (
    PARAMETER_MARK,
    Args,
    DispatchKey,
    Kwargs,
    OpOverload,
    has_kernel_for,
    is_mutable,
    no_torch_function,
    on_storage,
    run_composite,
    subclass_over,
    subclass_view,
)
from refimpl.frontends.boundary import own_settings, upload
from refimpl.frontends.device import views
from refimpl.frontends.device.dispatch import EagerCall
from refimpl.frontends.device.memory import (
    DeviceMemory,
    attach,
    borrowed,
    holding,
    memory_of,
    over,
    storage_of,
)
from refimpl.frontends.device.optimiser_state import follow_running_optimiser
from refimpl.frontends.device.optimisers import restated
from refimpl.frontends.device.sparse_updates import BY_ROWS
from refimpl.frontends.device.values import DeviceValue
from refimpl.frontends.failures import naming_buffers
from refimpl.lowerings.dtypes import exact_dtype

aten = torch.ops.aten

_UNTAGGED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.is_set_to.default}
_UNTAGGED_VIEWS |= {aten.unsafe_split_with_sizes.default, aten.is_same_size.default}
_CHANGE_STORAGE = (aten.set_, aten.resize_, aten.resize_as_)
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]


def _unless_traced(method: Callable[..., object]) -> Any:
    """A trace must see the call, and would otherwise freeze the values that it reads."""

    @functools.wraps(method)
    def chosen(self: Tensor, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_exporting():
            return getattr(Tensor, method.__name__)(self, *args, **kwargs)
        return method(self, *args, **kwargs)

    return chosen


def _on(plain: Callable[[Tensor], Tensor], name: str) -> Any:
    """A method that would bypass the dispatcher, and so find the host's copy out of date."""

    def method(self: Tensor, /, *args: object, **kwargs: object) -> object:
        stand_in = plain(self)
        if self.requires_grad:
            stand_in.requires_grad_()
        result = getattr(stand_in, name)(*args, **kwargs)
        return self if result is stand_in else result

    method.__name__ = name
    return _unless_traced(method)


def _only_element(tensor: Tensor) -> Tensor:
    """Overloads are tried by converting their arguments, so a refusal must download nothing."""
    if tensor.numel() == 1:
        return views.host_copy(tensor)
    return _blank_like(tensor).new_zeros(()).expand(tensor.shape)


def _blank_like(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


class DeviceTensor(Tensor):
    """It reports the CPU as its device, so that it mixes with plain tensors in unedited code."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if len(types) > 1:
            return NotImplemented
        return _handler(op)(*args, **(kwargs or {}))

    tolist = _on(views.host_copy, "tolist")
    # `torch.tensor([loss, ...])` calls these with `__torch_dispatch__` switched off.
    __bool__ = _on(_only_element, "__bool__")
    __int__ = _on(_only_element, "__int__")
    __index__ = _on(_only_element, "__index__")
    __float__ = _on(_only_element, "__float__")
    __complex__ = _on(_only_element, "__complex__")
    new = _on(_blank_like, "new")
    new_tensor = _on(_blank_like, "new_tensor")
    numpy = _on(borrowed, "numpy")
    data_ptr = _on(borrowed, "data_ptr")
    const_data_ptr = _on(borrowed, "const_data_ptr")
    untyped_storage = _on(borrowed, "untyped_storage")
    apply_ = _on(borrowed, "apply_")
    __dlpack__ = _on(borrowed, "__dlpack__")
    # Newer readers of DLPack call this table of C functions in place of `__dlpack__`.
    __dlpack_c_exchange_api__ = __c_dlpack_exchange_api__ = None

    @_unless_traced
    def map_(self, tensor: Tensor, function: Any) -> Tensor:
        borrowed(self).map_(tensor.as_subclass(Tensor), function)
        return self

    @_unless_traced
    def as_subclass(self, cls: type) -> Tensor:
        """A plain alias, with no history."""
        return self.view_as(self) if cls is DeviceTensor else borrowed(self).as_subclass(cls)

    def share_memory_(self) -> Tensor:
        storage = storage_of(self)
        memory: DeviceMemory = storage.memory  # type: ignore[attr-defined]
        memory.to_host(storage)
        storage.share_memory_()
        memory.written_on_host()
        memory.is_adopted = True
        return self

    def is_shared(self) -> bool:
        return storage_of(self).is_shared()

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if not torch.compiler.is_exporting() and isinstance(value, Tensor):
            value = _adopted(value, like=self)
        _set_data(self, value)

    @_unless_traced
    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.ndim else object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        if torch.compiler.is_exporting():
            return f"DeviceTensor(size={tuple(self.shape)}, dtype={self.dtype})"
        text = repr(self._as(views.host_copy(self)))
        if self.grad_fn is None:
            return text
        return text.replace("requires_grad=True", f"grad_fn=<{self.grad_fn.name()}>")

    @_unless_traced
    def __reduce_ex__(self, protocol: int) -> object:
        """What is stored is a plain tensor, so it opens without refimpl."""
        return self._with_attributes(self._as(borrowed(self)), vars(self)).__reduce_ex__(protocol)

    @_unless_traced
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return Tensor.__deepcopy__(self, memo)
        storage = storage_of(self)
        memory: DeviceMemory = storage.memory  # type: ignore[attr-defined]
        if id(memory) not in memo:
            value = memory.on_device(storage)
            memo[id(memory)] = holding(value, memory.dtype, memory.is_state, memory.name)
        twin = memo[id(self)] = subclass_over(
            DeviceTensor, over(storage_of(memo[id(memory)]), self)
        )
        twin.requires_grad_(self.requires_grad)
        if not isinstance(self, nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _as(self, plain: Tensor) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(plain, self.requires_grad)
        return plain.requires_grad_(self.requires_grad)

    @staticmethod
    def _with_attributes(tensor: Tensor, attributes: dict[str, object]) -> Tensor:
        vars(tensor).update({name: x for name, x in attributes.items() if name != PARAMETER_MARK})
        return tensor


def device_tensor(value: DeviceValue, dtype: torch.dtype, is_state: bool, name: str = "") -> Tensor:
    return subclass_over(DeviceTensor, holding(value, dtype, is_state, name))


def moved_copy(tensor: Tensor, name: str, sharding: Sharding, is_state: bool) -> Tensor:
    like = jax.ShapeDtypeStruct(tensor.shape, exact_dtype(tensor.dtype))
    with naming_buffers([(name, like)]), own_settings():
        if memory_of(tensor) is None:
            array = upload(tensor, sharding)
        else:
            array = jax.device_put(views.read(tensor).array(), sharding, may_alias=False)
        return device_tensor(DeviceValue(array.block_until_ready()), tensor.dtype, is_state, name)


@functools.cache
def _handler(op: OpOverload) -> Callable[..., object]:
    is_composite = has_kernel_for(op.name(), DispatchKey.CompositeImplicitAutograd)
    if is_composite and not has_kernel_for(op.name(), DispatchKey.CPU):
        # Autograd has taken these apart already, except in inference mode.
        return functools.partial(run_composite, op)
    if op.is_view or op in _UNTAGGED_VIEWS:
        return functools.partial(_view, op)
    if torch.Tag.inplace_view in op.tags or op.overloadpacket in _CHANGE_STORAGE:
        return functools.partial(_change_layout, op)
    return restated(op) or functools.partial(_compute, op)


def _view(op: OpOverload, /, *args: object, **kwargs: object) -> object:
    with on_storage():
        results = op(*args, **kwargs)
        if type(results) is Tensor:
            return subclass_view(DeviceTensor, results)
        if isinstance(results, list):
            return [subclass_view(DeviceTensor, each) for each in results]
    return results


def _change_layout(op: OpOverload, tensor: Tensor, /, *args: object, **kwargs: object) -> Tensor:
    if type(tensor) is not DeviceTensor:
        with on_storage():
            return op(
                tensor, *(borrowed(x) if type(x) is DeviceTensor else x for x in args), **kwargs
            )
    storage = storage_of(tensor)
    memory: DeviceMemory = storage.memory  # type: ignore[attr-defined]
    size = storage.nbytes()
    if op.overloadpacket in _CHANGE_STORAGE[1:]:
        memory.to_host(storage)
    with on_storage():
        op(tensor, *args, **kwargs)
    if memory_of(tensor) is None or storage.nbytes() != size:
        _adopt(tensor, memory)
    return tensor


def _compute(op: OpOverload, /, *args: object, **kwargs: object) -> object:
    if op in BY_ROWS and (result := BY_ROWS[op](*args, **kwargs)) is not NotImplemented:
        return result
    call = EagerCall(op, args, kwargs)
    if call.written and type(call.written[0]) is Tensor:
        follow_running_optimiser(moved_copy)
    results = call.run()
    return results if is_mutable(op) and isinstance(results, Tensor) else _wrapped(results)


def _wrapped(result: Any) -> object:
    if isinstance(result, list | tuple):
        return type(result)(map(_wrapped, result))
    is_ours = type(result) is Tensor and result.layout == torch.strided and memory_of(result)
    return subclass_over(DeviceTensor, result) if is_ours else result


def _adopted(value: Tensor, like: Tensor) -> Tensor:
    """A device tensor over the memory of `value`, which may go on writing to it."""
    if type(value) is DeviceTensor:
        return value
    tensor = subclass_over(DeviceTensor, value.cpu())
    if memory_of(tensor) is None:
        _adopt(tensor, storage_of(like).memory)  # type: ignore[attr-defined]
    return tensor


def _adopt(tensor: Tensor, old: DeviceMemory) -> None:
    attach(tensor, old.sharding_for(tensor.shape), old.is_state, old.name).is_adopted = True
