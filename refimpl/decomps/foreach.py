"""The `_foreach` ops, which optimisers and weight averages call, as one op for each tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import foreach_ops
from refimpl.decomps.checks import check
from refimpl.decomps.registry import transcribes

# Where the method of the same name is missing, or takes other arguments.
_ON_ONE: dict[str, Callable[..., object]] = {
    "maximum": Tensor.clamp_min,
    "maximum_": Tensor.clamp_min_,
    "minimum": Tensor.clamp_max,
    "minimum_": Tensor.clamp_max_,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "pow": torch.pow,
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
}


def _on_each(name: str, *args: object, **kwargs: Any) -> list[Tensor] | None:
    if name.startswith("addc") and len(args) == 4 and isinstance(args[3], Tensor):
        args = (*args[:3], args[3].tolist())
    lengths = {len(each) for each in args if isinstance(each, list | tuple)}
    check(len(lengths) == 1, f"the lists of _foreach_{name} differ in length: {sorted(lengths)}")
    (length,) = lengths
    check(length > 0, f"the lists of _foreach_{name} are empty")
    columns = [each if isinstance(each, list | tuple) else [each] * length for each in args]
    results = [_on_one(name, *operands, **kwargs) for operands in zip(*columns, strict=True)]
    return None if name.endswith("_") else results


def _on_one(name: str, *args: object, **kwargs: object) -> Any:
    if name.startswith("addc") and len(args) == 4:
        return _on_one(name, *args[:3], value=args[3])
    return (_ON_ONE.get(name) or getattr(Tensor, name))(*args, **kwargs)


for _name, _op in foreach_ops().items():
    transcribes(_op)(partial(_on_each, _name))
