"""Answers the calls that make a sparse matrix or are given one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import (
    SPARSE_INDICES,
    SPARSE_NNZ,
    SPARSE_SET_COALESCED,
    SPARSE_VALUES,
    Args,
    DisableTorchFunction,
    Kwargs,
)
from refimpl.decomps.checks import check
from refimpl.tracing.calls import gradients
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.sparse import products, refusals
from refimpl.tracing.sparse.matrices import (
    COO,
    CSC,
    CSR,
    Matrix,
    SparseStandIn,
    is_ragged,
    of_dense,
    of_members,
)
from refimpl.tracing.sparse.parts import LAYOUTS, index_names, parts_of

Handler = Callable[..., Any]


class SparseCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By id, each real matrix that the model has used, and what the trace has for it.
        self._given: dict[int, tuple[Tensor, Matrix]] = {}
        self._makers: dict[Callable[..., object], Handler] = {
            torch.sparse_coo_tensor: _coo,
            torch.sparse_csr_tensor: _csr,
            torch.sparse_csc_tensor: _csc,
            torch.sparse_compressed_tensor: _compressed,
            Tensor.to_sparse: self._to_sparse,
            Tensor.to_sparse_coo: self._to_sparse,
            Tensor.to_sparse_csr: partial(self._to_sparse, layout=CSR),
            Tensor.to_sparse_csc: partial(self._to_sparse, layout=CSC),
        }

    def takes(self, func: Callable[..., object], args: Args, kwargs: Kwargs) -> bool:
        return func in self._makers or _has_ragged(args) or _has_ragged(kwargs.values())

    def answer(self, func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        name = _name(func)
        with self._recorder.calling(name):
            given = {id(x): x for x in (*args, *kwargs.values())}
            matrices = {key: self._matrix(x, name) for key, x in given.items() if _has_ragged([x])}
            args = [matrices.get(id(x), x) for x in args]
            kwargs = {key: matrices.get(id(x), x) for key, x in kwargs.items()}
            result = self._result(func, args, kwargs)
            if result is NotImplemented:
                raise self._recorder.refusal(*refusals.sparse(name))
        if not isinstance(result, Matrix):
            return result
        itself = (given[key] for key, matrix in matrices.items() if matrix is result)
        return next(itself, SparseStandIn.of(result))

    def _result(self, func: Callable[..., object], args: list[object], kwargs: Kwargs) -> object:
        if kwargs.pop("out", None) is not None:
            return NotImplemented
        if func in self._makers:
            return self._makers[func](*args, **kwargs)
        if func in _PRODUCTS:
            args += [kwargs.pop(key) for key in _OPERANDS if key in kwargs]
            return _PRODUCTS[func](*args, **kwargs)
        if func in _METHODS and args and isinstance(args[0], Matrix):
            return _METHODS[func](*args, **kwargs)
        return NotImplemented

    def _matrix(self, x: Any, op: str) -> Matrix:
        recorder = self._recorder
        if isinstance(x, SparseStandIn):
            return x.matrix
        if id(x) not in self._given:
            with DisableTorchFunction():
                is_nested, layout = getattr(x, "is_nested", False), getattr(x, "layout", None)
            if is_nested:
                raise recorder.refusal(*refusals.nested(f"{op} is given"))
            if layout is None or not (parts := parts_of(x)):
                raise recorder.refusal(*refusals.sparse(op))
            parts = {name: recorder.held(part) for name, part in parts.items()}
            indices = [parts[name] for name in index_names(layout)]
            shape = parts["height"].shape[0], parts["width"].shape[0]
            matrix = of_members(layout, indices, parts["values"], shape, parts["is_coalesced"])
            # A bare graph has the values for a weight, and so no place for a dense gradient.
            matrix.zeros = parts.get("zeros") if recorder.knows_flags else None
            self._given[id(x)] = x, matrix
        return self._given[id(x)][1]

    def _to_sparse(
        self,
        x: Any,
        sparse_dim: int = 2,
        *,
        layout: torch.layout | None = None,
        **of_blocks: object,
    ) -> object:
        layout, recorder = layout or COO, self._recorder
        if len(x.shape) != 2 or sparse_dim != 2 or layout not in LAYOUTS or any(of_blocks.values()):
            return NotImplemented
        if isinstance(x, Tensor):
            if recorder.knows_flags:
                x = of_dense(x, gradients.requires_grad(recorder, x))
            else:
                x = of_dense(x, recorder.nodes(x) in recorder.graphs.differentiable)
        return x.in_layout(layout)


def _has_ragged(values: Any) -> bool:
    return any(_has_ragged(x) if type(x) in (list, tuple) else is_ragged(x) for x in values)


def _name(func: Any) -> str:
    """As the user wrote it. A property's getter goes by the property's name."""
    name = getattr(func, "__name__", str(func))
    name = func.__self__.__name__ if name in ("__get__", "__set__") else name
    return name.strip("_") if name.startswith("__") else re.sub("^_?sparse_(?!c)", "sparse.", name)


def _coo(
    indices: object,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    is_coalesced: bool | None = None,
    **options: Any,
) -> object:
    values = _values(values, **options)
    indices = _tensor(indices).to(values.device, torch.int64)
    check(indices.ndim == 2, "the indices of a sparse tensor must have two dimensions")
    if values.ndim != 1 or (indices.shape[0] if size is None else len(size)) != 2:
        return NotImplemented
    size = (_past(indices[0]), _past(indices[1])) if size is None else size
    return of_members(COO, [indices], values, size, bool(is_coalesced))


def _compressed(
    compressed_indices: object,
    plain_indices: object,
    values: Any,
    size: Any = None,
    *,
    layout: torch.layout | None = None,
    **options: Any,
) -> Any:
    values = _values(values, **options)
    offsets, plain = (_tensor(x).to(values.device) for x in (compressed_indices, plain_indices))
    if layout not in (CSR, CSC) or values.ndim != 1 or (size is not None and len(size) != 2):
        return NotImplemented
    if size is None:
        size = (offsets.shape[0] - 1, _past(plain))[:: 1 if layout is CSR else -1]
    plain = plain if plain.dtype == torch.int32 else plain.long()
    return of_members(layout, [offsets, plain], values, size, True)


def _csr(crow_indices: Any, col_indices: Any, *args: Any, **options: Any) -> object:
    return _compressed(crow_indices, col_indices, *args, **options | {"layout": CSR})


def _csc(ccol_indices: Any, row_indices: Any, *args: Any, **options: Any) -> object:
    return _compressed(ccol_indices, row_indices, *args, **options | {"layout": CSC})


def _tensor(data: object, dtype: torch.dtype | None = None) -> Tensor:
    return data if isinstance(data, Tensor) else torch.tensor(data, dtype=dtype)


def _values(
    data: object,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **ignored: object,
) -> Tensor:
    return _tensor(data, dtype).to(device=device, dtype=dtype)


def _past(indices: Tensor) -> Any:
    """The least size that holds `indices`."""
    size = torch.cat([indices + 1, indices.new_zeros(1)]).amax().item()
    check(size >= 0, "a size can't be negative")
    return size


def _member(layout: torch.layout, position: int, x: Matrix) -> Tensor:
    check(x.layout is layout, f"expected a tensor of layout {layout}, but got {x.layout}")
    return x.indices[position]


def _if_coalesced(x: Matrix) -> Matrix:
    check(x.is_coalesced, "an uncoalesced tensor has no indices or values: call .coalesce() first")
    return x


def _as_coo(x: Matrix) -> Matrix:
    check(x.layout is COO, f"expected a tensor of layout {COO}, but got {x.layout}")
    return x


def _set_coalesced(x: Matrix, is_coalesced: bool) -> Matrix:
    _as_coo(x).is_coalesced = is_coalesced
    return x


def _transpose(x: Matrix, dim0: int, dim1: int) -> Matrix:
    check(-2 <= dim0 < 2 and -2 <= dim1 < 2, "a matrix has only two dimensions to transpose")
    return x if (dim0 - dim1) % 2 == 0 else x.transposed()


def _on_values(method: Handler) -> Handler:
    def apply(x: Matrix, *args: object, **kwargs: object) -> Any:
        if any(isinstance(each, Matrix) for each in args):
            return NotImplemented
        values = method(x.values, *args, **kwargs)
        if values is x.values:
            return x
        has_zeros = x.zeros is not None and (values.is_floating_point() or values.is_complex())
        zeros = x.zeros if has_zeros and method is not Tensor.detach else None
        return replace(x, values=values, zeros=zeros)

    return apply


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


# The keywords for the operands of a product, in the order in which any of them takes those.
_OPERANDS = ("input", "sparse", "mat", "mat1", "mat2", "vec", "other", "dense", "weight")
_PRODUCTS: dict[Callable[..., object], Handler] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), products.matmul),
    **dict.fromkeys((torch.mm, Tensor.mm, torch.spmm, torch.dsmm), products.mm),
    **dict.fromkeys((torch.mv, Tensor.mv), products.mv),
    **dict.fromkeys((torch.addmm, Tensor.addmm), products.addmm),
    **dict.fromkeys((torch.addmv, Tensor.addmv), products.addmv),
    Tensor.__rmatmul__: lambda b, a: products.matmul(a, b),
    torch.nn.functional.linear: products.linear,
    torch.sparse.mm: products.sparse_mm,
    torch.sparse.addmm: products.sparse_addmm,
}
_CONVERSIONS = "to type_as float double half bfloat16 cpu cuda clone detach"
_OF_VALUES = "dtype device is_cpu is_cuda is_meta is_nested is_quantized requires_grad"
_METHODS: dict[Callable[..., object], Handler] = {
    **{getattr(Tensor, x): _on_values(getattr(Tensor, x)) for x in _CONVERSIONS.split()},
    **{_getter(x): lambda m, x=x: getattr(m.values, x) for x in _OF_VALUES.split()},
    **dict.fromkeys((torch.t, Tensor.t, _getter("T"), _getter("mT")), Matrix.transposed),
    **dict.fromkeys((torch.transpose, Tensor.transpose), _transpose),
    **dict.fromkeys((_getter("ndim"), Tensor.dim, Tensor.sparse_dim), lambda x: 2),
    _getter("shape"): lambda x: torch.Size(x.shape),
    _getter("layout"): lambda x: x.layout,
    _getter("is_sparse"): lambda x: x.layout is COO,
    _getter("is_sparse_csr"): lambda x: x.layout is CSR,
    Tensor.size: lambda x, dim=None: torch.Size(x.shape) if dim is None else x.shape[dim],
    Tensor.__len__: lambda x: x.shape[0],
    Tensor.numel: lambda x: x.shape[0] * x.shape[1],
    Tensor.dense_dim: lambda x: 0,
    Tensor.is_floating_point: lambda x: x.values.is_floating_point(),
    Tensor.is_coalesced: lambda x: _as_coo(x).is_coalesced,
    Tensor.coalesce: lambda x: _as_coo(x).coalesced(),
    Tensor.values: lambda x: _if_coalesced(x).values,
    Tensor.indices: lambda x: _member(COO, 0, _if_coalesced(x)),
    Tensor.crow_indices: partial(_member, CSR, 0),
    Tensor.col_indices: partial(_member, CSR, 1),
    Tensor.ccol_indices: partial(_member, CSC, 0),
    Tensor.row_indices: partial(_member, CSC, 1),
    SPARSE_INDICES: partial(_member, COO, 0),
    SPARSE_VALUES: lambda x: _as_coo(x).values.detach(),
    SPARSE_NNZ: lambda x: x.values.shape[0],
    SPARSE_SET_COALESCED: _set_coalesced,
}
