"""Runs one eager op on the device. It is traced and lowered as a model of one line would be."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Sharding
from torch import Tensor
from torch.export import Dim

from refimpl._torch_compat import OpOverload, is_mutable, upstream_decompositions
from refimpl.decomps.table import Table
from refimpl.frontends import boundary
from refimpl.frontends.device.values import DeviceValue, compute, number
from refimpl.frontends.failures import naming_buffers
from refimpl.frontends.lowered import Lowered, logger
from refimpl.lowerings.dtypes import exact_dtype
from refimpl.lowerings.precision import Flags
from refimpl.padded import Padded, padded_dims
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.program import lowering_table
from refimpl.tracing import capture
from refimpl.tracing.inputs import LeafDims

Shape = tuple[int, ...]


class Operand(NamedTuple):
    """Stands for an argument that may vary. A number is passed as a 0-d tensor, and a list of sizes
    as the shape of one whose values go unread."""

    place: int
    kind: Literal["tensor", "number", "shape"]


class StaticArgument(NamedTuple):
    """`==` alone would take 1 for 1.0 and for True, and 0.0 for -0.0."""

    text: str
    value: Any


class Signature(NamedTuple):
    """`dims` has each operand's shape, with names for the sizes that vary."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, object], ...]
    dtypes: tuple[torch.dtype, ...]
    dims: tuple[tuple[int | str, ...], ...]
    buffer_shapes: tuple[Shape, ...]
    settings: tuple[str, Flags, torch.dtype]


@lru_cache(maxsize=2048)
def operation(signature: Signature) -> "Operation | None":
    """None for an op that can't be lowered, or that eager rejects: the host then answers."""
    try:
        with boundary.own_settings():
            return Operation(signature)
    except Exception as error:
        logger.info("%s runs on the host: %s", signature.op, error)
        return None


class Operation:
    """Its results are the new values of the operands in `written`, and then the op's own."""

    def __init__(self, signature: Signature) -> None:
        self._name = signature.op.overloadpacket.__name__
        self._lowered = lowered = Lowered(_traced(signature), "auto")
        constants = (lowered.stored[x.target] for x in lowered.specs if x.target is not None)
        self._constants = list(map(boundary.to_numpy, constants))
        self.written = [position - len(self._constants) for position in lowered.mutated]
        self.out_spec = lowered.exported.call_spec.out_spec
        self.dtypes = [getattr(each, "dtype", None) for each in lowered.traced_results]
        self._dims, self._buffer_shapes = signature.dims, signature.buffer_shapes
        self._names = sorted({x for dims in signature.dims for x in dims if isinstance(x, str)})
        self._jitted = jax.jit(self._run, keep_unused=True)
        operands = [
            jax.ShapeDtypeStruct(buffer_shape, exact_dtype(dtype))
            for buffer_shape, dtype in zip(signature.buffer_shapes, signature.dtypes, strict=True)
        ]
        sizes = [jax.ShapeDtypeStruct((), np.int32)] * len(self._names)
        traced = self._jitted.trace(*operands, *sizes)
        if (platform := signature.settings[0]) != "cpu":
            # A step that waits must not be refused later, when the host can no longer take it.
            traced.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,))
        self._results, status = self._jitted.eval_shape(*operands, *sizes)
        self._has_run = False
        only = self._results[0] if len(self._results) == 1 and status is None else None
        self._is_elementwise = isinstance(only, jax.ShapeDtypeStruct) and all(
            buffer_shape == only.shape or math.prod(buffer_shape) == 1
            for buffer_shape in signature.buffer_shapes
        )
        # Clipping takes a norm of each gradient, and that many programs would fill JAX's queue.
        self._is_total = isinstance(only, jax.ShapeDtypeStruct) and not only.shape

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        """The step of an op that may wait."""
        return self._jitted(*arrays)[0][0]

    def run(
        self, operands: list[DeviceValue], varying: Sequence[int]
    ) -> list[DeviceValue | None] | None:
        """None if a check fails. `varying` are the live sizes, in the order of their names."""
        if (self._is_elementwise or self._is_total) and not varying:
            (result,) = self._results
            sharding = _sharding(operands, result.shape, self.written)
            return [DeviceValue.of_step(self, operands, _like(result, sharding))]
        sizes = [number(np.int32(size), operands[0].sharding) for size in varying]
        compute(operands)
        arrays = [value.array() for value in (*operands, *sizes)]
        buffers = [(f"a result of {self._name}", x) for x in jax.tree.leaves(self._results)]
        with naming_buffers(buffers), boundary.own_settings():
            results, status = self._jitted(*arrays)
            if status is not None and boundary.download(status)[0]:
                return None
            for slot, index in enumerate(self.written):
                if isinstance(results[slot], jax.Array):
                    results[slot] = jax.device_put(results[slot], operands[index].sharding)
            if self.written or not self._has_run:
                jax.block_until_ready(results)
            self._has_run = True
            return [None if result is None else value_of(result) for result in results]

    def _run(self, *arrays: jax.Array) -> tuple[list[Any], jax.Array | None]:
        count = len(self._dims)
        live = dict(zip(self._names, arrays[count:], strict=True))
        operands = [
            Padded(
                jnp.broadcast_to(array, buffer_shape),
                [live[x].astype(int) if isinstance(x, str) else x for x in dims],
            )
            for array, dims, buffer_shape in zip(
                arrays, self._dims, self._buffer_shapes, strict=False
            )
        ]
        outcome = self._lowered.run([*map(jnp.asarray, self._constants), *operands], None, Bounds())
        results = [
            x.data if isinstance(x, Padded) and not padded_dims(x) else x for x in outcome.results
        ]
        return results, outcome.status if outcome.walk.checks else None


def value_of(result: jax.Array | Padded) -> DeviceValue:
    if isinstance(result, Padded):
        return DeviceValue(result.data, boundary.live_sizes(result))
    return DeviceValue(result)


@lru_cache(maxsize=4096)
def _like(result: jax.ShapeDtypeStruct, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding)


def _sharding(
    operands: Sequence[DeviceValue], shape: Shape, written: Sequence[int]
) -> Sharding | None:
    """That of the operand that is written, or else of one that is split over the devices."""
    if written:
        return operands[written[0]].sharding
    alike = [value.sharding for value in operands if value.buffer_shape == shape]
    split = (sharding for sharding in alike if not sharding.is_fully_replicated)
    if not alike and not shape:
        return boundary.replicated(operands[0].sharding)
    return next(split, alike[0] if alike else None)


def _traced(signature: Signature) -> torch.export.ExportedProgram:
    def eager_op(*tensors: Tensor) -> object:
        def filled(argument: Any) -> object:
            if isinstance(argument, Operand):
                tensor = tensors[argument.place]
                if argument.kind == "shape":
                    return list(tensor.shape)
                return tensor.item() if argument.kind == "number" else tensor
            return (
                argument.value if isinstance(argument, StaticArgument) else [*map(filled, argument)]
            )

        kwargs = {name: filled(argument) for name, argument in signature.kwargs}
        result = signature.op(*map(filled, signature.args), **kwargs)
        return () if is_mutable(signature.op) else result

    names = {x: Dim(x) for dims in signature.dims for x in dims if isinstance(x, str)}
    # Sizes that vary are told apart by their names, so they need no values of their own.
    examples = tuple(
        torch.empty(buffer_shape, dtype=dtype, device=boundary.HOST)
        for buffer_shape, dtype in zip(signature.buffer_shapes, signature.dtypes, strict=True)
    )
    dynamic = LeafDims([names.get(x) for x in dims] for dims in signature.dims)  # type: ignore[arg-type]
    captured = capture(
        eager_op, examples, dynamic_shapes=dynamic, decompositions=_table(), grad=False
    )
    if captured.specialised:
        raise NotImplementedError("the op takes only the example's size")
    return captured.program


@cache
def _table() -> Table:
    """Eager's autograd calls the backward ops, which a traced model never holds."""
    forward: Any = lowering_table()
    backward = {op: rule for op, rule in upstream_decompositions.items() if "backward" in str(op)}
    table = Table(backward | forward)
    table.kept = forward.kept
    return table
