"""A view as a pair of functions: one takes it from its base, and one puts a new value back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refimpl._torch_compat import OpOverload
from refimpl.decomps.checks import known
from refimpl.decomps.operands import check_values
from refimpl.decomps.strides import is_dense

aten = torch.ops.aten

_OVERLAP = (
    "several elements of the tensor that is written to share one place in memory: "
    "write to a clone of it"
)


class Footprint(NamedTuple):
    """Which elements a write sets. Unless it `may_repeat`, no two may share their memory."""

    elements: Tensor
    may_repeat: bool


@dataclass(frozen=True)
class View:
    """`op(base, *args, **kwargs)`, or item `index` of that."""

    op: OpOverload
    args: tuple[Any, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    index: int | None = None
    grad_enabled: bool = True

    @property
    def detaches(self) -> bool:
        return self.op is aten.detach.default or not self.grad_enabled

    def may_overlap(self, base: Tensor, taken: Tensor) -> bool:
        """Whether two elements of `taken` may be one element of `base`."""
        match self.op.overloadpacket:
            case aten.expand:
                return not known(taken.numel() == base.numel())
            case aten.unfold:
                return not known(self.args[2] >= self.args[1])
        return self.op is aten.as_strided.default

    def take(self, base: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.grad_enabled):
            result = self.op(base, *self.args, **self.kwargs)
        return result if self.index is None else result[self.index]

    def put(self, base: Tensor, value: Tensor) -> Tensor:
        """`base`, with `value` in the place of this view."""
        match self.op.overloadpacket:
            case aten.view if self.op is aten.view.dtype:
                return value.contiguous().view(base.dtype)
            case aten.alias | aten.detach | aten.view | aten.squeeze | aten.unsqueeze:
                return value.reshape(base.shape)
            case aten.t | aten.transpose | aten._conj | aten._neg_view:
                return self.op(value, *self.args)
            case aten.permute:
                dims = [dim % base.ndim for dim in self.args[0]]
                return value.permute([dims.index(dim) for dim in range(base.ndim)])
            case aten.slice:
                return aten.slice_scatter(base, value, *self.args)
            case aten.select:
                return aten.select_scatter(base, value, *self.args)
            case aten.view_as_real:
                return torch.view_as_complex(value.contiguous())
            case aten.view_as_complex:
                return torch.view_as_real(value)
        return base.reshape(-1).index_put([self._covered(base)], value).reshape(base.shape)

    def put_part(
        self, base: Tensor, value: Tensor, footprint: Footprint
    ) -> tuple[Tensor, Footprint]:
        """As `put`, for the elements in `footprint` alone: another may hold their old value."""
        if value.dtype != base.dtype or self.op in (aten._conj.default, aten._neg_view.default):
            whole = self.put(base, value)
            return whole, footprint._replace(elements=whole != base)
        count = base.numel()
        # One more element takes the rest.
        places = (torch.where(footprint.elements, self._covered(base), count),)
        flat = torch.cat([base.reshape(-1), base.new_zeros(1)]).index_put(places, value)
        writes = flat.new_zeros(count + 1, dtype=torch.int32)
        writes = writes.index_put(places, writes.new_ones(()), accumulate=True)
        whole, writes = (x.narrow(0, 0, count).reshape(base.shape) for x in (flat, writes))
        if not footprint.may_repeat:
            check_values(writes <= 1, _OVERLAP)
        return whole, footprint._replace(elements=writes > 0)

    def _covered(self, base: Tensor) -> Tensor:
        positions = torch.arange(base.numel(), device=base.device).view(base.shape)
        return self.take(with_strides_of(base, positions))


def with_strides_of(model: Tensor, value: Tensor) -> Tensor:
    """Later views were taken from the old layout, so a new value must have it too."""
    layout = list(zip(model.shape, model.stride(), value.stride(), strict=True))
    if all(known(size == 1) or known(ours == theirs) for size, ours, theirs in layout):
        return value
    is_expanded = any(known(stride == 0) and not known(size == 1) for size, stride, _ in layout)
    if is_expanded or is_dense(model, range(model.ndim)):
        return value.clone(memory_format=torch.contiguous_format)
    if model.dtype != value.dtype:
        model = torch.empty_like(model, dtype=value.dtype)
    return aten.copy(model, value)
