"""The table of lowerings. Each names its padding rule, which the table applies for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
import torch
from torch.fx.node import Target

from refimpl._torch_compat import (
    CustomOpDef,
    Op,
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    is_mutable,
    overload_of,
    schema_of,
)
from refimpl.lowerings import dtypes
from refimpl.lowerings.call import Call, Result
from refimpl.lowerings.facts import ELEMENTWISE, PASS, Combine, Facts, OpView
from refimpl.padded import Padded, Real, broadcast, filled, padded_dims

# What a lowering finds in its operands' padding, and what it promises in return.
#   zero, one, lowest, highest  The padding holds that value, so it can take part harmlessly.
#   unread     It holds anything. The lowering keeps it out of the live results.
#   carried    It holds anything. It reaches padding alone, forward and backward.
#   pointwise  As carried, and the tensor operands arrive broadcast to the result's shape.
#   refused    There is none: a run-time size is an UnsupportedError.
Padding = Literal["zero", "one", "lowest", "highest", "unread", "carried", "pointwise", "refused"]

_FILLS: dict[str, Callable[[jnp.dtype], Real]] = {
    "zero": lambda dtype: 0,
    "one": lambda dtype: 1,
    "lowest": dtypes.lowest,
    "highest": dtypes.highest,
}

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Result]
    padding: Padding
    facts: Facts

    def __call__(self, call: Call, *args: object, **kwargs: object) -> Result:
        args, kwargs = jax.tree.map(
            lambda x: self._prepare(call, x) if isinstance(x, Padded) else x,
            (args, kwargs),
            is_leaf=lambda x: isinstance(x, Padded | torch.Size),
        )
        return self.function(call, *args, **kwargs)

    @property
    def masks_results(self) -> bool:
        """Whether the transposed op could carry a cotangent's padding into live gradients."""
        return self.padding not in ("carried", "pointwise")

    def _prepare(self, call: Call, x: Padded) -> Padded:
        if self.padding in _FILLS:
            return filled(x, _FILLS[self.padding](x.dtype))
        if self.padding == "pointwise":
            return broadcast(x, call.shape, call.sizes)
        if self.padding == "refused" and padded_dims(x):
            call.refuse("it has a lowering for static sizes only")
        return x


LOWERINGS: dict[Target, Lowering] = {}
# refimpl's own, as they were before the user registered any.
BUILT_IN: dict[Target, Lowering] = {}
_BY_NAME: dict[str, Lowering] = {}


def lowers(
    *ops: Op | CustomOpDef,
    padding: Padding,
    dims: str | Callable[[OpView], str | None] | None = None,
    work: float | Callable[[OpView], float] = PASS,
    combine: Combine | Callable[[OpView], Combine | None] | None = None,
) -> Callable[[_Function], _Function]:
    """Registers `function(call, *args, **kwargs)` as the JAX form of each op.

    An op is an overload, a packet (for all its functional overloads) or a `custom_op`. The function
    gets the op's own arguments, with a `Padded` for each tensor. `dims`, `work` and `combine` are
    its facts, by which it joins a loop over the live rows.
    """
    if padding not in get_args(Padding):
        raise ValueError(f"padding is one of {', '.join(get_args(Padding))}, not {padding!r}")
    facts = Facts(ELEMENTWISE if dims is None and padding == "pointwise" else dims, work, combine)
    overloads = [overload for op in ops for overload in functional_overloads(op)]

    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(overloads, Lowering(function, padding, facts)))
        return function

    return register


def lowers_by_name(name: str, padding: Padding, facts: Facts) -> Callable[[_Function], _Function]:
    """For an op such as "torchvision::nms", whose library may be imported later, or never."""

    def register(function: _Function) -> _Function:
        _BY_NAME[name] = Lowering(function, padding, facts)
        return function

    return register


def bind_names() -> None:
    """Enters the ops that are known by name and exist by now. A user's own lowering stays."""
    for name, lowering in _BY_NAME.items():
        library, _, packet = name.partition("::")
        if (op := getattr(getattr(torch.ops, library), packet, None)) is not None:
            BUILT_IN[op.default] = lowering
            LOWERINGS.setdefault(op.default, lowering)


def functional_overloads(op: Op | CustomOpDef) -> list[OpOverload]:
    op = overload_of(op) if isinstance(op, CustomOpDef) else op
    if isinstance(op, OpOverload):
        return [op]
    if not isinstance(op, OpOverloadPacket):
        raise TypeError(f"expected an op from torch.ops or a torch.library.custom_op, not {op!r}")
    return [
        overload
        for overload in (getattr(op, name) for name in op.overloads())
        if not is_mutable(overload)
        and has_kernel(overload.name())
        and "Dimname" not in str(schema_of(overload))
    ]
