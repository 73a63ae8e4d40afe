"""`x[...]` and `x[...] = y`, for the cases in which torch's C++ would ask for a run-time number."""

from typing import Any

import torch
from torch import SymInt, Tensor

from refimpl._torch_compat import pytree
from refimpl.decomps.checks import assume, known
from refimpl.tracing.calls import literals
from refimpl.tracing.calls.size_arguments import is_integer_scalar
from refimpl.tracing.recording.fakes import SYMBOLIC, is_symbolic

aten = torch.ops.aten
_NO_NUMBER = (Tensor, list, tuple, slice, type(None), type(Ellipsis))


def getitem(x: Tensor, key: object) -> object:
    items = _items(key)
    # Torch's own check of an int against a run-time size has neither a message nor a class.
    selects = int in map(type, items) and is_symbolic(x)
    if not (selects or any(map(_is_run_time_number, items))):
        return NotImplemented
    x, rest = _basic(x, items)
    return x if selects and all(isinstance(item, slice) for item in rest) else x[rest]


def setitem(x: Tensor, key: object, value: Any) -> object:
    items = _items(key)
    if not (any(map(_is_run_time_number, items)) or is_symbolic((x, value, items))):
        return NotImplemented
    x, rest = _basic(x, items)
    if not isinstance(value, Tensor):
        value = torch.scalar_tensor(value, dtype=x.dtype, device=x.device)
    if all(isinstance(item, slice) for item in rest):
        while value.ndim > x.ndim and not assume(value.shape[0] != 1, "a leading 1 is dropped"):
            value = value.squeeze(0)
        x.copy_(value)
    elif any(isinstance(item, bool) for item in rest):
        x[rest] = value
    else:
        indices = [None if isinstance(item, slice) else _as_index(item, x) for item in rest]
        rank = _result_rank(x, indices)
        while value.ndim > rank and known(value.shape[0] == 1):
            value = value.squeeze(0)
        while indices[-1] is None:
            indices.pop()
        aten.index_put_(x, indices, value)
    return None


def _items(key: object) -> tuple[object, ...]:
    """As NumPy once did, torch takes a short list that holds more than numbers for a tuple."""
    if isinstance(key, list) and len(key) < 32 and any(isinstance(x, _NO_NUMBER) for x in key):
        return tuple(key)
    return key if isinstance(key, tuple) else (key,)


def _is_run_time_number(item: object) -> bool:
    if isinstance(item, slice):
        return any(isinstance(end, SymInt | Tensor) for end in (item.start, item.stop, item.step))
    if isinstance(item, Tensor):
        return is_integer_scalar(item)
    if isinstance(item, list | tuple):
        return any(isinstance(x, (Tensor, *SYMBOLIC)) for x in pytree.tree_leaves(item))
    return isinstance(item, SymInt)


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _as_index(item: object, x: Tensor) -> Tensor:
    if isinstance(item, Tensor):
        return item
    index = literals.tensor(item, device=x.device)
    index = torch.tensor(item) if index is NotImplemented else index
    return index if index.numel() else index.long()


def _width(item: Any) -> int:
    """How many dimensions `item` uses up."""
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if _is_mask(item) else 1


def _result_rank(x: Tensor, indices: list[Tensor | None]) -> int:
    given = [index for index in indices if index is not None]
    return x.ndim - sum(map(_width, given)) + max(1 if _is_mask(i) else i.ndim for i in given)


def _basic(x: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """Applies the numbers and slices. Returns that view, and the key that is left for it."""
    items = tuple(_as_index(i, x) if isinstance(i, list | tuple | range) else i for i in items)
    unused = x.ndim - sum(map(_width, items))
    if unused < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    dim = 0
    rest: list[object] = []
    for item in items:
        if isinstance(item, Tensor) and item.ndim == 0 and not _is_mask(item):
            item = item.item()
        if item is Ellipsis:
            rest += [slice(None)] * unused
            dim += unused
        elif isinstance(item, bool | Tensor) or getattr(item, "ndim", 0) > 0:
            rest.append(item if isinstance(item, bool) else torch.as_tensor(item))
            dim += _width(rest[-1])
        elif item is None or isinstance(item, slice):
            x = x.unsqueeze(dim) if item is None else _sliced(x, dim, item)
            rest.append(slice(None))
            dim += 1
        else:
            x = x.select(dim, item)
    return x, tuple(rest)


def _sliced(x: Tensor, dim: int, item: slice) -> Tensor:
    start, stop, step = (
        end.item() if isinstance(end, Tensor) else end for end in (item.start, item.stop, item.step)
    )
    if start is None and stop is None and step is None:
        return x
    return aten.slice.Tensor(x, dim, start, stop, 1 if step is None else step)
