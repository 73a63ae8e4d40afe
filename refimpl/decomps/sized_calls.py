"""Calls that pass a run-time size where the op's schema has a plain `int`.

Torch's argument parser would ask for the size's value before any transcription saw the call.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor

from refimpl.decomps import creation, pooling, triangles
from refimpl.decomps.checks import check, known
from refimpl.decomps.operands import Size, check_nonempty, merge, per_dimension
from refimpl.decomps.registry import TRANSCRIPTIONS, replaces

aten = torch.ops.aten


def _has_run_time_size(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_run_time_size, value))
    return isinstance(value, SymInt)


def _bypass_parser(function: Callable[..., object], transcription: Callable[..., object]) -> None:
    @replaces(function)
    def call(*args: object, **kwargs: object) -> Any:
        if "out" in kwargs or not _has_run_time_size((*args, *kwargs.values())):
            return NotImplemented
        return transcription(*args, **kwargs)


def _adaptive_max_pool(rank: int, with_indices: bool) -> Callable[..., object]:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> object:
        sizes = zip(per_dimension(output_size, rank), input.shape[-rank:], strict=True)
        result = pooling.adaptive_max_pool(input, [n if m is None else m for m, n in sizes])
        return result if with_indices else result[0]

    return pool


def _adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    sizes = [1, *per_dimension(output_size, 1)]
    return aten.adaptive_avg_pool2d(input.unsqueeze(-2), sizes).squeeze(-2)


def _global_pool(rank: int, reduce: Callable[[Tensor], Any]) -> Callable[..., object]:
    """A window as large as the input, as in `F.max_pool1d(x, x.size(2))`, is a reduction."""

    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: object = None,
        padding: Any = 0,
        *rest: object,
        **options: Any,
    ) -> object:
        sizes = zip(per_dimension(kernel_size, rank), input.shape[-rank:], strict=True)
        is_plain = (
            not rest
            and not options.get("divisor_override")
            and set(per_dimension(options.get("dilation", 1), rank)) == {1}
            and all(known(pad == 0) for pad in per_dimension(padding, rank))
        )
        if not (is_plain and all(known(width == size) for width, size in sizes)):
            return NotImplemented
        check(input.ndim - rank in (1, 2), "pooling: the input has the wrong rank")
        check_nonempty(input.shape[-rank - 1 :], "pooling: only the batch dimension may be empty")
        shape: list[Size] = [*input.shape[:-rank], *[1] * rank]
        result = reduce(merge(input, input.ndim - rank))
        if isinstance(result, Tensor):
            return result.reshape(shape)
        return tuple(each.reshape(shape) for each in result)

    return pool


_bypass_parser(torch.linspace, creation.linspace)
_bypass_parser(torch.logspace, creation.logspace)
_bypass_parser(torch.fft.fftfreq, creation.fftfreq)
_bypass_parser(torch.fft.rfftfreq, creation.rfftfreq)
_bypass_parser(torch.tril_indices, triangles.tril_indices)
_bypass_parser(torch.triu_indices, triangles.triu_indices)
for _name in ("hann", "hamming", "blackman", "bartlett", "kaiser"):
    _name += "_window"
    _bypass_parser(getattr(torch, _name), TRANSCRIPTIONS[getattr(aten, _name).default])

_bypass_parser(F.adaptive_avg_pool1d, _adaptive_avg_pool1d)
for _rank in (1, 2, 3):
    for _name, _pool in {
        f"avg_pool{_rank}d": _global_pool(_rank, lambda x: x.mean(-1)),
        f"max_pool{_rank}d": _global_pool(_rank, lambda x: x.max(-1).values),
        f"max_pool{_rank}d_with_indices": _global_pool(_rank, lambda x: x.max(-1)),
        f"adaptive_max_pool{_rank}d": _adaptive_max_pool(_rank, with_indices=False),
        f"adaptive_max_pool{_rank}d_with_indices": _adaptive_max_pool(_rank, with_indices=True),
    }.items():
        _bypass_parser(getattr(F, _name), _pool)
