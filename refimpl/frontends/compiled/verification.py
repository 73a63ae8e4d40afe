"""`verify=True`: rehearses a call in eager and compiled, on copies of the state, and compares."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor, nn

from refimpl._torch_compat import Args, Kwargs
from refimpl.errors import RefimplError, UnsupportedError
from refimpl.frontends.device import views
from refimpl.frontends.device.tensor import DeviceTensor
from refimpl.frontends.lowered import Lowered
from refimpl.lowerings.precision import current_precision
from refimpl.runtime.program import all_nodes
from refimpl.tracing.sparse.parts import is_sparse
from refimpl.tracing.state.heap import NOBODY, Heap, undo
from refimpl.tracing.state.holders import PLAIN, holders_of

# As a share of a tensor's largest element. Sums in another order stay well within these.
_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 2e-2, torch.float32: 1e-3, torch.float64: 1e-8}
_ROUNDED_LIKE = {"bf16": torch.bfloat16, "tf32": torch.float16}


class _Observed(NamedTuple):
    """Each by name. `gradients` is None if the backward pass is refused."""

    values: dict[str, Any]
    gradients: dict[str, Tensor] | None


def verify(
    model: Callable[..., Any],
    compiled: Callable[..., object],
    args: Args,
    kwargs: Kwargs,
    lowered: Lowered,
) -> None:
    """Raises with the first output, written tensor or gradient that differs from eager's."""
    if lowered.program.is_random:
        warnings.warn(
            "verify=True can't compare a call that draws random numbers, since they are JAX's. "
            "Verify the model after eval(), or with dropout at 0.",
            stacklevel=2,
        )
        return
    found = _rehearse(compiled, model, args, kwargs, on_host=False)
    try:
        expected = _rehearse(model, model, args, kwargs, on_host=True)
    except Exception as error:
        raise _mismatch(f"eager raises {type(error).__name__}: {error}") from error
    tolerance = _tolerance(lowered)
    _compare(found.values, expected.values, tolerance, noise=0)
    if found.gradients is not None and expected.gradients is not None:
        # A gradient that is zero in theory, as of a bias before a norm, is the others' rounding.
        noise = max(map(_largest, expected.gradients.values()), default=0) * tolerance / 100
        _compare(found.gradients, expected.gradients, tolerance, noise)


def _rehearse(
    run: Callable[..., object], model: object, args: Args, kwargs: Kwargs, on_host: bool
) -> _Observed:
    given = {f"argument {i}": x for i, x in enumerate(args)} | kwargs
    with _on_copies(model, given, on_host) as (heap, copies), torch.random.fork_rng(devices=[]):
        sources = {name: x for name, (x, _) in copies.items() if x.requires_grad}
        positional = list(given.values())[: len(args)]
        outputs = copy_context().run(run, *positional, **{name: given[name] for name in kwargs})
        values = _leaves(outputs, heap)
        gradients = _gradients(values, sources)
        values |= {f"{name} after the call": x for name, (_, x) in copies.items()}
        return _Observed({name: _settled(x) for name, x in values.items()}, gradients)


@contextmanager
def _on_copies(
    model: object, given: dict[str, object], on_host: bool
) -> Iterator[tuple[Heap, dict[str, tuple[Tensor, Tensor]]]]:
    """Swaps each tensor for a copy, and gives by name its leaf and what the model sees.

    A tensor in a tuple can't be swapped, so it gets its values back afterwards.
    """
    heap = Heap([("model", model), ("", given)])
    places = [(x, key, part) for x in heap.readings for key, part in x.parts.items()]
    places = [place for place in places if isinstance(place[2], Tensor)]
    pinned = {id(part): part for reading, _, part in places if not reading.holder.is_writable}
    backups = [(x, x.detach().clone()) for x in pinned.values()]
    memo: dict[int, object] = {}
    copies = {
        id(x.value): (x.value,) * 2 if id(x.value) in pinned else _copy(x.value, memo, on_host)
        for x in heap.objects
        if isinstance(x.value, Tensor)
    }
    names = {id(x.value): _name(x.name) for x in heap.objects}
    try:
        for reading, key, part in places:
            if id(part) not in pinned:
                reading.holder.put(key, copies[id(part)][1])
        yield heap, {names[key]: pair for key, pair in copies.items()}
    finally:
        undo(heap.changes())
        for tensor, backup in backups:
            if not torch.equal(tensor, backup):
                tensor.data.copy_(backup)


def _name(place: str) -> str:
    """`['x'][0]`, in the dict of arguments, is `x[0]`."""
    return place[2:].replace("']", "", 1) if place.startswith("['") else place


def _copy(tensor: Tensor, memo: dict[int, object], on_host: bool) -> tuple[Tensor, Tensor]:
    """Tensors that share memory give copies that do."""
    is_downloaded = on_host and type(tensor) is DeviceTensor
    plain = views.host_copy(tensor) if is_downloaded else tensor.detach()
    leaf = plain.clone() if is_sparse(plain) else copy.deepcopy(plain, memo)
    if isinstance(tensor, nn.Parameter):
        leaf = nn.Parameter(leaf, tensor.requires_grad)
    leaf.requires_grad_(tensor.requires_grad)
    if tensor.is_leaf and tensor.grad is not None:
        leaf.grad = _copy(tensor.grad, memo, on_host)[0]
    seen = leaf if tensor.is_leaf else leaf.clone()
    vars(seen).update({k: v for k, v in vars(tensor).items() if not k.startswith("_")})
    return leaf, seen


def _leaves(outputs: object, older: Heap) -> dict[str, object]:
    """The tensors and plain values in the outputs, at any depth."""

    def open(found: Any) -> Any:
        is_closed = isinstance(found.value, Tensor) or older.find(found.value)
        return () if is_closed else holders_of(found.value)

    heap = Heap([("the output", outputs)], open, NOBODY)
    parts = {x.name(key): part for x in heap.readings for key, part in x.parts.items()}
    named = {"the output": outputs} | parts
    return {name: x for name, x in named.items() if isinstance(x, (Tensor, *PLAIN))}


def _gradients(values: dict[str, object], sources: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Of a random mix of the outputs, in which no error hides behind another."""
    outputs, cotangents = [], []
    for place, x in enumerate(values.values()):
        if isinstance(x, Tensor) and x.requires_grad:
            generator = torch.Generator().manual_seed(place)
            outputs.append(x)
            cotangents.append(torch.randn(x.shape, generator=generator).to(x.device, x.dtype))
    found: Sequence[Tensor] = [torch.zeros_like(x) for x in sources.values()]
    with suppress(UnsupportedError, RuntimeError):
        if outputs and sources:
            wanted = list(sources.values())
            found = torch.autograd.grad(outputs, wanted, cotangents, materialize_grads=True)
        return {f"the gradient of {k}": _settled(x) for k, x in zip(sources, found, strict=True)}
    return None


def _settled(value: object) -> Any:
    if type(value) is DeviceTensor:
        value = views.host_copy(value)
    return value.detach().to_dense().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _tolerance(lowered: Lowered) -> float:
    """That of the coarsest format in which the program computes."""
    dtypes = {getattr(x.meta.get("val"), "dtype", None) for x in all_nodes(lowered.program.module)}
    if jax.default_backend() != "cpu":
        dtypes.update(map(_ROUNDED_LIKE.get, current_precision()))
    real = {dtype.to_real() for dtype in dtypes if dtype is not None}
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in (*real, torch.float64))


def _largest(x: Tensor) -> float:
    return x.abs().double().nan_to_num(0, 0).max().item() if x.numel() else 0.0


def _compare(
    found: dict[str, Any], expected: dict[str, Any], tolerance: float, noise: float
) -> None:
    for name in expected | found:
        if name not in expected or name not in found:
            raise _mismatch(f"only {'eager' if name in expected else 'refimpl'} gives {name}")
        ours, theirs = found[name], expected[name]
        if isinstance(theirs, Tensor | float) and isinstance(ours, type(theirs)):
            if isinstance(theirs, float):
                ours, theirs = (torch.tensor(x, dtype=torch.float64) for x in (ours, theirs))
            is_rounded = theirs.is_floating_point() or theirs.is_complex()
            allowed = tolerance * _largest(theirs) + noise if is_rounded else 0
            try:
                torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
            except AssertionError as error:
                raise _mismatch(f"{name} differs from eager's\n{error}") from None
        elif type(ours) is not type(theirs) or ours != theirs:
            raise _mismatch(f"{name} is {ours!r}, and eager's is {theirs!r}")


def _mismatch(what: str) -> RefimplError:
    return RefimplError(f"verify=True: {what}")
