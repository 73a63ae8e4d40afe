"""The errors of an op, as branches, for a model that catches them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from refimpl._torch_compat import Args, Kwargs, OpOverload, pytree
from refimpl.decomps.checks import known
from refimpl.tracing.paths.oracle import eagerly
from refimpl.tracing.recording.functional import by_name
from refimpl.tracing.recording.sizes import Sizes

aten = torch.ops.aten

_INDEX_ALONG_DIM = {
    *(aten.gather, aten.index_select, aten.index_add, aten.index_copy),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
}
_REDUCE_ELEMENTS = {aten.amax, aten.amin, aten.argmax, aten.argmin, aten.max, aten.min}
_DIVIDE = {aten.floor_divide, aten.remainder, aten.fmod, aten.div}
_OUT_OF_RANGE = 2**30


class Rejected(RuntimeError):
    """On this path, eager rejects the operands of the op that is being recorded."""

    filling = 0


class OutOfRange(Rejected, IndexError):
    filling = _OUT_OF_RANGE


def preconditions(op: OpOverload, args: Args, kwargs: Kwargs) -> Iterator[tuple[Any, Rejected]]:
    """What `op` demands that the graph otherwise leaves to its lowering to check."""
    packet, given = op.overloadpacket, by_name(op, args, kwargs)
    if op is aten._assert_async.default or op is aten._assert_async.msg:
        yield args[0].bool().item(), Rejected(given.get("assert_msg", "an assertion failed"))
    elif packet in _REDUCE_ELEMENTS and "other" not in given and args[0].ndim:
        dims = given.get("dim")
        for dim in [dims] if isinstance(dims, int) else dims or range(args[0].ndim):
            yield args[0].shape[dim] > 0, Rejected("a dimension of size 0 can't be reduced")
    elif packet in _DIVIDE and (packet is not aten.div or given.get("rounding_mode")):
        if not any(map(_is_float, args[:2])):
            nonzero = args[1] != 0
            is_tensor = isinstance(nonzero, Tensor)
            yield nonzero.all().item() if is_tensor else nonzero, Rejected("ZeroDivisionError")
    elif packet is aten.embedding:
        yield _inside(args[1], 0, args[0].shape[0])
    elif packet in _INDEX_ALONG_DIM and args[0].ndim:
        yield _inside(given["index"], 0, args[0].shape[given["dim"]])
    elif packet in (aten.index, aten.index_put):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield _inside(index, -args[0].shape[dim], args[0].shape[dim])
            dim += index.ndim if is_mask else 1
    elif op is aten.select.int:
        size, index = args[0].shape[args[1]], args[2]
        yield (index >= -size) & (index < size), OutOfRange("an index is out of range")


def _is_float(x: object) -> bool:
    if isinstance(x, Tensor):
        return x.is_floating_point() or x.is_complex()
    return isinstance(x, float | SymFloat)


def _inside(index: Tensor, start: Any, end: Any) -> tuple[object, Rejected]:
    return ((index >= start) & (index < end)).all().item(), OutOfRange("an index is out of range")


def eagers_error(
    rejected: Rejected, sizes: Sizes, op: Callable[..., object], args: Args, kwargs: Kwargs
) -> Exception:
    """The class decides which handler runs, so eager is given operands that fail in that way."""

    def number(x: object) -> Any:
        if isinstance(x, slice):
            return slice(*map(number, (x.start, x.stop, x.step)))
        if isinstance(x, torch.Size):
            return torch.Size(map(number, x))
        if not isinstance(x, SymInt | SymFloat | SymBool):
            return x
        if not isinstance(x, SymInt):
            return x.node.pytype(1)
        if known(x <= 0) and known(x >= 0):
            return 0
        bounds = sizes.bound_sympy(x.node.expr)
        return int(min(max(bounds.lower, 1), bounds.upper))

    def described(x: object) -> Callable[[], object]:
        if not isinstance(x, Tensor):
            value = number(x)
            return lambda: value
        filling = rejected.filling if x.dtype in (torch.int32, torch.int64) else 0
        return partial(torch.full, [number(size) for size in x.shape], filling, dtype=x.dtype)

    makers = pytree.tree_map(described, (tuple(args), kwargs))

    def attempt() -> None:
        args, kwargs = pytree.tree_map(lambda make: make(), makers)
        with torch.random.fork_rng([]):
            op(*args, **kwargs)

    try:
        eagerly(attempt)
    except Exception as error:
        if isinstance(error, RuntimeError | IndexError | ValueError):
            return error.with_traceback(None)
    return (IndexError if isinstance(rejected, IndexError) else RuntimeError)(str(rejected))
