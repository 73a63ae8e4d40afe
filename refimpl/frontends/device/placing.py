"""`refimpl.to_device`: hands tensors to JAX, to stay there."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields, is_dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import jax
import torch
from jax.sharding import AxisType, NamedSharding, Sharding, SingleDeviceSharding
from torch import Tensor, nn

from refimpl._torch_compat import (
    convert_tensors,
    copy_gradient_hooks,
    mark_as_parameter,
    pytree,
    subclass_over,
)
from refimpl.errors import RefimplError, UnsupportedError
from refimpl.frontends import boundary
from refimpl.frontends.device import views
from refimpl.frontends.device.memory import over, storage_of
from refimpl.frontends.device.optimiser_state import move_state
from refimpl.frontends.device.tensor import DeviceTensor, moved_copy
from refimpl.tracing.program import span_of

# None is JAX's default device.
Place: TypeAlias = jax.Device | Sharding | None
Where: TypeAlias = Place | Callable[[str, Tensor], Place]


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
        if where is not None:
            raise TypeError("an optimiser's state follows its parameters: give the module `where`")
        move_state(moved_copy, value)
        return value
    leaves, spec = pytree.tree_flatten_with_path(value)
    moved: dict[int, Any] = {}
    for path, leaf in leaves:
        name = pytree.keystr(path)
        if isinstance(leaf, Tensor) and id(leaf) not in moved:
            moved[id(leaf)] = _Move.apply(leaf, name, _sharding(where, name, leaf))
            if isinstance(leaf, nn.Parameter) or (leaf.is_leaf and leaf.requires_grad):
                moved[id(leaf)] = _as_leaf(moved[id(leaf)].detach(), like=leaf)
        elif isinstance(leaf, nn.Module | torch.optim.Optimizer) or _holds_tensors(leaf):
            moved[id(leaf)] = _move_inside(leaf, where)
    if spec.is_leaf() and not moved:
        raise TypeError(
            "to_device takes a module, an optimiser, a tensor or a pytree of them, "
            f"not {type(value).__name__}"
        )
    return spec.unflatten([moved.get(id(leaf), leaf) for _, leaf in leaves])


def _holds_tensors(leaf: object) -> bool:
    """A tokenizer's batch is a mapping that torch's pytrees don't know, and so is a dataclass."""
    return isinstance(leaf, Mapping) or (is_dataclass(leaf) and not isinstance(leaf, type))


def _move_inside(leaf: Any, where: Where) -> object:
    if isinstance(leaf, nn.Module | torch.optim.Optimizer):
        return to_device(leaf, where)
    twin = copy.copy(leaf)
    if isinstance(leaf, Mapping):
        twin.update(to_device(dict(leaf), where))
    else:
        parts = {field.name: getattr(leaf, field.name) for field in fields(leaf)}
        for name, part in to_device(parts, where).items():
            object.__setattr__(twin, name, part)
    return twin


class _Move(torch.autograd.Function):
    """A gradient goes back through a move, as it does through `Tensor.to`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, sharding: Sharding | None) -> Tensor:
        ctx.device = tensor.device
        if sharding is None:
            return tensor.clone()
        return moved_copy(tensor, name, sharding, tensor.is_leaf and tensor.requires_grad)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        plain = views.host_copy(gradient) if type(gradient) is DeviceTensor else gradient
        return plain.to(ctx.device, copy=True), None, None


def _move_module(module: nn.Module, where: Where) -> None:
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    shardings: dict[str, Any] = {
        name: _sharding(where, name, tensor) for name, tensor in tensors.items()
    }
    groups: dict[Hashable, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if shardings[name] is not None:
            groups.setdefault(storage_of(tensor), {})[name] = tensor
    waiting = {}
    for group in groups.values():
        with torch.inference_mode(next(iter(group.values())).is_inference()):
            for name, new in _copies(group, shardings).items():
                old, new = tensors[name], _as_leaf(new.detach(), like=tensors[name])
                if old.grad is not None:
                    new.grad = moved_copy(old.grad, f"{name}.grad", shardings[name], True)
                copy_gradient_hooks(old, new)
                waiting[id(old)] = name, new
    _swap_all(module, waiting)


def _copies(group: dict[str, Tensor], shardings: dict[str, Sharding]) -> dict[str, Tensor]:
    """Tensors of one storage stay views of one, unless they are only neighbours in it."""
    spans = sorted(map(span_of, group.values()), key=lambda span: span.start)
    if all(before.stop <= after.start for before, after in pairwise(spans)):
        return {name: moved_copy(x, name, shardings[name], True) for name, x in group.items()}
    name, widest = max(group.items(), key=lambda item: item[1].numel())
    storage, sharding = storage_of(widest), shardings[name]
    if not widest.is_contiguous() or widest.nbytes != storage.nbytes():
        widest = widest.detach().as_strided([storage.nbytes() // widest.element_size()], [1], 0)
        sharding = boundary.replicated(sharding)
    base = storage_of(moved_copy(widest, name, sharding, True))
    return {name: subclass_over(DeviceTensor, over(base, x)) for name, x in group.items()}


def _swap_all(module: nn.Module, waiting: dict[int, tuple[str, Tensor]]) -> None:
    """In the way that `.cuda()` converts tensors, so that a module drops what it caches of them."""
    for inner in module.modules():
        # `weight_norm` and `prune` leave a weight here, whose graph holds the parameters.
        computed = {k: x for k, x in vars(inner).items() if torch.is_tensor(x) and x.grad_fn}
        vars(inner).update({name: x.detach() for name, x in computed.items()})
        del computed
    done: dict[int, tuple[str, Tensor]] = {}
    errors: list[str] = []

    def swap(tensor: Tensor) -> Tensor:
        if id(tensor) in waiting and not errors:
            name, new = waiting.pop(id(tensor))
            try:
                _swap(tensor, new)
                done[id(tensor)] = name, new
            except RuntimeError as error:
                errors.append(
                    f"{name} can't be moved while a view of it, a weak reference or an autograd "
                    f"graph holds it: drop that first, such as a loss that is kept ({error})"
                )
        return tensor

    convert_tensors(module, swap)
    if errors:
        _swap_all(module, done)
        raise RefimplError(errors[0])


def _swap(old: Tensor, new: Tensor) -> None:
    if type(old) is not DeviceTensor or type(new) is not DeviceTensor:
        torch.utils.swap_tensors(old, new)
        return
    data, gradient = old.data, old.grad
    old.data, old.grad = new.data, new.grad
    new.data, new.grad = data, gradient


def _as_leaf(tensor: Tensor, like: Tensor) -> Tensor:
    vars(tensor).update(vars(like))
    if isinstance(like, nn.Parameter):
        mark_as_parameter(tensor)
    return tensor.requires_grad_(like.requires_grad)


def _sharding(where: Where, name: str, tensor: Tensor) -> Sharding | None:
    """None for a CUDA tensor that is on that device already, where torch's own ops serve it."""
    _check_movable(name or "the tensor", tensor)
    place, name = where(name, tensor) if callable(where) else where, name or "the tensor"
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


def _own_device(tensor: Tensor) -> jax.Device | None:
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
