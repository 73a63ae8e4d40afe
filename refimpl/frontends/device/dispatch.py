"""Decides where an eager op on device tensors runs, and runs it there.

Results are plain tensors here. Those whose storage has a memory become device tensors afterwards.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jax.sharding import Sharding
from torch import Tensor

from refimpl._torch_compat import Kwargs, OpOverload, arguments_of, on_storage, pytree, results_of
from refimpl.frontends.boundary import DTYPES, replicated
from refimpl.frontends.device import views
from refimpl.frontends.device.memory import (
    DeviceMemory,
    attach,
    borrowed,
    holding,
    memory_of,
    storage_of,
)
from refimpl.frontends.device.operations import Operand, Signature, StaticArgument, operation
from refimpl.frontends.device.values import DeviceValue, number
from refimpl.frontends.failures import devices_of, reject_two_devices
from refimpl.frontends.lowered import capacity_for
from refimpl.lowerings.precision import current_precision

aten = torch.ops.aten

# Up to this many bytes, a download costs less than a program for each new shape would.
SMALL = 4096
_STATIC_SHAPES = 3
_FORMATS = (None, torch.preserve_format, torch.contiguous_format)
# Their results depend on the exact value of a number, or are cheaper for some.
_FIXED_NUMBERS = (aten.pow, aten.pow_, aten.float_power, aten.float_power_)
_NUMBERS = {torch.int64: np.int64, torch.float32: np.float32, torch.float64: np.float64}
_SIZES = ("size", "input_sizes")
_SCALAR_WRITERS = (aten.fill_, aten.masked_fill_, aten.masked_fill, aten.full_like)


class _Schema(NamedTuple):
    names: tuple[str, ...]
    written: frozenset[str]
    numbers: frozenset[str]
    needs_host: bool
    hides_writes: bool


@cache
def _facts(op: OpOverload) -> _Schema:
    arguments, name = arguments_of(op), op.overloadpacket.__name__
    written = {x.name for x in arguments if x.alias_info is not None and x.alias_info.is_write}
    takes_numbers = torch.Tag.pointwise in op.tags or op.overloadpacket in _SCALAR_WRITERS
    takes_numbers &= op.overloadpacket not in _FIXED_NUMBERS
    numbers = {x.name for x in arguments if str(x.type) in ("Tensor", "number", "Optional[number]")}
    hides_writes = op.namespace != "aten" or ("batch_norm" in name and "backward" not in name)
    returns = [str(each.type) for each in results_of(op)]
    needs_host = (
        hides_writes
        # torch's generator gives eager's numbers.
        or torch.Tag.nondeterministic_seeded in op.tags
        or "strided" in name
        or not all("Tensor" in kind for kind in returns)
        or (bool(written) and len(returns) > len(written))
    )
    names = tuple(x.name for x in arguments)
    return _Schema(
        names,
        frozenset(written),
        frozenset(numbers if takes_numbers else ()),
        needs_host,
        hides_writes,
    )


class EagerCall:
    """One use of an op, with its tensors and run-time numbers taken out of its arguments."""

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.facts = facts = _facts(op)
        self.operands: list[Any] = []
        self.tensors: list[tuple[Tensor, DeviceMemory | None]] = []
        self.written: list[Tensor] = []
        self._args = tuple([self._marked(*pair) for pair in zip(facts.names, args, strict=False)])
        self._kwargs = tuple([(name, self._marked(name, x)) for name, x in kwargs.items()])
        self.memories = [memory for _, memory in self.tensors if memory is not None]
        self.is_state = all(
            memory.is_state if memory else x.numel() <= 1 for x, memory in self.tensors
        )

    def run(self) -> object:
        sharding = self.memories[0].sharding
        if any(memory.sharding is not sharding for memory in self.memories):
            reject_two_devices(
                (
                    memory.name or f"operand {place} of {self.op.overloadpacket.__name__}",
                    memory.sharding,
                )
                for place, memory in enumerate(self.memories)
            )
        result = self._on_device() if self._suits_device() else NotImplemented
        return self._on_host() if result is NotImplemented else result

    def _marked(self, name: str, argument: object) -> object:
        if name in _SIZES and isinstance(argument, list) and min(argument, default=0) > 0:
            self.operands.append(torch.Size(argument))
            return Operand(len(self.operands) - 1, "shape")
        if isinstance(argument, list | tuple):
            return tuple([self._marked(name, each) for each in argument])
        if isinstance(argument, Tensor):
            is_dense = argument.layout == torch.strided and not argument.is_nested
            self.tensors.append((argument, memory_of(argument) if is_dense else None))
            if name in self.facts.written:
                self.written.append(argument)
        elif name not in self.facts.numbers or not self._may_vary(argument):
            return StaticArgument(repr(argument), argument)
        self.operands.append(argument)
        return Operand(
            len(self.operands) - 1, "tensor" if isinstance(argument, Tensor) else "number"
        )

    def _may_vary(self, argument: Any) -> bool:
        """Whether it is a number that fits the first dtype. Eager may refuse any other."""
        if type(argument) not in (int, float) or not self.tensors:
            return False
        lowest, highest = _range_of(self.tensors[0][0].dtype)
        return lowest <= argument <= highest

    def _suits_device(self) -> bool:
        kwargs = self.kwargs
        if self.facts.needs_host or kwargs.get("memory_format") not in _FORMATS:
            return False
        if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
            return False
        if (device := kwargs.get("device")) is not None and device.type != "cpu":
            return False
        # The gradient of a small selection is as large as what it was selected from.
        is_worth_it = any(type(x) is torch.Size and 4 * x.numel() > SMALL for x in self.operands)
        for tensor, memory in self.tensors:
            if tensor.is_nested or not tensor.numel() or not tensor.is_cpu:
                return False
            if memory is not None:
                is_worth_it |= memory.is_state or tensor.nbytes > SMALL
            elif tensor.layout != torch.strided or tensor.is_quantized:
                return False
        return is_worth_it and all(map(self._is_writable_on_device, self.written))

    def _is_writable_on_device(self, target: Tensor) -> bool:
        """Eager refuses some writes for how their tensors overlap, and only it can tell which."""
        memory = memory_of(target)
        if memory is None or not views.has_own_elements(target, memory):
            return False
        if not target.is_contiguous() and 0 in target.stride():
            return False
        return all(
            other is not memory or _layout(x) == _layout(target) for x, other in self.tensors
        )

    def _on_device(self) -> object:
        results = self._same_value()
        if results is not None:
            written = self.written
            dtypes, spec = [self.args[0].dtype], None
        else:
            varying = self._varying_sizes()
            signature = self._signature(varying)
            if (traced := operation(signature)) is None:
                return NotImplemented
            values = list(
                map(self._value, self.operands, signature.buffer_shapes, signature.dtypes)
            )
            if (results := traced.run(values, varying)) is None:
                return NotImplemented
            written = [self.operands[index] for index in traced.written]
            dtypes, spec = traced.dtypes, traced.out_spec
        if self.written:
            return self._store(written, results)
        tensors = [
            None if value is None else holding(value, dtype, self.is_state)
            for value, dtype in zip(results, dtypes, strict=True)
        ]
        return tensors[0] if spec is None or spec.is_leaf() else spec.unflatten(tensors)

    def _store(self, written: Sequence[Tensor], results: Sequence[Any]) -> object:
        pairs = list(zip(written, results, strict=False))
        if any(value.sizes != target.shape for target, value in pairs):
            return NotImplemented
        has_state = any(memory.is_state for memory in self.memories)
        for target, value in pairs:
            views.write(target, value)
            if has_state and self._is_like_state(target):
                memory_of(target).is_state = True  # type: ignore[union-attr]
        return self._written_as_result()

    def _is_like_state(self, target: Tensor) -> bool:
        """What a gradient is accumulated into is state, wherever it came from."""
        return any(
            m is not None and m.is_state and x.shape == target.shape for x, m in self.tensors
        )

    def _written_as_result(self) -> object:
        count = len(results_of(self.op))
        return self.written[0] if count == 1 else tuple(self.written) if count else None

    def _same_value(self) -> list[Any] | None:
        """Values never change, so a copy needs no program."""
        if self.op is not aten.clone.default and self.op is not aten.copy_.default:
            return None
        (target, ours), (source, theirs) = self.tensors[0], self.tensors[-1]
        if ours is None or theirs is None or not views.is_whole(source, theirs):
            return None
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            return None
        if not ours.sharding.is_equivalent_to(theirs.sharding, source.ndim):
            return None
        return [theirs.on_device(storage_of(source))]

    def _varying_sizes(self) -> list[int]:
        """Sizes that the data decided, and those that this op keeps being called with anew."""
        if self.is_state:
            return []
        padded = (memory.value for memory in self.memories if memory.value is not None)
        found = [
            n
            for x in padded
            for n, capacity in zip(x.sizes, x.buffer_shape, strict=True)
            if n != capacity
        ]
        shapes = tuple(map(_shape_of, self.operands))
        seen = _shapes_seen(self.op, self._args, self._kwargs, tuple(map(len, shapes)))
        if shapes not in seen:
            if len(seen) < _STATIC_SHAPES and not found:
                seen.append(shapes)
            elif seen:
                changes = [list(_differing(shapes, other)) for other in seen]
                found.extend(sorted(changes, key=len)[0])
        return list(dict.fromkeys(n for shape in shapes for n in shape if n > 1 and n in found))

    def _signature(self, varying: Sequence[int]) -> Signature:
        # A float64 would be emulated on a TPU, and eager rounds it to the tensors' type anyway.
        default = torch.get_default_dtype()
        used = {default, self.kwargs.get("dtype"), *(tensor.dtype for tensor, _ in self.tensors)}
        is_wide = torch.float64 in used or torch.complex128 in used
        kinds = {int: torch.int64, torch.Size: torch.bool, float: torch.float32}
        if is_wide:
            kinds[float] = torch.float64
        dtypes = tuple([kinds.get(type(x)) or x.dtype for x in self.operands])
        dims = buffer_shapes = tuple(map(_shape_of, self.operands))
        if varying:
            buffer_shapes = tuple(
                tuple(capacity_for(n) if n in varying else n for n in x) for x in dims
            )
            names = {size: f"size_{place}" for place, size in enumerate(varying)}
            dims = tuple(tuple(names.get(n, n) for n in shape) for shape in dims)
        settings = devices_of(self.memories[0].sharding)[0].platform, current_precision(), default
        return Signature(self.op, self._args, self._kwargs, dtypes, dims, buffer_shapes, settings)

    def _value(
        self, operand: Any, buffer_shape: tuple[int, ...], dtype: torch.dtype
    ) -> DeviceValue:
        sharding = self.memories[0].sharding
        if type(operand) is torch.Size:
            return number(np.False_, sharding)
        if not isinstance(operand, Tensor):
            return number(_NUMBERS[dtype](operand), sharding)
        if memory_of(operand) is None:
            return views.read_plain(operand, sharding, buffer_shape)
        return views.read(operand, buffer_shape)

    def _on_host(self) -> object:
        memories = {id(tensor): memory for tensor, memory in self.tensors}

        def on_host(tensor: Tensor) -> Tensor:
            memory = memories[id(tensor)]
            if memory is None:
                return tensor
            if self.facts.hides_writes:
                return borrowed(tensor)
            if self.written or "strided" in self.op.name():
                memory.to_host(storage_of(tensor))
                return tensor
            return views.host_copy(tensor)

        args, kwargs = _map_tensors(on_host, self.args), _map_tensors(on_host, self.kwargs)
        try:
            with on_storage():
                results = self.op(*args, **kwargs)
        finally:
            for target in self.written:
                self._note_write(target)
        if self.facts.hides_writes and self.written and isinstance(results, Tensor):
            return self.written[0]
        for result in pytree.tree_leaves(results):
            if self._is_new(result):
                attach(result, self._sharding_for(result), self.is_state)
        return results

    def _note_write(self, target: Tensor) -> None:
        if target.layout == torch.strided and (memory := memory_of(target)) is not None:
            if storage_of(target).nbytes() == math.prod(memory.shape) * memory.dtype.itemsize:
                memory.written_on_host()
            else:
                attach(target, self._sharding_for(target), memory.is_state, memory.name)

    def _is_new(self, result: object) -> bool:
        """A copy to the CPU in another layout or on another device stays a plain tensor."""
        if type(result) is not Tensor or not result.is_cpu or result.layout != torch.strided:
            return False
        if result.is_quantized or result.is_nested or result.dtype not in DTYPES:
            return False
        is_own = storage_of(result).resizable() and memory_of(result) is None
        return is_own and not any(result is tensor for tensor, _ in self.tensors)

    def _sharding_for(self, result: Tensor) -> Sharding:
        alike = (memory.sharding for memory in self.memories if memory.shape == result.shape)
        return next(alike, None) or replicated(self.memories[0].sharding)


@cache
def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype is torch.bool:
        return 0, 1
    limits = (
        torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    )
    return max(limits.min, -(2**62)), min(limits.max, 2**62)


def _shape_of(operand: object) -> tuple[Any, ...]:
    return tuple(operand if type(operand) is torch.Size else getattr(operand, "shape", ()))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _map_tensors(function: Callable[[Tensor], Tensor], arguments: object) -> Any:
    return pytree.tree_map_only(Tensor, function, arguments)


@lru_cache(maxsize=2048)
def _shapes_seen(*call: object) -> list[tuple[Any, ...]]:
    return []


def _differing(shapes: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> Iterator[int]:
    for shape, other in zip(shapes, others, strict=True):
        yield from (size for size, old in zip(shape, other, strict=True) if size != old)
