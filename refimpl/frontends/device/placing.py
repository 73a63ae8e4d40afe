"""`refimpl.to_device`: hands tensors to JAX, to stay there."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
from jax.sharding import AxisType, NamedSharding, Sharding, SingleDeviceSharding
from torch import Tensor, nn

from refimpl._torch_compat import copy_gradient_hooks, mark_as_parameter, pytree
from refimpl.errors import RefimplError, UnsupportedError
from refimpl.frontends import boundary
from refimpl.frontends.device import views
from refimpl.frontends.device.memory import memory_of, storage_of
from refimpl.frontends.device.tensor import DeviceTensor, device_tensor
from refimpl.frontends.device.values import Value
from refimpl.frontends.failures import naming_buffers
from refimpl.lowerings.dtypes import exact_dtype

Place = Any  # A `jax.Device`, a `Sharding`, or None for JAX's default device.
Where = Place | Callable[[str, Tensor], Place]


class BadSharding(RefimplError, ValueError):
    pass


def to_device(value: Any, where: Where = None) -> Any:
    """Moves a module or an optimiser's state in place, or gives a tensor or a pytree anew.

    `where` is a `jax.Device`, a `jax.sharding.Sharding`, or a function of `(name, tensor)` that
    gives either. By default it is JAX's default device. An optimiser's state follows its
    parameters. If anything can't be moved, nothing is.
    """
    if isinstance(value, nn.Module):
        _move_module(value, where)
        return value
    if isinstance(value, torch.optim.Optimizer):
        _move_state(value, where)
        return value
    leaves, spec = pytree.tree_flatten_with_path(value)
    moved: dict[int, Any] = {}
    for path, leaf in leaves:
        name = pytree.keystr(path) or "the tensor"
        if isinstance(leaf, Tensor) and id(leaf) not in moved:
            moved[id(leaf)] = _Move.apply(leaf, name, _sharding(where, name, leaf))
            if isinstance(leaf, nn.Parameter) or (leaf.is_leaf and leaf.requires_grad):
                moved[id(leaf)] = _as_leaf(moved[id(leaf)].detach(), like=leaf)
        elif isinstance(leaf, nn.Module | torch.optim.Optimizer) or hasattr(leaf, "items"):
            moved[id(leaf)] = _move_inside(leaf, where)
    if spec.is_leaf() and not moved:
        raise TypeError(
            "to_device takes a module, an optimiser, a tensor or a pytree of them, "
            f"not {type(value).__name__}"
        )
    return spec.unflatten([moved.get(id(leaf), leaf) for _, leaf in leaves])


def _move_inside(leaf: Any, where: Where) -> Any:
    """A tokenizer's batch is a mapping that torch's pytrees don't know."""
    if isinstance(leaf, nn.Module | torch.optim.Optimizer):
        return to_device(leaf, where)
    return type(leaf)(to_device(dict(leaf.items()), where))


class _Move(torch.autograd.Function):
    """A gradient goes back through a move, as it does through `Tensor.to`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, sharding: Sharding | None) -> Tensor:
        ctx.device = tensor.device
        return _copy(tensor, name, sharding, is_state=tensor.is_leaf and tensor.requires_grad)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        plain = views.host_copy(gradient) if type(gradient) is DeviceTensor else gradient
        return plain.to(ctx.device, copy=True), None, None


def _move_module(module: nn.Module, where: Where) -> None:
    tensors = dict(_tensors_of(module))
    shardings = {name: _sharding(where, name, tensor) for name, tensor in tensors.items()}
    copies: dict[Any, Tensor] = {}
    pairs = []
    for name, old in tensors.items():
        if shardings[name] is None:
            continue
        # Two parameters over the same memory are tied as well.
        place = storage_of(old), old.storage_offset(), old.shape, old.stride(), old.dtype
        with torch.inference_mode(old.is_inference()):
            if place not in copies:
                copies[place] = _copy(old, name, shardings[name], is_state=True)
            new = _as_leaf(copies[place].detach(), like=old)
            if old.grad is not None:
                new.grad = _copy(old.grad, f"{name}.grad", shardings[name], is_state=True)
        copy_gradient_hooks(old, new)
        pairs.append((name, old, new))
    for count, (name, old, new) in enumerate(pairs):
        try:
            _swap(old, new)
        except RuntimeError as error:
            for _, done, original in pairs[:count]:
                _swap(done, original)
            raise RefimplError(
                f"{name} can't be moved while a view of it, a weak reference or an autograd graph "
                f"holds it: drop that first, such as a loss that is kept ({error})"
            ) from None


def _swap(old: Tensor, new: Tensor) -> None:
    if type(old) is not DeviceTensor or type(new) is not DeviceTensor:
        torch.utils.swap_tensors(old, new)
        return
    data, gradient = old.data, old.grad
    old.data, old.grad = new.data, new.grad
    new.data, new.grad = data, gradient


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


def _move_state(optimiser: torch.optim.Optimizer, where: Where) -> None:
    """A count of steps stays on the host, where Python reads it."""
    if where is not None:
        raise TypeError("an optimiser's state follows its parameters: give `where` with the module")
    moved = [
        (state, key, _copy(tensor, f"{memory.name}'s {key}", _sharding_like(memory, tensor), True))
        for parameter, state in optimiser.state.items()
        if (memory := memory_of(parameter)) is not None
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and key != "step" and (tensor.ndim or not parameter.ndim)
    ]
    for state, key, tensor in moved:
        state[key] = tensor


def _sharding_like(memory: Any, tensor: Tensor) -> Sharding:
    return memory.sharding if tensor.shape == memory.shape else boundary.replicated(memory.sharding)


def _as_leaf(tensor: Tensor, like: Tensor) -> Tensor:
    vars(tensor).update(vars(like))
    if isinstance(like, nn.Parameter):
        mark_as_parameter(tensor)
    return tensor.requires_grad_(like.requires_grad)


def _copy(tensor: Tensor, name: str, sharding: Sharding | None, is_state: bool) -> Tensor:
    if sharding is None:
        return tensor.detach().clone()
    like = jax.ShapeDtypeStruct(tensor.shape, exact_dtype(tensor.dtype))
    with naming_buffers([(name, like)]), boundary.own_settings():
        if memory_of(tensor) is None:
            array = boundary.upload(tensor, sharding)
        else:
            array = jax.device_put(views.read(tensor).array(), sharding, may_alias=False)
        return device_tensor(Value(array.block_until_ready()), tensor.dtype, is_state, name)


def _sharding(where: Where, name: str, tensor: Tensor) -> Sharding | None:
    """None for a CUDA tensor that is on that device already, where torch's own ops serve it."""
    _check_movable(name, tensor)
    place = where(name, tensor) if callable(where) else where
    if boundary.by_dlpack(tensor.device) and (place is None or place == _own_device(tensor)):
        return None
    if place is None:
        place = boundary.default_device()
    if isinstance(place, jax.Device):  # type: ignore[arg-type, unused-ignore]
        return SingleDeviceSharding(place)
    if not isinstance(place, NamedSharding | SingleDeviceSharding):
        raise TypeError(
            f"the place for {name} must be a jax.Device, a NamedSharding or a "
            f"SingleDeviceSharding, not {type(place).__name__}"
        )
    if isinstance(place, SingleDeviceSharding):
        return place
    try:
        place.check_compatible_aval(tuple(tensor.shape))
        place.shard_shape(tuple(tensor.shape))
    except ValueError as error:
        raise BadSharding(
            f"{name}, of shape {tuple(tensor.shape)}, can't be split as {place.spec} over a mesh "
            f"of {dict(place.mesh.shape)}\nGive `where` a function that replicates such tensors."
        ) from error
    # On explicit axes each gather and reshape must name its sharding, and a model names none.
    mesh = place.mesh.update(axis_types=(AxisType.Auto,) * len(place.mesh.axis_names))
    return NamedSharding(mesh, place.spec, memory_kind=place.memory_kind)


def _own_device(tensor: Tensor) -> Any:
    return next(x for x in jax.local_devices() if x.local_hardware_id == tensor.device.index)


def _check_movable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        cause = "has no shape yet: call the model once first"
    elif tensor.is_meta:
        cause = "is on the meta device, and has no values"
    elif tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        cause = "is sparse, nested or quantized, and only a dense tensor can be moved"
    elif tensor.dtype not in boundary.DTYPES:
        cause = f"is of {tensor.dtype}, which JAX lacks"
    elif type(tensor) not in (Tensor, nn.Parameter, DeviceTensor):
        cause = f"is a {type(tensor).__name__}, and would lose that class"
    else:
        return
    raise UnsupportedError(f"{name} {cause}")
