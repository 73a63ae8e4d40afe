"""One shape rule for the elementwise ops of core ATen.

Torch's rules are right, but they order symbolic strides by comparing each pair, which is most of
the time that a trace would take. Operands in row order need none of that.
"""

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from refimpl._torch_compat import Op, is_mutable, without_dispatch_modes
from refimpl.decomps.broadcasting import broadcast_shapes
from refimpl.decomps.registry import overloads_of, shape_rule
from refimpl.decomps.strides import is_dense

aten = torch.ops.aten

_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    ceil clamp cos cosh div eq erf exp expm1 floor fmod ge gelu gt isinf isnan le log log10 log1p
    log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul ne neg pow reciprocal
    relu remainder round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc where
"""
_STAND_INS = {SymInt: 1, SymFloat: 1.0, SymBool: True}


def _stand_in(operand: object) -> object:
    """A small real operand that promotes as `operand` does."""
    if isinstance(operand, Tensor):
        return torch.ones([1] * min(operand.ndim, 1), dtype=operand.dtype, device="cpu")
    return _STAND_INS.get(type(operand), operand)


def _register(op: Op) -> None:
    @shape_rule(op)
    def elementwise_shape(*args: object, **kwargs: object) -> Tensor:
        tensors = [x for x in args if isinstance(x, Tensor) and x.ndim]
        is_static = all(isinstance(size, int) for x in tensors for size in x.shape)
        if is_static or not all(is_dense(x, range(x.ndim)) for x in tensors):
            return NotImplemented
        with without_dispatch_modes():
            options = {name: _stand_in(option) for name, option in kwargs.items()}
            dtype = op(*map(_stand_in, args), **options).dtype
        shape = broadcast_shapes(*(x.shape for x in tensors))
        return torch.empty(shape, dtype=dtype, device=tensors[0].device)


for _name in _NAMES.split():
    for _op in overloads_of(getattr(aten, _name)):
        if torch.Tag.core in _op.tags and not is_mutable(_op):
            _register(_op)
